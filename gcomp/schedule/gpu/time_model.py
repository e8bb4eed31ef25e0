"""Predicts a kernel's time on an H200 from its counts. `python -m bench.time_model` fits the rates."""

from math import ceil
from typing import NamedTuple

from gcomp.schedule.gpu.counts import KernelCounts

_MULTIPROCESSOR_COUNT = 132
# What one multiprocessor holds. Each program takes a further KiB of shared memory.
_MAX_PROGRAMS, _MAX_WARPS, _REGISTERS, _SHARED_BYTES = 32, 64, 65_536, 228 * 1024
_WARP_SIZE, _REGISTER_GRANULARITY, _RESERVED_SHARED_BYTES = 32, 8, 1024
# These two are not fitted: no measured kernel is short, and none is bound by the tensor cores. The second
# is half the measured rate of a large bfloat16 product.
_LAUNCH_SECONDS, _TF32_FLOPS = 3e-6, 390e12
# For a kernel that is not compiled yet. Those with barriers are matrix products, and most have two.
_OCCUPANCY = 2


class Rates(NamedTuple):
    """Bytes or a warp's instructions a second, and the seconds that a barrier stalls its program."""

    memory: float
    cache: float
    issue: float
    barrier_seconds: float


H200 = Rates(memory=3.10e12, cache=9.95e12, issue=0.656e12, barrier_seconds=0.141e-6)


def compute_occupancy(warp_count: int, registers: int, shared_bytes: int) -> int:
    """Return how many programs a multiprocessor runs at once."""
    allocated = ceil(registers / _REGISTER_GRANULARITY) * _REGISTER_GRANULARITY * _WARP_SIZE * warp_count
    by_shared_memory = _SHARED_BYTES // (shared_bytes + _RESERVED_SHARED_BYTES)
    return max(1, min(_MAX_PROGRAMS, _MAX_WARPS // warp_count, _REGISTERS // allocated, by_shared_memory))


def predict_kernel_seconds(counts: KernelCounts, occupancy: int = _OCCUPANCY, rates: Rates = H200) -> float:
    """Return the largest of four throughput bounds, plus the barrier stalls that no other program hides."""
    if not counts.launches:
        return 0.0
    program_count = counts.programs / counts.launches
    # The busiest multiprocessor sets the time.
    imbalance = ceil(program_count / _MULTIPROCESSOR_COUNT) * _MULTIPROCESSOR_COUNT / program_count
    compute_seconds = max(counts.instructions / rates.issue, counts.tensor_flops / _TF32_FLOPS)
    on_chip_seconds = max(counts.cache_bytes / rates.cache, compute_seconds)
    throughput_seconds = max(counts.memory_bytes / rates.memory, imbalance * on_chip_seconds)
    concurrency = min(program_count, occupancy * _MULTIPROCESSOR_COUNT)
    stall_seconds = counts.barriers * rates.barrier_seconds / concurrency
    return counts.launches * _LAUNCH_SECONDS + throughput_seconds + stall_seconds
