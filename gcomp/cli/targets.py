"""Compiles a package's kernels ahead of time, for GPUs that need not be present."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.progress import track

from gcomp.cli.workload import KernelCall
from gcomp.schedule import gpu
from gcomp.schedule.gpu.counts import KernelCounts, count_kernels
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.gpu.time_model import compute_occupancy, predict_kernel_seconds
from gcomp.support.diagnostics import SpecError

if TYPE_CHECKING:
    from gcomp.jit.triton_compile import CompiledKernel

CHIPS = [f"cuda:{arch}" for arch in (80, 86, 89, 90, 100, 120)] + ["hip:gfx90a", "hip:gfx942", "hip:gfx950"]


class KernelReport(NamedTuple):
    """`spills` is in bytes for each thread. `counts` and `seconds` are at the sizes of the call."""

    name: str
    registers: int
    spills: int
    shared_memory: int
    counts: KernelCounts
    seconds: float


def parse_target(name: str, dtype: str, tf32: bool) -> GpuTarget:
    """Raise `SpecError` if `name` is unknown or Triton is not installed."""
    # Triton's code generator aborts the process on a chip that it does not know.
    if name not in CHIPS:
        raise SpecError("--target", f"`{name}` is no known GPU", f"write one of {', '.join(CHIPS)}")
    if not find_spec("triton"):
        raise SpecError("--target", "GPU kernels need Triton", "pip install 'gcomp[triton]' (Linux only)")
    return GpuTarget.parse(name, dtype, tf32)


def compile_calls(calls: Sequence[KernelCall], target: GpuTarget) -> list[list[KernelReport]]:
    """Compile the kernels of `calls` into the cache, and return the reports for each call."""
    # Imported late, so that `parse_target` can report that Triton is missing.
    from gcomp.jit.triton_compile import compile_operations

    compiled = compile_operations((call.operation for call in calls), target)
    results = track(compiled, f"Compiling for {target}", len(calls), console=Console(stderr=True))
    return [[*_report_kernels(call, kernels, target)] for call, kernels in zip(calls, results, strict=True)]


def _report_kernels(
    call: KernelCall, binaries: Sequence["CompiledKernel"], target: GpuTarget
) -> Iterator[KernelReport]:
    counted = count_kernels(call.operation, gpu.schedule(call.operation, target), call.sizes, target)
    for binary, counts in zip(binaries, counted.values(), strict=True):
        registers, shared_bytes = binary.registers, binary.shared_memory
        occupancy = compute_occupancy(binary.metadata.num_warps, registers, shared_bytes)
        seconds = predict_kernel_seconds(counts, occupancy)
        yield KernelReport(binary.name, registers, binary.spills, shared_bytes, counts, seconds)


def format_listing(
    calls: Sequence[KernelCall], reports: Sequence[Sequence[KernelReport]], target: GpuTarget
) -> Iterator[str]:
    """Yield a line for each kernel, under a line for each operation with the sizes of its counts."""
    kernels = [kernel for kernels in reports for kernel in kernels]
    width = max((len(kernel.name) for kernel in kernels), default=0)
    row = f"  {{:{width}}} {{:>9}} {{:>6}} {{:>7}} {{:>9}} {{:>9}} {{:>17}}".format
    yield row("kernel", "registers", "spills", "shared", "FLOPs", "bytes", "predicted H200 us")
    for call, call_reports in zip(calls, reports):
        yield f"{call}:"
        for *resources, counts, seconds in call_reports:
            yield row(*resources, f"{counts.flops:.2e}", f"{counts.memory_bytes:.2e}", f"{seconds * 1e6:.1f}")
    spill_count = sum(kernel.spills > 0 for kernel in kernels)
    precision = f"{target.dtype} ({target.precision})"
    yield f"Compiled {len(kernels)} kernels for {target} in {precision}; {spill_count} spill."
    yield "Spills and shared are bytes. Times are predicted by a model of an H200, not measured."
