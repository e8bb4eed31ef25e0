"""Tests the CPU schedules of row-wise operations against the reference interpreter."""

from dataclasses import replace

import pytest
import torch

from gcomp.algebra.expression import StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.jit import llvm_runner
from gcomp.lowering.coupling import lower_point_conv
from gcomp.lowering.radial import tabulate_convolution
from gcomp.runtime.ops import define
from gcomp.schedule.cpu.elementwise import is_elementwise
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.symbolic.o3 import parse_irreps
from tests.schedule.random_maps import draw_arguments, draw_rowwise_op


def run_on_backend(operation, arguments, backend, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", backend)
    result = define(operation)(*arguments)
    return result if isinstance(result, tuple) else (result,)


def assert_matches_reference(operation, sizes, monkeypatch, dtype=torch.float64):
    arguments = draw_arguments(operation, sizes, dtype)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    results = [
        run_on_backend(operation, arguments, backend, monkeypatch) for backend in ("llvm", "reference")
    ]
    for actual, expected in zip(*results):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.fixture(params=[1, 3])
def set_thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 300))]
)
def test_random_operations_match_the_reference(seed, set_thread_count, monkeypatch):
    operation = draw_rowwise_op(seed)
    for sizes in ([1, 1, 3], [53, 70, 4], [2100, 9, 300]):
        assert_matches_reference(operation, sizes, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("processor", [(64, 32), (32, 16), (16, 32)], ids=["avx512", "avx2", "neon"])
def test_each_vector_width_matches_the_reference(processor, dtype, monkeypatch):
    monkeypatch.setattr(llvm_runner, "get_host_target", lambda double: CpuTarget(*processor, double))
    monkeypatch.setattr(llvm_runner, "fetch_entry", lambda name, make: make())
    for seed in range(4):
        operation = replace(draw_rowwise_op(seed), name=f"vectors_of_{processor[0]}")
        assert_matches_reference(operation, [53, 7, 4], monkeypatch, dtype)


@pytest.mark.parametrize("function", ["exp", "log", "tanh", "sigmoid", "erf", "sinpi", "cospi"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_accurate_over_their_whole_range(function, dtype, backend, device):
    magnitudes = (
        torch.logspace(-30, 3, 126, dtype=dtype)
        if "pi" not in function
        else torch.linspace(0, 9, 126, dtype=dtype)
    )
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan] * 4, dtype=dtype)]).view(2, 128)
    values = make_loop(128, [(StridedAccess(1, 0), apply(function, read(StridedAccess(0, 0))))])
    op = define(RowwiseOp(function, (OperandSpec(128),), (OperandSpec(128),), (values,)))
    expected = getattr(torch, function.removesuffix("pi"))(x.double() * (torch.pi if "pi" in function else 1))
    relative = 1e-5 if dtype == torch.float32 else 1e-12
    absolute = relative / 10 if "pi" in function else 4 * torch.finfo(dtype).tiny
    torch.testing.assert_close(
        op(x.to(device), [2]).cpu(), expected.to(dtype), rtol=relative, atol=absolute, equal_nan=True
    )


@pytest.mark.parametrize("tabulated", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (97, 5, 60), (3000, 40, 300), (3000, 40, 1)])
def test_runs_of_any_length_are_summed(tabulated, sizes, set_thread_count, monkeypatch):
    x, y = parse_irreps("19x0e+8x1o"), parse_irreps("0e+1o")
    operation = lower_point_conv(x, y, y, 5)
    operation = tabulate_convolution(operation, 2)[0] if tabulated else operation
    assert_matches_reference(operation, [*sizes, 7][: 3 + tabulated], monkeypatch)


@pytest.mark.parametrize("width", [1, 5, 32])
def test_an_elementwise_operation_vectorises_across_rows(width, set_thread_count, monkeypatch):
    x, y = read(StridedAccess(0, 0)), read(StridedAccess(1, 0))
    writes = [(StridedAccess(3, 0), apply("sigmoid", x) * y), (StridedAccess(2, 0), x + 1)]
    operation = RowwiseOp(
        "elementwise", (OperandSpec(width),) * 2, (OperandSpec(width),) * 2, (make_loop(width, writes),)
    )
    assert is_elementwise(operation)
    for rows in (1, 7, 30_001):
        assert_matches_reference(operation, [rows], monkeypatch)


@pytest.mark.parametrize("offsets", [(0,), (3,), (1, 3), (0, 1, 2)])
def test_writes_to_some_components_leave_the_others_zero(offsets, monkeypatch):
    writes = [(StridedAccess(1, offset, 4), read(StridedAccess(0, 0)) * (1 + offset)) for offset in offsets]
    assert_matches_reference(
        RowwiseOp("partial", (OperandSpec(21),), (OperandSpec(84),), (make_loop(21, writes),)),
        [9],
        monkeypatch,
    )
