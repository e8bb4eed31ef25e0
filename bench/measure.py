"""Times one case against its peers: in one process, interleaved, after checking that they agree."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from statistics import median, quantiles
from typing import NamedTuple

import torch

from gcomp.runtime.ops import list_kernel_calls
from gcomp.schedule.cost import estimate_work
from gcomp.support.torch_internals import TorchDispatchMode

Work = Callable[[], Sequence[torch.Tensor]]

_MIN_ROUNDS, _MAX_ROUNDS = 3, 7


class TimeBudget(NamedTuple):
    """In seconds: the minimum length of a sample, and the time after which no optional round starts."""

    sample: float
    rounds: float


_DEFAULT_BUDGET = TimeBudget(0.02, 1.5)


class Settings(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    compile_peers: bool


@dataclass
class Case:
    """`peers` holds each alternative, in each of its settings. The fastest one counts."""

    work: str
    shape: str
    ours: Work
    peers: dict[str, Work]
    # Relative to the norm of each result, in float32. Both sides round, and deep models amplify it.
    tolerance: float = 1e-4
    compare_memory: bool = False
    # The memory traffic that any implementation needs. It is the roofline where torch's ops do the work.
    min_bytes: int = 0


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


class Result(NamedTuple):
    seconds: float
    peer: str
    peer_seconds: float
    ratio_quartiles: tuple[float, float]
    roofline_fraction: float
    memory_ratio: float | None

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def time_call(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def measure_ceilings(settings: Settings, threads: int) -> Ceilings:
    """The best of a matrix product and a convolution, since libraries differ by processor; and a copy."""
    torch.set_num_threads(threads)
    device, dtype, _ = settings
    side, pixels = 1024, 32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    image, weight = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((4, 256, pixels + 2, pixels + 2), (256, 256, 3, 3))
    )
    source = torch.randn(2**25, device=device, dtype=dtype)
    copy = source.clone()

    def measure_rate(amount: int, work: Callable[[], object]) -> float:
        return amount / min(time_call(work, device) for _ in range(4))

    flops = max(
        measure_rate(2 * side**3, lambda: matrix @ matrix),
        measure_rate(2 * 4 * pixels**2 * weight.numel(), lambda: torch.conv2d(image, weight)),
    )
    return Ceilings(flops, measure_rate(2 * source.nbytes, lambda: copy.copy_(source)))


class _Roofline(TorchDispatchMode):
    """Sums the roofline time of each generated kernel."""

    def __init__(self, ceilings: Ceilings) -> None:
        super().__init__()
        self.ceilings, self.seconds = ceilings, 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for operation, sizes in list_kernel_calls(op, args):
            dtype = next(tensor.dtype for tensor in args[0] if tensor.is_floating_point())
            work = estimate_work(operation, sizes, str(dtype).removeprefix("torch."))
            self.seconds += max(work.flops / self.ceilings[0], work.bytes / self.ceilings[1])
        return op(*args, **(kwargs or {}))


def measure_peak_bytes(work: Work, device: torch.device) -> int:
    """Return the peak of torch's allocator during one call, above the amount allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(
        (e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(accumulate(event.nbytes() for event in events))


def _compare_with_peer(case: Case, ours: Sequence[torch.Tensor], peer: str) -> None:
    rounding = torch.finfo(ours[0].dtype).eps
    for index, (actual, expected) in enumerate(zip(ours, _run_seeded(case.peers[peer]), strict=True)):
        error = float(
            (actual.detach().reshape(expected.shape) - expected.detach()).norm() / expected.detach().norm()
        )
        if not error <= max(case.tolerance, 20 * rounding):
            raise AssertionError(
                f"{case.work}, {case.shape}: result {index} differs from {peer}'s by {error:.1e}"
            )


def _run_seeded(work: Work) -> Sequence[torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return work()


def require_agreement(case: Case) -> None:
    ours = _run_seeded(case.ours)
    for peer in case.peers:
        _compare_with_peer(case, ours, peer)


def measure_case(
    case: Case, device: torch.device, ceilings: Mapping[int, Ceilings], budget: TimeBudget = _DEFAULT_BUDGET
) -> list[Result]:
    """One result for each number of threads in `ceilings`. Only the first compares memory."""
    results: list[Result] = []
    for threads, thread_ceilings in ceilings.items():
        torch.set_num_threads(threads)
        require_agreement(case)  # which also warms both sides up
        peer = _select_fastest(case.peers, device, budget)
        sides = (case.ours, case.peers[peer])
        rounds = _time_rounds(sides, device, budget)
        seconds, peer_seconds = map(median, zip(*rounds))
        low, _, high = quantiles((theirs / mine for mine, theirs in rounds), method="inclusive")
        with _Roofline(thread_ceilings) as roofline:
            case.ours()
        fraction = max(roofline.seconds, case.min_bytes / thread_ceilings.bytes_per_second) / seconds
        compares_memory = case.compare_memory and not results
        memory = (
            measure_peak_bytes(sides[1], device) / measure_peak_bytes(sides[0], device)
            if compares_memory
            else None
        )
        results.append(Result(seconds, peer, peer_seconds, (low, high), fraction, memory))
    return results


def _select_fastest(peers: Mapping[str, Work], device: torch.device, budget: TimeBudget) -> str:
    if len(peers) == 1:
        return next(iter(peers))
    return min(
        peers, key=lambda name: min(_time_rounds([peers[name]], device, TimeBudget(0, budget.rounds / 10), 1))
    )


def _time_rounds(
    sides: Sequence[Work], device: torch.device, budget: TimeBudget, min_rounds: int = _MIN_ROUNDS
) -> list[list[float]]:
    """The seconds for one call of each side, in each round."""
    deadline, rounds = time.perf_counter() + budget.rounds, []
    while len(rounds) < min_rounds or (len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline):
        rounds.append([_time_sample(work, device, budget.sample) for work in sides])
    return rounds


def _time_sample(work: Work, device: torch.device, min_seconds: float) -> float:
    """The first call runs on cold caches, so it counts only if it takes at least `min_seconds`."""
    once = time_call(work, device)
    return once if once >= min_seconds else time_call(work, device, ceil(min_seconds / once))


def measure_median_seconds(work: Work, device: torch.device, budget: TimeBudget = _DEFAULT_BUDGET) -> float:
    work()
    return median(seconds for (seconds,) in _time_rounds([work], device, budget))
