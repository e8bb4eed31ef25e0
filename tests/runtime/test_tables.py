"""A first call, which loads kernels and copies constant tables, inside a CUDA graph."""

import pytest
import torch

import gcomp
from gcomp.jit.tables import Table
from tests.oracles.compare import assert_close

pytestmark = pytest.mark.gpu


def create_step(channel_count):
    """A training step whose kernels no other test has loaded, its input, and its results on the CPU."""
    model = gcomp.loads(f"""group O3
    model M(x: nodes of {channel_count} * (0e + 1o), r: edges of 1o, g: graph) {{
        return point_conv(x, harmonics(r, 1), bessel(norm(r), 4, cutoff=5.0), g) |> linear(2x1o)
    }}""").M()
    x, r, edge_index = torch.randn(9, 4 * channel_count), torch.randn(40, 3), torch.randint(9, (2, 40))

    def run_step(model, x, r, graph):
        output = model(x, r, graph)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), list(model.parameters()))]

    expected = run_step(model.double(), x.double(), r.double(), edge_index)
    arguments = (x.cuda(), r.cuda(), gcomp.Graph(edge_index.cuda(), 9))
    return run_step, model.to("cuda", torch.float32), arguments, expected


def test_a_table_that_is_first_used_in_a_capture_is_filled_before_any_replay():
    table, graph, device = Table((3, 1, 4), torch.int64), torch.cuda.CUDAGraph(), torch.device("cuda", 0)
    with torch.cuda.graph(graph):
        doubled = table.on(device) * 2
    assert table.on(device).tolist() == [3, 1, 4]
    graph.replay()
    assert doubled.tolist() == [6, 2, 8]


def test_the_first_call_can_be_captured():
    run_step, model, arguments, expected = create_step(5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_step(model, *arguments)
    graph.replay()
    for actual_result, expected_result in zip(results, expected, strict=True):
        assert_close(actual_result, expected_result)


def test_the_first_call_of_a_group_convolution_can_be_captured():
    spec = "group p4m\nmodel M(x: grid of 19 * regular) { return conv(x, 19 * regular, kernel=3) }"
    model, x = gcomp.loads(spec).M().requires_grad_(False), torch.randn(2, 152, 5, 5)
    expected = model.double()(x.double())
    model, x, graph = model.to("cuda", torch.float32), x.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = model(x)
    graph.replay()
    assert_close(actual, expected)


def test_reduce_overhead_works_as_the_first_call():
    run_step, model, arguments, expected = create_step(7)
    compiled_model = torch.compile(model, mode="reduce-overhead")
    for _ in range(4):  # It warms up, captures, and then replays.
        torch.compiler.cudagraph_mark_step_begin()
        for actual_result, expected_result in zip(
            run_step(compiled_model, *arguments), expected, strict=True
        ):
            assert_close(actual_result, expected_result)
