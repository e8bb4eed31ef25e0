"""Traces an interface into single kernels and core ATen operations, with symbolic sizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from gcomp.export.native.interface import Interface
from gcomp.program.builder import get_wrapped_operation
from gcomp.program.passes import lower_for_execution
from gcomp.runtime.executor import define, load_executable
from gcomp.runtime.python_function import compile_function
from gcomp.runtime.table_check import check_and_copy
from gcomp.support import torch_internals


def trace_interface(interface: Interface) -> fx.GraphModule:
    examples = [argument.example.clone() for argument in interface.arguments]

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        sizes: dict[str, Any] = {}
        for argument, tensor in zip(interface.arguments, tensors):
            for axis, extent in enumerate(argument.example.shape):
                name = argument.size_names[axis] if axis < len(argument.size_names) else None
                expected = sizes.setdefault(name, tensor.shape[axis]) if name else extent
                # The comparison makes the tracer identify the two sizes.
                assert tensor.shape[axis] == expected
        return interface.function(*tensors)

    decompositions = {
        torch.ops.gcomp.run.default: _split_program,
        torch.ops.gcomp.check_table_error.default: partial(check_and_copy, is_async=True),
    }
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        return torch_internals.trace_to_core_aten(run, examples, decompositions)


def _split_program(tensors: list[torch.Tensor], sizes: list[int], serialized: str) -> Any:
    program = load_executable(serialized).program
    if get_wrapped_operation(program):
        return NotImplemented
    run = compile_function(lower_for_execution(program), lambda node: define(node.operation).dispatch)
    return list(run(list(tensors), sizes))
