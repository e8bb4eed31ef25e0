"""`group_norm`, the options of all norms, and `drop_path`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gcomp
from gcomp.support.diagnostics import SpecError
from tests.layers.test_norms import BATCH, NO_EDGES, bind_weights
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import assert_equivariant, check_model, create_model, draw_normal, format_spec


def normalize_regular_fields(groups, x, weight, bias):
    return F.group_norm(x, groups, weight.repeat_interleave(4), bias.repeat_interleave(4))


def test_group_norm_of_a_grid_is_torchs(device):
    call = bind_weights(create_model("p4", "x: grid of 4 * regular", "group_norm(x, 2)"), "group_norm_1")
    inputs = [draw_normal(2, 16, 2, 3), draw_normal(4), draw_normal(4)]
    assert_matches(call, partial(normalize_regular_fields, 2), inputs, 1, device)


@pytest.mark.parametrize("groups", [1, 2, 3, 6])
@pytest.mark.parametrize(("domain", "sides"), [("grid of", (3, 2)), ("", ())])
def test_group_norm_has_second_derivatives(reference, groups, domain, sides):
    model = create_model("p4", f"x: {domain} 6 * regular", f"group_norm(x, {groups})")
    inputs = [draw_normal(2, 24, *sides), draw_normal(6), draw_normal(6)]
    assert_matches(bind_weights(model, "group_norm_1"), partial(normalize_regular_fields, groups), inputs, 2)


def test_group_norm_only_scales_vectors_and_keeps_graphs_apart():
    def oracle(x):
        result = torch.zeros_like(x)
        for rows in (BATCH == 0, BATCH == 2):
            vectors = x[rows, 4:].unflatten(1, (2, 9))
            vectors = vectors / (vectors.square().mean((0, 2), keepdim=True) + 0.1).sqrt()
            result[rows] = torch.cat(
                [F.group_norm(x[rows, :4].T[None], 2, eps=0.1)[0].T, vectors.flatten(1)], 1
            )
        return result

    model = create_model(
        "O3", "x: nodes of 4x0e + 6x1o, g: graph", "group_norm(x, 2, g, eps=0.1, affine=false)"
    )
    assert_matches(lambda x: model(x, gcomp.Graph(NO_EDGES, 6, batch=BATCH)), oracle, [draw_normal(6, 22)])


@pytest.mark.parametrize("domain", ["grid of", ""])
def test_group_norm_between_layers_is_equivariant(reference, domain):
    call = "x |> linear(6 * regular + 2 * vector + 4 * trivial) |> group_norm(2) |> linear"
    model = create_model("p4m", f"x: {domain} regular", call)
    assert_equivariant(model, draw_normal(2, 8, *[3, 2] * bool(domain)))


@pytest.mark.parametrize(("domain", "sides"), [("grid of", (8, 8)), ("", ())])
def test_group_norm_keeps_a_small_variance_beside_a_large_mean(domain, sides):
    model = create_model("p4", f"x: {domain} 4 * regular", "group_norm(x, 2, affine=false)")
    x = 1000 + torch.randn(2, 16, *sides)
    assert (model(x) - F.group_norm(x.double(), 2)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("layer_norm", lambda x, eps: F.layer_norm(x.movedim(1, -1), [3], eps=eps).movedim(-1, 1)),
        ("instance_norm", F.instance_norm),
        ("batch_norm", partial(F.batch_norm, running_mean=None, running_var=None, training=True)),
    ],
)
def test_eps_and_affine_are_torchs(reference, name, oracle):
    model = create_model("p4", "x: grid of 3 * trivial", f"{name}(x, eps=0.3, affine=false)")
    assert not list(model.parameters())
    assert_matches(model, partial(oracle, eps=0.3), [draw_normal(2, 3, 2, 2)])


def test_a_batch_norm_without_weights_tracks_statistics_after_a_bias(reference):
    model = create_model("p4", "x: 3 * trivial", "linear(x, bias=true) |> batch_norm(eps=0.3, affine=false)")
    norm, expected = model.batch_norm_1, torch.nn.BatchNorm1d(3, 0.3, affine=False).double()
    assert (norm.eps, norm.affine, norm.num_features) == (0.3, False, 3)
    for is_training in (True, False):
        x = draw_normal(5, 3)
        h = x @ model.linear_1.weight.view(3, 3) / 3**0.5 + model.linear_1.bias
        assert_close(model.train(is_training)(x), expected.train(is_training)(h))


def test_group_norm_needs_equal_groups_of_whole_fields():
    with pytest.raises(SpecError, match=r"(?s)do not fall into 4 equal.*use 1, 2, 3 or 6"):
        check_model(format_spec("p4", "x: grid of 6 * regular", "group_norm(x, 4)"))


@pytest.mark.parametrize(("port", "shape"), [("grid of vector", (9, 2, 2, 3)), ("vector", (9, 3, 2))])
def test_drop_path_drops_whole_samples(device, port, shape):
    model, x = create_model("p4", f"x: {port}", "x + drop_path(x, 0.4)"), draw_normal(*shape).to(device)
    torch.manual_seed(1)
    factors = F.dropout(x.new_ones(9, *[1] * (x.dim() - 1)), 0.4).cpu()
    assert 0 < factors.count_nonzero() < 9
    torch.manual_seed(1)
    assert_matches(model, lambda x: x + factors * x, [x.cpu()], 1, device)
    assert_close(model.eval()(x), 2 * x)


def test_drop_path_drops_whole_graphs(reference):
    model, batch = (
        create_model("O3", "x: nodes of 1o, g: graph", "drop_path(x, 0.5, g)"),
        torch.arange(40) % 20,
    )
    result = model(torch.ones(40, 3), gcomp.Graph(NO_EDGES, 40, batch=batch))
    assert result.equal(result[:20, :1].repeat(2, 3)) and result.unique().tolist() == [0, 2]
    with pytest.raises(SpecError, match=r"drop_path\(p, g\)"):
        check_model(format_spec("O3", "x: nodes of 1o", "drop_path(x, 0.5)"))
