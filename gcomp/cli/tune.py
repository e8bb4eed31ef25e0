"""Times the candidate schedules of each operation on the GPU at hand, and saves the fastest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch

from gcomp.algebra.operation import Operation
from gcomp.algebra.reference import interpret
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.cli import workload
from gcomp.cli.workload import KernelCall
from gcomp.jit import triton_runner
from gcomp.jit.autotune import TuningResult, benchmark_candidates, outputs_match
from gcomp.jit.launcher import Runner
from gcomp.jit.triton_compile import is_interpreting
from gcomp.jit.triton_source import load_triton_module
from gcomp.runtime.index import prepare_index
from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning
from gcomp.support.diagnostics import SpecError, format_count

_VALIDATION_ROW_COUNT, _VALIDATION_SIDE = 37, 3


def tune_package(package: ModuleType, dtype: str, tf32: bool, ship: bool) -> Iterator[str]:
    """Run `gcomp tune`, and yield its output lines. Each entry is saved as soon as it is measured."""
    (device, name), table = _get_current_gpu(), tuning.SHIPPED_TABLE if ship else tuning.get_user_table()
    if tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    variant = triton_runner.get_variant(getattr(torch, dtype), device)
    calls, incorrect_count = workload.list_kernel_calls(package), 0
    yield f"Tuning on {name}, into {table}"
    for index, call in enumerate(calls, 1):
        result = benchmark_call(call, variant)
        if result.seconds:
            tuning.save_entry(table, call.operation, variant.target, result.best_config)
        incorrect_count += len(result.incorrect_configs)
        yield f"[{index}/{len(calls)}] {call}: {_format_result(result)}"
    if incorrect_count:
        message = f"{format_count(incorrect_count, 'schedule')} gave incorrect results; none was saved"
        raise SpecError("gcomp tune", message)


def _format_result(result: TuningResult) -> str:
    parts = [f"INCORRECT RESULTS from {config}" for config in result.incorrect_configs]
    if result.seconds:
        before, after = next(iter(result.seconds.values())), result.seconds[result.best_config]
        parts.insert(0, f"{before * 1e6:.1f} us, tuned {after * 1e6:.1f} us")
    return "; ".join(parts)


def _get_current_gpu() -> tuple[torch.device, str]:
    if not torch.cuda.is_available():
        fix = "run it where the models will run; `gcomp build --target` needs no GPU"
        raise SpecError("gcomp tune", "tuning times kernels on a GPU, and torch finds none", fix)
    if is_interpreting():
        raise SpecError("gcomp tune", "cannot time kernels in Triton's interpreter", "unset TRITON_INTERPRET")
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()


def benchmark_call(call: KernelCall, variant: triton_runner.Variant) -> TuningResult:
    """Time every candidate that matches the reference on a small input."""
    operation, target, input_count = call.operation, variant.target, len(call.operation.inputs)
    # Creating the runners starts to compile them all.
    runners = {
        config: triton_runner.create_runner(load_triton_module(operation, target, config), variant)
        for config in gpu.list_candidates(operation, target)
    }
    max_size = _VALIDATION_ROW_COUNT if isinstance(operation, RowwiseOp) else _VALIDATION_SIDE
    small_sizes, dtype = [min(size, max_size) for size in call.sizes], getattr(torch, target.dtype)
    small_tensors = _create_arguments(operation, small_sizes, dtype, variant.device)
    arrays = [tensor.double().numpy(force=True) for tensor in small_tensors[:input_count]]
    indices = [index.numpy(force=True) for index in small_tensors[input_count::3]]
    expected = [torch.from_numpy(array) for array in interpret(operation, arrays, indices, small_sizes)]

    def validate_runner(run: Runner) -> bool:
        with _fill_new_memory_with_nan():
            return outputs_match(run(small_tensors, small_sizes), expected, target)

    tensors = _create_arguments(operation, call.sizes, dtype, variant.device)
    return benchmark_candidates(runners, tensors, call.sizes, target, validate_runner)


@contextmanager
def _fill_new_memory_with_nan() -> Iterator[None]:
    """Otherwise an element that is never written could hold the previous candidate's correct value."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def _create_arguments(
    operation: Operation, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """Return random arguments. Inputs are positive, so that square roots are defined."""
    generator = torch.Generator().manual_seed(0)
    shapes = operation.shapes(sizes)[: len(operation.inputs)]
    tensors = [(torch.rand(shape, generator=generator) + 0.25).to(device, dtype) for shape in shapes]
    for k, target_count in enumerate(sizes[1 : 1 + operation.index_count]):
        index = torch.randint(target_count, (sizes[0],), generator=generator).to(device)
        if hinted := [n for n, spec in enumerate(operation.inputs) if getattr(spec, "class_index", -1) == k]:
            # An edge and its reverse form a class, whose rows are equal.
            index = torch.randperm(sizes[0], generator=generator).to(device) // 2 % target_count
        for position in hinted:
            tensors[position] = tensors[position][index]
        tensors += prepare_index(index, target_count, "index")
    return tensors
