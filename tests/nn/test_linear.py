from random import Random

import pytest
import torch

from gcomp.nn import Linear
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import o3, use_float64
from tests.oracles.random_products import draw_irreps
from tests.specs import draw_normal, list_elements

IRREPS = ("3x0e + 2x1o + 2x0e", "4x1o + 2x0e + 2e + 0e")


def assert_matches_e3nn(irreps, device="cpu", batch=(3,), **options):
    ours = Linear(*irreps, **options)
    with use_float64():
        theirs = o3.Linear(*irreps, **options)
    assert {n: p.shape for n, p in ours.named_parameters()} == {
        n: p.shape for n, p in theirs.named_parameters()
    }
    rows = () if ours.shared_weights else batch
    copies = [options[name] for name in ("f_in", "f_out") if name in options]
    inputs = [
        draw_normal(*batch, *copies[:1], theirs.irreps_in.dim),
        draw_normal(*rows, *copies, theirs.weight_numel),
    ]
    if theirs.bias_numel:
        inputs.append(draw_normal(*copies[1:], theirs.bias_numel))
    assert_matches(ours, theirs, inputs, 2, device)


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "per row"])
def test_a_layer_with_biases_matches_e3nn(backend, device, shared):
    assert_matches_e3nn(IRREPS, device, biases=True, shared_weights=shared)


@pytest.mark.parametrize(
    "options",
    [
        {"path_normalization": "path"},
        {"instructions": [(2, 1), (1, 0), (0, 1)]},
        {"biases": [False, False, False, True]},
        {"f_in": 2, "f_out": 3, "biases": True},
        {"f_in": 3, "f_out": 2, "shared_weights": False},
        {"batch": ()},
        {"batch": (2, 3)},
    ],
    ids=str,
)
def test_each_option_matches_e3nn(monkeypatch, options):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert_matches_e3nn(IRREPS, **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_irreps_match_e3nn(monkeypatch, seed):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    rng = Random(seed)
    irreps = [o3.Irreps([*draw_irreps(rng, (0, 1, 2, 11), 6), (2, "1o")]) for _ in range(2)]
    assert_matches_e3nn(irreps, shared_weights=bool(seed % 2))


def test_the_views_are_those_of_e3nn():
    ours, theirs = Linear(*IRREPS), o3.Linear(*IRREPS)
    ours.load_state_dict(dict(theirs.named_parameters()))
    assert all(torch.equal(a, b) for a, b in zip(ours.weight_views(), theirs.weight_views(), strict=True))


def test_a_layer_that_reaches_nothing_gives_zeros(backend, device):
    layer = Linear("2x1o", "3x0e").to(device)
    assert not list(layer.parameters())
    assert torch.equal(layer(torch.ones(2, 6, device=device)).cpu(), torch.zeros(2, 3))


def test_a_wide_float32_layer_commutes_with_rotations(backend, device):
    layer, x = Linear("128x1o", "128x1o").to(device), draw_normal(2, 128, 3)
    (rotation,) = list_elements("SO3")
    out, transformed = (
        layer(v.flatten(1).float().to(device)).unflatten(1, (128, 3)) for v in (x, x @ rotation)
    )
    assert_close(transformed, out.cpu().double() @ rotation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instructions": [(0, 0)]}, r"\(0, 0\) should name equal irreps"),
        ({"instructions": [(9, 0)]}, r"\(9, 0\) should name equal irreps"),
        ({"biases": [True] * 4}, "true only for 0e"),
        ({"f_in": 2}, "f_in and f_out should both"),
        ({"path_normalization": "none"}, "element, path; got 'none'"),
        ({"internal_weights": True, "shared_weights": False}, "shared_weights cannot be False"),
    ],
)
def test_an_invalid_option_is_reported(options, message):
    with pytest.raises(ValueError, match=message):
        Linear(*IRREPS, **options)
