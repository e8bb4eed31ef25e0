"""Runs consecutive CPU kernels in one native call, with their intermediates in one allocation."""

import struct
from math import prod
from typing import Any

import torch

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.jit import llvm_runner
from gcomp.jit.launcher import get_launcher
from gcomp.program.ir import KernelNode, Node, Program, Value
from gcomp.program.passes.buffers import assign_buffers
from gcomp.runtime.python_function import Function, Slot, list_slots
from gcomp.runtime.shapes import ShapeAnalysis
from gcomp.support.torch_internals import empty_cpu

# One call holds all its inputs, outputs and buffers throughout. If it would allocate more than this, the
# kernels run one by one and free each tensor after its last use. Python's share of the time is then small.
MAX_ALLOCATED_BYTES = 2**24
_ALIGNMENT = 64
_SUM = read(StridedAccess(0, 0)) + read(StridedAccess(1, 0))
_ADD = RowwiseOp(
    "add", (OperandSpec(1),) * 2, (OperandSpec(1),), (make_loop(1, [(StridedAccess(2, 0), _SUM)]),)
)


def compile_native_call(program: Program, dtype: torch.dtype, run_stepwise: Function) -> Function:
    """`program` holds only kernels and additions."""
    shapes, assignment = ShapeAnalysis(program), assign_buffers(program)
    addresses = {slot: f"p{n}" for n, slot in enumerate(list_slots(program.inputs + program.outputs))}
    pointers = list(addresses.values())
    addresses |= {Slot(value): f"b{number}" for value, number in assignment.buffers.items()}

    def print_element_count(value: Value) -> str:
        return " * ".join(map(shapes.print_extent, value.shape))

    def list_command_words(node: Node) -> list[str]:
        if isinstance(node, KernelNode):
            operation, values = node.operation, node.operands + node.indices + node.outputs
            sizes = list(map(shapes.print_size, node.sizes))
        else:
            operation, values = _ADD, node.arguments + node.outputs
            sizes = [print_element_count(values[0])]
        arguments = [*map(addresses.__getitem__, list_slots(values)), *sizes, "threads"]
        runner: Any = get_launcher(operation).get_runner((llvm_runner, dtype))
        return [str(runner.entry_address), str(len(arguments)), *arguments]

    words = [*(word for node in program.nodes for word in list_command_words(node)), "0"]
    lines = ["o0 = 0"]
    for number, (rows, width) in enumerate(assignment.shapes):
        byte_count = f"{shapes.print_extent(rows)} * {width * dtype.itemsize}"
        lines.append(f"o{number + 1} = o{number} + ({byte_count} + {_ALIGNMENT - 1} & -{_ALIGNMENT})")
    arena_bytes, output_elements = (
        f"o{len(assignment.shapes)}",
        " + ".join(map(print_element_count, program.outputs)),
    )
    lines += [
        f"if {arena_bytes} + ({output_elements}) * {dtype.itemsize} > {MAX_ALLOCATED_BYTES}:",
        "    return run_stepwise(tensors, sizes)",
        f"outputs = [{', '.join(_print_allocation(shapes, value) for value in program.outputs)}]",
        f"arena, threads = empty(({arena_bytes},), (1,), uint8), get_thread_count()",
        f"[{', '.join(pointers)}] = map(get_address, tensors + outputs)",
        "b0 = arena.data_ptr()",
        *(f"b{number} = b0 + o{number}" for number in range(1, len(assignment.shapes))),
        f"run_commands(pack({', '.join(words)}))",
        "return outputs",
    ]
    namespace = {
        "empty": empty_cpu,
        "dtype": dtype,
        "uint8": torch.uint8,
        "get_address": torch.Tensor.data_ptr,
    }
    namespace |= {
        "pack": struct.Struct(f"{len(words)}q").pack,
        "run_commands": llvm_runner.load_sequence_runner(),
    }
    namespace |= {"run_stepwise": run_stepwise, "get_thread_count": llvm_runner.get_thread_count}
    exec("def run(tensors, sizes):\n" + "".join(f"    {line}\n" for line in lines), namespace)
    return namespace["run"]  # type: ignore[return-value]


def _print_allocation(shapes: ShapeAnalysis, value: Value) -> str:
    strides = tuple(prod(map(int, value.shape[axis + 1 :])) for axis in range(len(value.shape)))
    return f"empty({shapes.print_shape(Slot(value))}, {strides}, dtype)"
