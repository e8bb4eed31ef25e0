"""`torch.ops.gcomp.run(tensors, sizes, program)`: the one op through which torch's tools see any program.

Its string argument holds the program, so exported files and Inductor's cache need nothing from the process
that wrote them. Autograd and the tracers treat the program as a whole. `vmap`, autocast and forward
differentiation decompose it into programs of one kernel, and have rules for those.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import torch

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.operation import Operation
from gcomp.program.builder import get_wrapped_operation
from gcomp.program.ir import KernelNode, TensorType, is_call
from gcomp.program.passes import run_passes
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.epilogues import split_epilogues
from gcomp.program.passes.pairing import disable_pairing
from gcomp.runtime.executor import Executable, define, load_executable
from gcomp.runtime.python_function import Function, compile_function
from gcomp.runtime.runner import Tensors, get_slot_dtype
from gcomp.runtime.torch_bridge.batching import LIBRARY, run_batched
from gcomp.schedule.cost import estimate_work
from gcomp.support import torch_internals

_AUTOCAST_KEYS = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}


def list_kernel_calls(op: Any, arguments: Sequence[Any]) -> list[tuple[Operation, tuple[int, ...]]]:
    """Return the operations, with their sizes, that a call which a dispatch mode has seen runs."""
    return load_executable(arguments[2]).runner.list_kernel_calls(arguments[1]) if op is _RUN else []


@cache
def _decompose_program(executable: Executable, splits_epilogues: bool = False) -> Function:
    passes = (disable_pairing, eliminate_dead_code, *[split_epilogues] * splits_epilogues)
    program = run_passes(executable.program, passes)
    return compile_function(program, lambda node: define(node.operation).dispatch)


@cache
def _list_aliasing_outputs(executable: Executable) -> list[int]:
    """An extern call may return one of its arguments, which an op must not."""
    producers = (executable.program.producers.get(slot.value) for slot in executable.runner.output_slots)
    return [
        n for n, node in enumerate(producers) if not (isinstance(node, KernelNode) or is_call(node, "add"))
    ]


def _compute_outputs(tensors: Tensors, sizes: list[int], program: str) -> list[torch.Tensor]:
    executable = load_executable(program)
    outputs = list(executable.runner.run_checked(tensors, sizes))
    for position in _list_aliasing_outputs(executable):
        outputs[position] = outputs[position].clone()
    return outputs


def _create_fake_outputs(tensors: Tensors, sizes: list[int], program: str) -> list[torch.Tensor]:
    runner = load_executable(program).runner
    outputs, reference = (
        zip(runner.check_arguments(tensors, sizes), runner.output_slots),
        tensors[runner.reference],
    )
    return [
        reference.new_empty(shape, dtype=get_slot_dtype(slot, reference.dtype)) for shape, slot in outputs
    ]


def _run_with_autograd(
    keys: torch.DispatchKeySet, tensors: Tensors, sizes: list[int], program: str
) -> list[torch.Tensor]:
    executable = load_executable(program)
    active_positions = [
        n for n, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()
    ]
    if torch_internals.is_forward_ad_active():
        operation = get_wrapped_operation(executable.program)
        if not operation or getattr(operation, "epilogue", None):
            return list(_decompose_program(executable, splits_epilogues=True)(list(tensors), sizes))
        slots = enumerate(executable.runner.input_slots)
        active_positions = [n for n, slot in slots if isinstance(slot.value.type, TensorType)]
    if not active_positions:
        return _run_below_autograd(keys, executable, tensors, sizes)
    training = executable.get_training(
        tuple(active_positions), tensors[executable.runner.reference].dtype, sizes
    )

    def run_forward(tensors: Tensors, sizes: Sequence[int]) -> Tensors:
        # A function's forward turns both modes off, but outer levels of `torch.func` must still record.
        with torch.enable_grad(), torch_internals.enable_forward_ad():
            return _run_below_autograd(keys, training.forward, tensors, list(sizes))

    with torch_internals.enable_single_level_functions():
        return list(training.apply(run_forward, tensors, sizes, is_direct=False))


def _run_below_autograd(
    keys: torch.DispatchKeySet, executable: Executable, tensors: Tensors, sizes: list[int]
) -> Any:
    executable.serialize()
    with torch_internals.dispatch_below_autograd(keys) as remaining_keys:
        run = _compute_outputs if remaining_keys is None else partial(_RUN.redispatch, remaining_keys)
        return run(tensors, sizes, executable.serialized)


def _run_with_autocast(
    device_type: str, tensors: Tensors, sizes: list[int], program: str
) -> list[torch.Tensor]:
    """Only convolutions on a GPU gain from half precision. All else runs in float32 at least."""
    executable = load_executable(program)
    if not (operation := get_wrapped_operation(executable.program)):
        return list(_decompose_program(executable)(list(tensors), sizes))
    operands, indices = tensors[: len(operation.inputs)], tensors[len(operation.inputs) :]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in operands), torch.float32)
    if device_type == "cuda" and isinstance(operation, Convolution) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    with torch_internals.exclude_dispatch_key(_AUTOCAST_KEYS[device_type]):
        return _RUN([*(tensor.to(dtype) for tensor in operands), *indices], sizes, program)


def _run_batched_program(tensors: Tensors, sizes: list[int], program: str) -> list[torch.Tensor]:
    """For `torch.vmap`, and for the older batching of `is_grads_batched` and `vectorize=True`."""
    executable = load_executable(program)
    if not (operation := get_wrapped_operation(executable.program)):
        return list(_decompose_program(executable)(list(tensors), sizes))
    outputs = _define_flat_op(len(tensors), len(operation.outputs))(*tensors, sizes, program)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


@cache
def _define_flat_op(input_count: int, output_count: int) -> Any:
    """An equivalent of `run` for one kernel. The older batching loops over the samples only for an op that
    takes no list of tensors."""

    def pack(outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if output_count > 1 else outputs[0]

    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        *tensors, sizes, program = arguments
        executable = load_executable(program)
        operation = executable.program.kernels[0].operation
        outputs = run_batched(operation, executable.dispatch, info.batch_size, axes, tensors, sizes)
        return pack(outputs), pack([0] * output_count)

    name, inputs = f"run_{input_count}_{output_count}", "".join(f"Tensor x{n}, " for n in range(input_count))
    LIBRARY.define(f"{name}({inputs}SymInt[] sizes, str program) -> ({', '.join(['Tensor'] * output_count)})")
    LIBRARY.impl(name, lambda *args: pack(_RUN(list(args[:-2]), *args[-2:])), "CompositeImplicitAutograd")
    torch.library.register_vmap(f"gcomp::{name}", vmap, lib=LIBRARY)
    return getattr(torch.ops.gcomp, name).default


def _count_flops(*arguments: Any, out_val: Any = None) -> int:
    """As `gcomp explain` counts them."""
    return sum(estimate_work(*call, "float32").flops for call in list_kernel_calls(_RUN, arguments))


LIBRARY.define(
    "run(Tensor[] tensors, SymInt[] sizes, str program) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
_RUN = torch.ops.gcomp.run.default
LIBRARY.impl("run", _compute_outputs, "CompositeExplicitAutograd")
LIBRARY.impl("run", _run_with_autograd, "Autograd", with_keyset=True)
LIBRARY.impl("run", _run_batched_program, "Batched")
LIBRARY.impl("run", _run_batched_program, "FuncTorchBatched")
for _device_type, _key in _AUTOCAST_KEYS.items():
    LIBRARY.impl("run", partial(_run_with_autocast, _device_type), _key.name)
torch.library.register_fake(_RUN, _create_fake_outputs, lib=LIBRARY)
torch_internals.register_flop_formula(_RUN, _count_flops)
