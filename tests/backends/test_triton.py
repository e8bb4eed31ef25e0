"""The Triton printer: its text, what the interpreter outputs of it, and what the compiler does."""

import re
import struct

import pytest
import torch

from gcomp.algebra.rowwise import OperandSpec, RowwiseOp
from gcomp.backends.triton import print_module
from gcomp.jit.cache import compute_cache_key
from gcomp.jit.triton_source import execute_source
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.verifier import InvalidKernel
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.module_builder import ModuleBuilder
from tests.gpu.checked import DEVICE
from tests.gpu.chip import compile_kernels, create_report

pytest.importorskip("triton")

WIDTH = 128


def build_module(compute):
    """A program for each row, which stores `compute(builder, row)`."""
    module = ModuleBuilder(RowwiseOp("probe", (OperandSpec(WIDTH),), (OperandSpec(WIDTH),), ()))
    builder = KernelBuilder(module.kernel_module, "row", module.sizes["rows"], num_warps=1)
    offset = builder.program * WIDTH + ir.lanes(WIDTH)
    builder.store(module.outputs[0], offset, compute(builder, builder.load(module.inputs[0], offset)))
    return module.kernel_module


def print_source(compute):
    return print_module(build_module(compute), "float32", "ieee")


def load_module(compute, target):
    source = print_module(build_module(compute), target.dtype, target.precision)
    return execute_source(source, "probe", compute_cache_key(source))


def run_kernel(compute, values):
    from gcomp.jit import triton_runner

    variant = triton_runner.get_variant(torch.float64, DEVICE)
    run = triton_runner.create_runner(load_module(compute, variant.target), variant)
    row = torch.tensor(values + [0] * (WIDTH - len(values)), dtype=torch.float64, device=DEVICE)
    return run([row[None]], [1])[0][0, : len(values)].tolist()


def compile_kernel(compute, dtype):
    target = GpuTarget.parse("cuda:90", dtype)
    return create_report(*compile_kernels(load_module(compute, target).kernels, target))


def emit_constants(builder, x):
    """0.1 to 0.9, in every position that accepts a constant."""
    total = builder.variable(ir.broadcast(ir.lift(0.1, "real"), x.shape))
    builder.accumulate(total, ir.select(x < 0.3, 0.7, 0.9) * ir.maximum(x, 0.6))
    return (0.2 - builder.state(total)) * 0.4 / (0.8 / x)


def emit_functions(builder, x):
    return ir.unary("sqrt", ir.maximum(x, 0.0)) * x + x


def test_float64_constants_are_exact_when_interpreted():
    values = [0.25, 0.3, 0.30000001, 2.0]
    expected = [(0.2 - (0.1 + (0.7 if x < 0.3 else 0.9) * max(x, 0.6))) * 0.4 / (0.8 / x) for x in values]
    assert run_kernel(emit_constants, values) == pytest.approx(expected, rel=1e-15, abs=0)


def test_float64_constants_are_exact_when_compiled():
    literals = re.findall(r"\b0[dD]([0-9A-F]{16})", compile_kernel(emit_constants, "float64").ptx)
    values = {abs(struct.unpack(">d", bytes.fromhex(literal))[0]) for literal in literals}
    assert {number for number in values if number > 0} == {0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9}


def test_compiled_code_keeps_nan_rounds_roots_and_fuses():
    ptx = compile_kernel(emit_functions, "float32").ptx
    assert "max.NaN.f32" in ptx and "sqrt.rn.f32" in ptx and "fma.rn.f32" in ptx
    assert "sqrt.approx" not in ptx


def test_the_program_number_is_widened_before_it_is_multiplied():
    kernel = compile_kernel(emit_functions, "float32")
    program = re.search(r"mov\.u32\s+(%r\d+), %ctaid\.x", kernel.ptx)[1]
    uses = re.findall(rf"^\s*(\S+)\s+%\w+, {program}\b", kernel.ptx, re.MULTILINE)
    assert uses and all(re.fullmatch(r"cvt\.[su]64\.[su]32|(mul|mad)\.wide\.[su]32", use) for use in uses)
    assert "LDG.E.128" in kernel.assembly and "STG.E.128" in kernel.assembly


def test_indices_are_widened_only_where_they_could_wrap():
    def offsets(stride):
        return lambda builder, x: builder.load(builder.kernel.buffers[0], ir.lanes(WIDTH) * stride)

    assert (
        print_source(offsets(2**25)).count("to(tl.int64)")
        == print_source(offsets(2**23)).count("to(tl.int64)") + 1
    )


def test_loops_take_run_time_bounds_and_carry_variables():
    def emit_fibonacci(builder, x):
        a, b = builder.variable(x), builder.variable(x)
        with builder.loop(0, builder.program + 10, 2) as k, builder.if_then(k < 8):
            before = builder.state(b)
            builder.accumulate(b, builder.state(a))
            builder.assign(a, before)
        return builder.state(b)

    assert run_kernel(emit_fibonacci, [1.0, 2.0]) == [8.0, 16.0]


def test_values_of_a_branch_are_not_used_after_it():
    def emit_shared_value(builder, x):
        square, total = x * x, builder.variable(x)
        with builder.if_then(builder.program > 0):
            builder.accumulate(total, square)
        return builder.state(total) + square

    assert run_kernel(emit_shared_value, [3.0]) == [12.0]


def test_dead_values_are_dropped():
    def emit_dead_code(builder, x):
        unused = builder.variable(x)
        with builder.loop(0, 5) as k:
            builder.accumulate(unused, builder.load(builder.kernel.buffers[0], k))
        builder.define(ir.unary("exp", x))
        return x

    assert print_source(emit_dead_code) == print_source(lambda builder, x: x)


def test_an_unsupported_op_is_reported():
    with pytest.raises(InvalidKernel, match="probe_row: this target has no shuffle"):
        print_source(lambda builder, x: ir.shuffle([x], range(WIDTH)))


def test_kernels_must_have_distinct_names():
    kernel_module = build_module(lambda builder, x: x)
    KernelBuilder(kernel_module, "row", 1)
    with pytest.raises(InvalidKernel, match="duplicate kernel name"):
        print_module(kernel_module, "float32", "ieee")
