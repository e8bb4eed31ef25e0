from math import sqrt
from random import Random

import pytest
import torch

from gcomp import SpecError, load
from gcomp.cartesian import CartesianTensor
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import create_tensor_product, o3, use_float64
from tests.oracles.random_products import draw_irreps
from tests.specs import (
    EXAMPLES,
    assert_equivariant,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    list_elements,
    list_operations,
)


def create_layer(group, a, b, arguments, domain="", more=""):
    return create_model(group, f"a: {domain}{a}, b: {domain}{b}{more}", f"tensor_product(a, b, {arguments})")


def create_e3nn_product(irreps, mode, has_weight=True, **options):
    """Every path, for types in which the mode fits all that the irreps allow."""
    a, b, out = map(o3.Irreps, irreps)
    paths = [
        (i, j, k, mode, has_weight)
        for i, x in enumerate(a)
        for j, y in enumerate(b)
        for k, z in enumerate(out)
        if z.ir in x.ir * y.ir
    ]
    return create_tensor_product(a, b, out, paths, **options)


def test_the_default_is_the_fully_connected_product(backend, device):
    irreps = ("9x0e + 2x1o + 0e", "1o + 2x0e", "3x1o + 8x0e")
    ours = create_layer("O3", *irreps)
    with use_float64():
        theirs = o3.FullyConnectedTensorProduct(*irreps, internal_weights=False)
    ((name, weight),) = ours.to(device).named_parameters()
    inputs = [draw_normal(2, 16), draw_normal(2, 5), weight.detach().cpu()]
    assert_matches(
        lambda a, b, w: torch.func.functional_call(ours, {name: w}, (a, b)), theirs, inputs, 1, device
    )


MODES = {
    "uvw": (3, 2, 4),
    "uvu": (3, 1, 3),
    "uvv": (2, 3, 3),
    "uuw": (3, 3, 2),
    "uuu": (3, 3, 3),
    "uvuv": (3, 2, 6),
    "uvu_lt_v": (3, 3, 3),
    "u_lt_vw": (3, 3, 2),
}


@pytest.mark.parametrize(
    ("mode", "weights"),
    [(m, w) for m in MODES for w in ("true", "w", "false") if (m[-1], w) != ("w", "false")],
)
def test_each_mode_and_kind_of_weights_matches_e3nn(monkeypatch, mode, weights):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    irreps = [f"{n}x1o + {n}x0e" for n in MODES[mode]]
    ours = create_layer("O3", *irreps[:2], f"{irreps[2]}, weights={weights}, mode={mode}", more=", w: 5x0e")
    theirs = create_e3nn_product(
        irreps, mode.replace("_lt_", "<"), weights != "false", shared_weights=weights != "w"
    )
    own = next(ours.parameters(), None)

    def expected(a, b, w):
        return theirs(a, b, w @ own.view(5, -1) / sqrt(5) if weights == "w" else own)

    assert_matches(ours, expected, [draw_normal(3, port.width) for port in ours.inputs.values()], 2)


def test_weights_from_a_feature_are_never_stored(backend, device):
    irreps = ("4x0e + 4x1o", "0e + 1o", "4x1o")
    ours = create_layer("O3", *irreps[:2], "4x1o, weights=w, mode=uvu", "edges of ", ", w: edges of 3x0e")
    matrix, theirs = (
        next(ours.parameters()).detach().view(3, -1) / sqrt(3),
        create_e3nn_product(irreps, "uvu"),
    )
    inputs = [draw_normal(2, 16), draw_normal(2, 4), draw_normal(2, 3)]
    assert_matches(ours.to(device), lambda a, b, w: theirs(a, b, w @ matrix), inputs, 1, device)
    text = format_spec("O3", "a: 64x0e, b: 1o, w: 32x0e", "tensor_product(a, b, 64x1o, weights=w, mode=uvu)")
    assert all(operation.outputs[0].width == 192 for operation in list_operations(text))


@pytest.mark.parametrize(("irrep", "path"), [("norm", "path"), ("none", "none")])
def test_each_normalisation_matches_e3nn(irrep, path):
    irreps = ("2x0e + 3x1o", "0e + 1o", "2x1o")
    ours = create_layer("O3", *irreps[:2], f"2x1o, irrep_normalization={irrep}, path_normalization={path}")
    theirs = create_e3nn_product(
        irreps, "uvw", shared_weights=True, irrep_normalization=irrep, path_normalization=path
    )
    a, b = draw_normal(3, 11), draw_normal(3, 4)
    assert_close(ours(a, b), theirs(a, b, *ours.parameters()))


def test_without_mirrors_the_cross_product_is_a_vector():
    a, b = draw_normal(2, 4, 3)
    assert_close(
        create_layer("SO3", "1o", "1o", "1o, weights=false")(a, b), torch.linalg.cross(a, b) / sqrt(2)
    )


def test_high_degrees_are_equivariant():
    assert_equivariant(
        create_layer("O3", "2x4e", "8o", "2x12o, mode=uvu"), draw_normal(2, 18), draw_normal(2, 17)
    )


@pytest.mark.parametrize("group", ["p4", "p4m"])
def test_a_product_of_finite_types_is_equivariant_on_a_grid(monkeypatch, group):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    module = create_layer(
        group, "2 * regular + vector", "vector + trivial", "vector + 2 * regular", "grid of "
    )
    assert_equivariant(module, *(draw_normal(2, port.width, 3, 2) for port in module.inputs.values()))


def test_a_product_of_finite_types_runs_on_each_back_end(backend, device):
    module = create_layer("p4", "2 * vector", "vector", "2 * regular").to(device)
    assert_equivariant(module, draw_normal(2, 4).to(device), draw_normal(2, 2).to(device))


def test_the_weights_of_a_finite_product_span_all_equivariant_ones():
    module = create_layer("p4", "vector", "vector", "regular")
    ((name, weight),) = module.named_parameters()
    a, b = draw_normal(2, 6, 2)
    maps = [
        torch.func.functional_call(module, {name: unit}, (a, b)) for unit in torch.eye(len(weight)).double()
    ]
    # A map into `regular` is free on one component, and fixed on the others.
    assert len(weight) == torch.linalg.matrix_rank(torch.stack(maps).flatten(1)) == 2 * 2


def test_a_finite_product_starts_at_unit_variance():
    module = create_layer("p4", "16 * regular", "2 * vector", "16 * vector")
    assert module(draw_normal(300, 64), draw_normal(300, 4)).square().mean().item() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("weights", ["true", "w"])
def test_unreached_outputs_are_zero_on_request(weights):
    arguments = (draw_normal(2, 3), draw_normal(2, 3), draw_normal(2, 1))
    for target, reached in (("1o + 0e", True), ("1o", False)):
        out = create_layer("O3", "1o", "1o", f"{target}, weights={weights}, unreached=zero", more=", w: 0e")(
            *arguments
        )
        assert not out[:, :3].any() and out[:, 3:].any() == reached


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ("a: 1o, b: 1o", "1o", "(?s)product of `1o` and `1o` into `1o` is zero.*did you mean `1e`"),
        (
            "a: 4x1o, b: 1o",
            "2x0e, mode=uvu",
            "`uvu` cannot connect the channels of `4x1o` and `1o` to `2x0e`",
        ),
        ("a: 4x1o, b: 1o", "2x0e, weights=false", "would make the channels of `2x0e` equal"),
        ("a: 1o, b: 1o", "0e, weights=3", "`true`, `false` or a feature, not the number 3"),
        ("a: 1o, b: 1o", "0e, weights=a", "needs invariants"),
        ("a: 1o, b: 1o", "0e, mode=max", "should be `uvw`"),
        ("a: nodes of 1o, b: edges of 1o", "0e", "their rows differ"),
        ("a: 999x0e, b: 999x0e", "999x0e, weights=a", "too many paths and channels"),
    ],
)
def test_an_invalid_spec_is_rejected(parameters, arguments, message):
    with pytest.raises(SpecError, match=message):
        check_model(format_spec("O3", parameters, f"tensor_product(a, b, {arguments})"))


@pytest.mark.parametrize("seed", range(4))
def test_under_so3_random_irreps_match_those_of_even_parity(monkeypatch, seed):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    rng = Random(seed)
    written = [str(o3.Irreps(draw_irreps(rng, (1, 2, 9)))) for _ in range(3)]
    ours = create_layer("SO3", *written[:2], f"{written[2]}, unreached=zero")
    theirs = create_e3nn_product(
        [o3.Irreps(text.replace("o", "e")).simplify() for text in written], "uvw", shared_weights=True
    )
    inputs = [draw_normal(3, port.width) for port in ours.inputs.values()]
    assert_matches(ours, lambda a, b: theirs(a, b, *ours.parameters()), inputs, 2)


def test_the_polarizability_example_transforms_as_a_matrix(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    module, symmetric = (
        load(EXAMPLES / "polarizability.geq").Polarizability().double(),
        CartesianTensor("ij=ji"),
    )
    species, r, edges, (_, rotation) = (
        torch.arange(4),
        draw_normal(9, 3),
        torch.randint(4, (2, 9)),
        list_elements("O3"),
    )
    plain, rotated = (symmetric.to_cartesian(module(species, v, edges)) for v in (r, r @ rotation.T))
    assert plain.any()
    assert_close(rotated, rotation @ plain @ rotation.T)
