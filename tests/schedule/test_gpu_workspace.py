"""Radial weights on a GPU: their range, the bound on their workspace, and saving them for backward."""

import gc
from weakref import WeakValueDictionary

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gcomp
from gcomp.jit import triton_source
from gcomp.lowering.radial import Projected
from gcomp.runtime.index import prepare_index
from gcomp.schedule.gpu.rows.task import Config, ProductTiling
from gcomp.schedule.gpu.target import GpuTarget
from tests.gpu.checked import DEVICE, assert_matches_reference, run_reference, run_sanitized
from tests.gpu.operations import create_point_conv_op, derive_backward
from tests.oracles.compare import assert_close, compute_derivatives
from tests.schedule.random_maps import draw_arguments

pytest.importorskip("triton")

LIMIT = "GCOMP_WORKSPACE_BYTES"
SPEC = """group O3
model Net(x: nodes of 32x0e, y: edges of 0e, h: edges of 10x0e, g: graph) {
    return point_conv(point_conv(x, y, h, g), y, h, g)
}"""
EDGE_COUNT, NODE_COUNT = 10, 3
LAYER_BYTES = EDGE_COUNT * 32 * 4


@pytest.mark.parametrize("edges_in_chunk", [1, 7, 40])
@pytest.mark.parametrize("degrees", [[0, 0, 9, 0], [1, 50, 0, 3, 0, 0], [2] * 6 + [0] * 6 + [30]], ids=str)
def test_a_target_may_span_any_chunks(degrees, edges_in_chunk, monkeypatch):
    operation, edge_count = create_point_conv_op("40x0e", 0, 9), sum(degrees)
    monkeypatch.setenv(LIMIT, str(edges_in_chunk * 40 * 8))
    sizes = [edge_count, 3, len(degrees)]
    receivers = torch.repeat_interleave(torch.tensor(degrees))[torch.randperm(edge_count)].to(DEVICE)
    tensors = draw_arguments(operation, sizes, torch.float64, DEVICE)[:-4]
    tensors += prepare_index(receivers, len(degrees), "receivers")
    assert_matches_reference(operation, sizes, tensors=tensors)


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_add_up_over_chunks(order, monkeypatch):
    operation = create_point_conv_op("8x0e+4x1o", 1, 9)
    for _ in range(order):
        operation = derive_backward(operation)
    monkeypatch.setenv(LIMIT, "2500")
    assert_matches_reference(operation, [11, 3, 2], torch.float32)


def measure_workspaces(operation, sizes):
    """Return the most bytes that are allocated at once in buffers with a row for each edge of a chunk."""
    launcher, byte_counts = (
        triton_source.load_triton_module(operation, GpuTarget.parse("cuda:90")).launcher,
        [0],
    )
    alive = WeakValueDictionary()

    def launch(kernel, programs, buffers, integers):
        alive.update({id(b): b for b in buffers if b.dim() < 3 and sizes[1] < len(b) < sizes[0]})
        chunk_size = max((len(buffer) for buffer in alive.values() if buffer.dim() == 2), default=0)
        byte_counts.append(sum(buffer.nbytes for buffer in alive.values() if len(buffer) == chunk_size))

    with torch.device("meta"):
        inputs = map(torch.empty, operation.shapes(sizes)[: len(operation.inputs)])
        launcher(launch, torch.device("meta"), *inputs, *[torch.empty(0)] * 6, *sizes)
    return max(byte_counts)


@pytest.mark.parametrize("limit", [None, 10**8])
def test_the_workspaces_of_every_derivative_fill_the_limit_and_keep_it(limit, monkeypatch):
    monkeypatch.setenv(LIMIT, str(limit or ""))
    operation = create_point_conv_op("32x0e+32x1o", 2, 64)
    for _ in range(3):
        assert 0.9 < measure_workspaces(operation, [2**24, 1000, 1000]) / (limit or 2**30) <= 1
        operation = derive_backward(operation)


@pytest.mark.parametrize("text", ["1GB", "-5", "1e9"])
def test_a_bad_limit_is_reported(text, monkeypatch):
    monkeypatch.setenv(LIMIT, text)
    with pytest.raises(ValueError, match=f"{LIMIT} must be a number of bytes.*{text}"):
        assert_matches_reference(create_point_conv_op("40x0e", 0, 9), [2, 2, 2])


@pytest.fixture
def case(monkeypatch):
    """Returns the model as a function of its inputs, those inputs, and the model."""
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    model = gcomp.loads(SPEC).Net().to(DEVICE)
    graph = gcomp.Graph(torch.randint(NODE_COUNT, (2, EDGE_COUNT), device=DEVICE), NODE_COUNT)
    shapes = ((NODE_COUNT, 32), (EDGE_COUNT, 1), (EDGE_COUNT, 10))
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    return lambda *tensors: model(*tensors, graph), inputs, model


def count_saved_layers(function, inputs, model):
    """A matrix that is doubled through `.data` doubles the gradient only if it is multiplied again."""
    gc.collect()  # Triton's interpreter keeps its arguments in reference cycles.
    result = function(*inputs).sum()
    (before,) = torch.autograd.grad(result, inputs[0], retain_graph=True)
    for matrix in model.parameters():
        matrix.data.mul_(2)
    (after,) = torch.autograd.grad(result, inputs[0])
    return 2 - round((after.norm() / before.norm()).log2().item())


@pytest.mark.parametrize("layer_count", range(3))
def test_weights_are_saved_while_they_fit_the_limit_together(case, layer_count, monkeypatch):
    monkeypatch.setenv(LIMIT, str((layer_count + 1) * LAYER_BYTES - 1))
    # The second round reuses the bytes that the first one's backward pass has freed.
    assert [count_saved_layers(*case) for _ in range(2)] == [layer_count] * 2


# The lower limit needs chunks. In the interpreter, the rounding of a product depends on a row's position.
@pytest.mark.parametrize("layer_count", [6, pytest.param(2, marks=pytest.mark.gpu)])
def test_saved_and_recomputed_weights_give_the_same_bits(case, layer_count, monkeypatch):
    function, inputs, model = case
    monkeypatch.setenv(LIMIT, str(layer_count * LAYER_BYTES))
    with_saving = compute_derivatives(function, inputs, 2)
    retained = [function(*inputs) for _ in range(layer_count // 2)]
    assert retained and count_saved_layers(*case) == 0
    for matrix in model.parameters():
        matrix.data.div_(2)
    for saved, recomputed in zip(with_saving, compute_derivatives(function, inputs, 2), strict=True):
        assert all(map(torch.equal, saved, recomputed))
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    for saved, expected in zip(with_saving, compute_derivatives(function, inputs, 2), strict=True):
        for pair in zip(saved, expected, strict=True):
            assert_close(*pair)


def test_a_changed_matrix_is_an_error_although_its_product_is_saved(case):
    function, inputs, model = case
    result = function(*inputs).sum()
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_checkpointing_saves_no_weights(case):
    function, inputs, _ = case
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    actual = torch.autograd.grad(checkpoint(function, *inputs, use_reentrant=False).sum(), inputs)
    assert all(map(torch.equal, actual, expected))


SPLITS = {"tf32": ProductTiling(), "float16": Config().projection, "tiled": ProductTiling(split_float16=True)}


@pytest.mark.parametrize("split", SPLITS)
def test_split_products_have_the_accuracy_and_range_of_float32(split):
    operation, magnitudes = Projected(48, 20).table(), [1e-33, 1e-20, 1e-6, 1, 7e4, 1e20, 1e35, 3e38]
    for row_magnitudes, column_magnitudes in ((magnitudes, [1e-2]), ([1e-2], magnitudes), ([1e30], [1e-30])):
        rows, matrix = 2 * torch.rand(24, 48) - 1, 2 * torch.rand(48, 20) - 1
        rows *= torch.tensor(row_magnitudes * 24)[:24, None]
        matrix *= torch.tensor(column_magnitudes * 20)[:20]
        (actual,) = run_sanitized(
            operation, [rows.to(DEVICE), matrix.flatten().to(DEVICE)], [24], Config(product=SPLITS[split])
        )
        error = (actual.cpu() - rows.double() @ matrix.double()).abs()
        assert (error <= 4e-7 * (rows.double().abs() @ matrix.double().abs())).all()


@pytest.mark.parametrize("split", SPLITS)
def test_split_products_give_the_infinities_and_nans_of_float32(split):
    operation, rows, matrix = Projected(16, 16).table(), torch.randn(6, 16), torch.randn(16, 16)
    rows[0, 3], rows[1, 4], rows[2, 5], rows[3, 7] = torch.inf, -torch.inf, torch.nan, 0
    # A power of two has no low part, and a zero gives NaN.
    matrix[3, 0], matrix[3, 1], matrix[7, 9] = 0.5, 0, torch.inf
    # This rounds up, and leaves a large negative low part. It is zero in the other rows' products.
    matrix[4, 2], rows[2:, 4] = 8197, 0
    tensors = [rows.to(DEVICE), matrix.flatten().to(DEVICE)]
    (actual,), (expected,) = (
        run_sanitized(operation, tensors, [6], Config(product=SPLITS[split])),
        run_reference(operation, tensors, [6]),
    )
    torch.testing.assert_close(actual, expected.float(), equal_nan=True)
