"""Runs the kernels of a program on tensors, below autograd and the dispatcher."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch

from gcomp.algebra.operation import Operation
from gcomp.jit.launcher import (
    DTYPES,
    Backend,
    choose_backend,
    get_contiguous_converter,
    get_launcher,
)
from gcomp.program.ir import FLAG, IndexType, KernelNode, Program, ProgramCall, TensorType, Value, is_call
from gcomp.program.passes import lower_for_execution
from gcomp.program.passes.buffers import add_in_place
from gcomp.program.passes.pairing import list_pairing_flags
from gcomp.program.passes.partition import group_kernel_runs
from gcomp.program.passes.regions import outline_message_regions
from gcomp.program.printer import get_kernel_name
from gcomp.runtime.python_function import Function, Slot, compile_function, list_sizes, list_slots
from gcomp.runtime.regions import compile_tiled_region, wrap_in_chunks
from gcomp.runtime.shapes import ShapeAnalysis, compile_conjunction, compile_expression
from gcomp.runtime.specializer import Specializer
from gcomp.support.torch_internals import is_profiling, record_function

Tensors = Sequence[torch.Tensor]


def get_slot_dtype(slot: Slot, float_dtype: torch.dtype) -> torch.dtype:
    type = slot.value.type
    return torch.int64 if isinstance(type, IndexType) else torch.bool if type == FLAG else float_dtype


class ProgramRunner:
    """Kernels touch raw memory. So a caller of `run` has checked the dtypes, devices and constant extents of
    the tensors, and `accepts` has checked the rest."""

    def __init__(self, program: Program) -> None:
        self.program, self.shapes = program, ShapeAnalysis(program)
        self.input_slots, self.output_slots = list_slots(program.inputs), list_slots(program.outputs)
        # The position of the first floating-point input, which gives the dtype and the device
        self.reference = next(
            n for n, slot in enumerate(self.input_slots) if isinstance(slot.value.type, TensorType)
        )
        self.accepts = compile_conjunction(self.shapes.nonempty_conditions + self.shapes.equations)
        self._functions: dict[tuple[Backend, bool], Function] = {}

    def run(
        self, dtype: torch.dtype, device: torch.device, tensors: list[Any], sizes: Sequence[int]
    ) -> Tensors:
        """Empties `tensors`, so that each one that nobody else holds is freed after its last use."""
        key = choose_backend(dtype, device), is_profiling()
        if (function := self._functions.get(key)) is None:
            function = self._functions[key] = self._compile(*key)
        tensors[:] = map(get_contiguous_converter(device), tensors)
        return function(tensors, sizes)

    def run_checked(self, tensors: Tensors, sizes: Sequence[int]) -> Tensors:
        """Takes any arguments, and sizes of zero."""
        self.check_arguments(tensors, sizes)
        reference = tensors[self.reference]
        if self.accepts(tensors, sizes):
            return self.run(reference.dtype, reference.device, list(tensors), sizes)
        return self._run_with_empty_kernels(
            [*map(get_contiguous_converter(reference.device), tensors)], sizes
        )

    def check_arguments(self, tensors: Tensors, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """Raise unless the arguments agree with each other. Returns the shapes of the outputs."""
        name, size_names = self.program.name, tuple(size.name for size in list_sizes(self.program.inputs))
        if len(tensors) != len(self.input_slots):
            raise ValueError(f"{name}: expected {len(self.input_slots)} tensors, got {len(tensors)}")
        if len(sizes) != len(size_names) or any(size < 0 for size in sizes):
            raise ValueError(f"{name}: expected the sizes {size_names}, got {sizes}")
        reference, shapes = tensors[self.reference], self._compute_shapes(tensors, sizes)
        if reference.dtype not in DTYPES:
            raise TypeError(f"{name}: expected floating-point tensors, got {reference.dtype}")
        for number, (tensor, slot, shape) in enumerate(zip(tensors, self.input_slots, shapes)):
            dtype = get_slot_dtype(slot, reference.dtype)
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != reference.device:
                raise ValueError(
                    f"{name}: argument {number} ({slot.value.name}) should be {list(shape)}, {dtype}, on "
                    f"{reference.device}; got {list(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
                )
        if not self._satisfies_equations(tensors, sizes):
            raise ValueError(f"{name}: the sizes {dict(zip(size_names, sizes))} contradict each other")
        return shapes[len(tensors) :]

    def list_kernel_calls(self, sizes: Sequence[int]) -> list[tuple[Operation, tuple[int, ...]]]:
        """Return the operations that a call without edge pairs runs, each with its sizes."""
        shapes = ShapeAnalysis(self._lowered)
        return [
            (
                node.operation,
                tuple(compile_expression(shapes.print_size(size))((), sizes) for size in node.sizes),
            )
            for node in self._lowered.kernels
        ]

    @cached_property
    def _compute_shapes(self) -> Any:
        return self.shapes.compile_shapes(self.input_slots + self.output_slots)

    @cached_property
    def _satisfies_equations(self) -> Any:
        return compile_conjunction(self.shapes.equations)

    @cached_property
    def _lowered(self) -> Program:
        return lower_for_execution(self.program)

    @cached_property
    def _run_with_empty_kernels(self) -> Function:
        return compile_function(self._lowered, lambda node: get_launcher(node.operation).run_or_fill_zeros)

    def _compile(self, backend: Backend, is_profiled: bool) -> Function:
        def compile_part(program: Program, flags: dict[Value, bool]) -> Function:
            lowered = lower_for_execution(program, [flag for flag, is_true in flags.items() if is_true])
            return _compile_lowered(lowered, backend, is_profiled)

        if flags := list_pairing_flags(self.program):
            return Specializer(self.program, flags, partial(compile_part, flags={}), compile_part).run
        return _compile_lowered(self._lowered, backend, is_profiled)


def _compile_lowered(program: Program, backend: Backend, is_profiled: bool) -> Function:
    """On a GPU all the program's kernels start to compile here, in parallel."""
    module, dtype = backend[0], cast(torch.dtype, backend[1])
    is_native = module.__name__.endswith(".llvm_runner") and dtype in (torch.float32, torch.float64)
    program = outline_message_regions(program)
    regions = {node for node in program.nodes if isinstance(node, ProgramCall)}

    def bind(node: KernelNode | ProgramCall) -> Function:
        if isinstance(node, KernelNode):
            name, run = get_kernel_name(node.operation), get_launcher(node.operation).get_runner(backend)
        elif node not in regions:
            # Here, so that a process without a CPU kernel does not load LLVM.
            from gcomp.runtime.native import compile_native_call

            return compile_native_call(
                node.program, dtype, compile_function(add_in_place(node.program), bind)
            )
        elif is_native:
            name, run = "messages", compile_tiled_region(node.program, dtype)  # type: ignore[assignment]
        else:
            return wrap_in_chunks(node.program, compile_function(node.program, bind))
        return partial(_run_profiled, f"gcomp::{name}", run) if is_profiled else run

    if is_native and not is_profiled:
        program = group_kernel_runs(
            program, lambda node: isinstance(node, KernelNode) or is_call(node, "add")
        )
    return compile_function(add_in_place(program), bind)


def _run_profiled(name: str, run: Function, tensors: list[Any], sizes: Sequence[int]) -> Tensors:
    with record_function(name):
        return run(tensors, sizes)
