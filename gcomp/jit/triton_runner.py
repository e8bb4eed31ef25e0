"""Runs an operation as Triton kernels: compiled on a GPU, or in Triton's interpreter."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from gcomp.algebra.operation import Operation
from gcomp.jit.autotune import FirstCallTuner, is_tuning_requested
from gcomp.jit.capture import relax_capture_mode
from gcomp.jit.launcher import Runner
from gcomp.jit.triton_compile import is_interpreting, submit_kernels, triton
from gcomp.jit.triton_launch import Launch, get_chip_name, load_kernels
from gcomp.jit.triton_source import PACKAGE_TARGET, TritonModule, load_triton_module
from gcomp.schedule.gpu import tuning
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.support import torch_internals
from gcomp.support.progress import report_progress

# Kernels keep row indices in 32 bits, with a margin for prefetching. Offsets have 64 bits.
_MAX_INDEXED_ROW_COUNT = 2_000_000_000


class Variant(NamedTuple):
    """Everything but the operation that a runner depends on. Kernels are loaded onto one `device`."""

    target: GpuTarget
    device: torch.device
    is_tuning: bool = False


def get_variant(dtype: torch.dtype, device: torch.device) -> Variant:
    return _create_variant(dtype, device, torch_internals.uses_tf32(), is_tuning_requested())


@cache
def _create_variant(dtype: torch.dtype, device: torch.device, uses_tf32: bool, is_tuning: bool) -> Variant:
    name = str(dtype).removeprefix("torch.")
    if is_interpreting():
        target = GpuTarget.parse(str(PACKAGE_TARGET), name, uses_tf32)
        # The interpreter's bfloat16 arithmetic is wrong, so its dots stay in float32.
        return Variant(target._replace(precision="tf32") if name == "bfloat16" else target, device)
    if device.type != "cuda":
        raise RuntimeError(
            f"Triton kernels cannot run on {device.type} tensors. Move them to a CUDA or ROCm GPU, use "
            "GCOMP_BACKEND=llvm on the CPU, or set TRITON_INTERPRET=1 before Triton is imported."
        )
    return Variant(GpuTarget.parse(get_chip_name(device), name, uses_tf32), device, is_tuning)


def prepare(operation: Operation, digest: str, variant: Variant) -> Runner:
    """Return without waiting for the compiler, so that several operations compile in parallel."""

    def create_for_config(config: Any) -> Runner:
        return create_runner(load_triton_module(operation, variant.target, config), variant)

    run = create_for_config(None)
    if variant.is_tuning and not tuning.list_entries(digest, variant.target):
        run = FirstCallTuner(operation, variant.target, run, create_for_config)

    def run_checked(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        if max(sizes) > _MAX_INDEXED_ROW_COUNT:
            raise ValueError(
                f"{operation.name}: on a GPU a graph may have {_MAX_INDEXED_ROW_COUNT} nodes and as many "
                f"edges; got {max(sizes)}"
            )
        return run(tensors, sizes)

    return run_checked if operation.index_count else run


def create_runner(source: TritonModule, variant: Variant) -> Runner:
    target, device, _ = variant
    if is_interpreting():
        return _create_interpreted_runner(source, device)
    submit_kernels(source.kernels, target)
    launcher, device_index = source.launcher, device.index
    launch: Launch | None = None

    def run(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        if launch is None:
            return run_first_call(tensors, sizes)
        if torch_internals.get_cuda_device_index() == device_index:
            return launcher(launch, device, *tensors, *sizes)
        with torch.cuda.device(device):
            return launcher(launch, device, *tensors, *sizes)

    def run_first_call(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        nonlocal launch
        # This finds the kernels in the cache or in the pool, or retries after a failure or a fork.
        with report_progress(f"compiling kernels for {target}"):
            binaries = [future.result() for future in submit_kernels(source.kernels, target)]
        # A library that the launcher calls may also initialize itself.
        with torch.cuda.device(device), relax_capture_mode():
            launch = load_kernels(binaries, device)
            return run(tensors, sizes)

    return run


def _create_interpreted_runner(source: TritonModule, device: torch.device) -> Runner:
    for function, _ in source.kernels:
        function.fn.__globals__["range"] = _iterate_range

    def launch(function: Any, program_count: int, buffers: Sequence[Any], sizes: Sequence[int]) -> None:
        function[(program_count,)](*(buffer.detach() for buffer in buffers), *sizes)

    def run(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        with np.errstate(all="ignore"):  # A GPU does not report overflow either.
            return source.launcher(launch, device, *tensors, *sizes)

    return run


def _iterate_range(start: Any, stop: Any, step: int, **options: int) -> Iterator[Any]:
    """Triton 3.6's interpreter fails on `range` over a run-time bound. With this replacement, the
    interpreter runs the same source that is compiled."""
    counter = triton.language.full((), 0, triton.language.int64) + start
    while counter < stop:
        yield counter
        counter = counter + step
