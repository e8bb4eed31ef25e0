"""Inputs on which a careless sum or variance loses its digits."""

import pytest
import torch
import torch.nn.functional as F

import gcomp
from tests.oracles.compare import assert_close


def create_grid_model(layer):
    return gcomp.loads(f"group p4\nmodel Net(x: grid of 2 * trivial) {{ return {layer}(x) }}").Net()


def create_graph_model(result):
    return gcomp.loads(f"group O3\nmodel Net(x: nodes of 0e, g: graph) {{ return {result} }}").Net()


def create_graph(*counts):
    batch = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return gcomp.Graph(torch.zeros(2, 0, dtype=torch.long), len(batch), batch=batch)


@pytest.mark.parametrize("background", [0, 1])
def test_batch_norm_is_not_misled_by_its_first_pixel(background):
    x = background * torch.randn(4, 2, 128, 128)
    x[0, :, 0, 0] = 1000
    assert_close(create_grid_model("batch_norm")(x), F.batch_norm(x.double(), None, None, training=True))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", ["batch_norm", "instance_norm", "layer_norm"])
def test_norms_in_float16_take_variances_beyond_its_range(layer, autocast):
    model, x = create_grid_model(layer), (400 * torch.randn(2, 2, 64, 64)).half()
    expected = create_grid_model(layer).double()(x.double())
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        actual = (model if autocast else model.half())(x)
    assert (actual - expected).square().mean().sqrt() < 0.02


def test_a_mean_in_float16_takes_a_sum_beyond_its_range():
    x = torch.full((5000, 1), 20, dtype=torch.float16)
    assert create_graph_model("global_pool(x, mean, g)")(x, create_graph(5000)).item() == 20


def test_long_sums_keep_float32_accuracy():
    counts = (3, 100_000, 700, 0, 257, 20_000, 1)
    sums = create_graph_model("global_pool(x, sum, g)")(
        torch.full((sum(counts), 1), -5.43), create_graph(*counts)
    )
    torch.testing.assert_close(sums[:, 0], -5.43 * torch.tensor(counts), rtol=1e-5, atol=0)


def test_a_softmax_takes_a_subnormal_weight():
    ports = "x: nodes of 0e, s: edges of 0e, w: edges of 0e, g: graph"
    model = gcomp.loads(f"group O3\nmodel Net({ports}) {{ return softmax(s, g, weight=w) }}").Net()
    one = torch.ones(1, 1)
    assert model(one, one, 1e-39 * one, torch.zeros(2, 1, dtype=torch.long)).item() == pytest.approx(1)
