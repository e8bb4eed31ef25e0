"""Tests that need a real GPU."""

import pytest
import torch

import gcomp
from gcomp.lowering.layout import lower_relayout
from gcomp.runtime.ops import define
from gcomp.symbolic.o3 import parse_irreps
from tests.gpu.operations import create_weighted_conv_op
from tests.oracles.compare import assert_close, compute_derivatives
from tests.specs import EXAMPLES, format_spec, load_package

pytestmark = pytest.mark.gpu

NODE_COUNT, EDGE_COUNT = 50, 10_000


def create_step(device):
    """A step that gives energies, forces and weight gradients, and the edge vectors that it reads."""
    torch.manual_seed(0)
    model = gcomp.load(EXAMPLES / "nequip.geq").NequIP().to(device)
    edges = torch.randint(NODE_COUNT, (2, EDGE_COUNT))
    graph, species = gcomp.Graph(edges.to(device), NODE_COUNT), torch.randint(4, (NODE_COUNT,)).to(device)
    # Most edges lie near the cutoff, so that their sum stays small.
    r = torch.nn.functional.normalize(torch.randn(EDGE_COUNT, 3)) * (5 - torch.rand(EDGE_COUNT, 1))
    r = r.to(device).requires_grad_()

    def step():
        energies = model(species, r, graph)
        (forces,) = torch.autograd.grad(energies.sum(), r, create_graph=True)
        gradients = torch.autograd.grad(forces.square().sum(), list(model.parameters()))
        return [tensor.detach() for tensor in (energies, forces, *gradients)]

    return step, r


def assert_same_bits(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert torch.equal(first.cpu(), second.cpu())


def test_many_edges_into_one_node_give_the_same_bits_and_the_right_sum():
    operation = create_weighted_conv_op("32x0e+32x1o", 2)
    edges = torch.stack([torch.randint(NODE_COUNT, (EDGE_COUNT,)), torch.zeros(EDGE_COUNT, dtype=torch.long)])
    sizes = [EDGE_COUNT, NODE_COUNT, NODE_COUNT]
    inputs = [torch.randn(shape) for shape in operation.shapes(sizes)[:3]]

    def compute_results(device, dtype):
        graph = gcomp.Graph(edges.to(device), NODE_COUNT)
        rounds = compute_derivatives(
            lambda *tensors: define(operation)(*tensors, *graph.senders, *graph.receivers, sizes),
            [tensor.to(device, dtype) for tensor in inputs],
            order=2,
        )
        return [tensor for tensors in rounds for tensor in tensors]

    first = compute_results("cuda", torch.float32)
    for actual, expected in zip(first, compute_results("cpu", torch.float64), strict=True):
        assert_close(actual, expected)
    for _ in range(20):
        assert_same_bits(compute_results("cuda", torch.float32), first)


def test_a_side_stream_waits_for_its_own_work():
    step, r = create_step("cuda")
    expected, vectors = step(), r.detach().clone()
    r.data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the vectors are back.
        torch.cuda._sleep(200_000_000)
        r.data.copy_(vectors)
        actual = step()
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_second_device_need_not_make_it_current():
    with torch.cuda.device(0):
        (first, _), (second, _) = create_step("cuda:0"), create_step("cuda:1")
        for actual, expected in zip(second(), first(), strict=True):
            assert actual.device.index == 1
            assert_close(actual, expected.double())
        assert torch.cuda.current_device() == 0


def test_no_call_waits_for_the_host():
    step, _ = create_step("cuda")
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


def test_a_step_is_captured_as_a_cuda_graph():
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step, r = create_step("cuda")
        step()
        with torch.cuda.graph(captured, stream=stream):
            results = step()
        r.data.mul_(0.9)
        captured.replay()
        assert_same_bits(results, step())


def test_the_last_row_of_more_than_2_to_the_31_elements_is_correct():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    rows = 2**31 // 384 + 100
    x = torch.zeros(rows, 384, dtype=torch.float16, device="cuda")
    x[-1] = torch.arange(384)
    result = define(lower_relayout(parse_irreps("128x1o"), to_ir_mul=True))(x, [rows])
    assert torch.equal(result[-1], x[-1].view(128, 3).T.flatten())
    assert result[:200].count_nonzero() == 0


def test_a_float32_linear_layer_commutes_with_rotations():
    model = load_package(format_spec("O3", "x: nodes of 128x1o", "linear(x)")).M().cuda()
    skew, x = torch.randn(3, 3, dtype=torch.float64), torch.randn(1000, 384, dtype=torch.float64)
    rotation, (port,) = torch.linalg.matrix_exp(skew - skew.T), model.outputs
    rotated = model(port.act(rotation, x).float().cuda())
    assert_close(rotated, port.act(rotation, model(x.float().cuda()).double().cpu()))
