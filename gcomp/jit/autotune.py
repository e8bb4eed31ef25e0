"""Times candidate schedules on a GPU: for `gcomp tune`, and in a first call under `cudnn.benchmark`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from gcomp.algebra.operation import Operation
from gcomp.jit.launcher import Runner
from gcomp.jit.triton_compile import triton
from gcomp.jit.workspace import collect_projections
from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.support.diagnostics import SpecError
from gcomp.support.torch_internals import (
    get_cudnn_benchmark,
    is_in_torch_dispatch_mode,
    is_plain_eager,
    spin_gpu,
)

MAX_FIRST_CALL_CANDIDATES = 4
# A shorter call is bound by its launches, and says little about the schedule at larger sizes.
MIN_FIRST_CALL_SECONDS = 50e-6
# A smaller speedup is noise, and the default stays.
_MIN_SPEEDUP = 1.03
# Relative tolerances that detect an incorrect kernel, on inputs that may be ill conditioned.
_TOLERANCES = {"ieee": 1e-4, "tf32x3": 1e-4, "tf32": 2e-2, "half": 5e-2}
_SAMPLE_COUNT = 7
_SPIN_CYCLES = 2_000_000


class TuningResult(NamedTuple):
    """The seconds of each correct candidate, the default first, and the incorrect candidates."""

    seconds: dict[Any, float]
    incorrect_configs: list[Any]

    @property
    def best_config(self) -> Any:
        first, fastest = next(iter(self.seconds)), min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] * _MIN_SPEEDUP < self.seconds[first] else first


def is_tuning_requested() -> bool:
    """Deterministic modes disable tuning, since the fastest candidate and its rounding vary between runs."""
    if not get_cudnn_benchmark():
        return False
    return not (torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled())


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the median GPU time of a call on the current device and stream."""
    samples = []
    for _ in range(_SAMPLE_COUNT):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        spin_gpu(_SPIN_CYCLES)  # The launches queue up behind it, so the host's time is left out.
        start.record()
        function()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3)
    return median(samples)


def outputs_match(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], target: GpuTarget
) -> bool:
    for actual_output, expected_output in zip(actual, expected, strict=True):
        expected_output = expected_output.to(actual_output)
        tolerance = _TOLERANCES[target.precision] * float(expected_output.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(actual_output, expected_output, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


@torch.no_grad()
def benchmark_candidates(
    runners: Mapping[Any, Runner],
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    target: GpuTarget,
    validate_runner: Callable[[Runner], bool] = lambda _: True,
) -> TuningResult:
    """A candidate must pass `validate_runner`, and match the first that does. One that exceeds the GPU's
    resources is skipped. A runner allocates its outputs, so repeated calls change no argument."""
    result, expected = TuningResult({}, []), None
    for config, run in runners.items():
        try:
            is_correct = validate_runner(run)
            if is_correct and expected is None:
                expected = run(tensors, sizes)
            elif is_correct and expected is not None:
                _fill_with_nan(run(tensors, sizes))
                is_correct = outputs_match(run(tensors, sizes), expected, target)
            if not is_correct:
                result.incorrect_configs.append(config)
                continue
            with torch.cuda.device_of(tensors[0]):
                result.seconds[config] = measure_seconds(partial(run, tensors, sizes))
        except (triton.OutOfResources, torch.OutOfMemoryError):
            continue
    return result


def _fill_with_nan(outputs: Sequence[torch.Tensor]) -> None:
    """The next call reuses their memory, so an element that it fails to write holds no earlier result."""
    for output in outputs:
        output.fill_(torch.nan)


class FirstCallTuner:
    """A runner that tunes its operation in the first call that is eager and long enough to time."""

    def __init__(
        self, operation: Operation, target: GpuTarget, default: Runner, create_runner: Callable[[Any], Runner]
    ) -> None:
        self._operation, self._target, self._create_runner = operation, target, create_runner
        self._run, self._is_tuned = default, False
        # After a call that was too short, the next attempt waits for inputs of twice the size.
        self._min_element_count = 0

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        if not self._is_tuned:
            element_count = sum(map(torch.Tensor.numel, tensors))
            if element_count >= self._min_element_count and _can_time_call():
                self._min_element_count = 2 * element_count
                with collect_projections(is_enabled=False):
                    self._tune(tensors, sizes)
        return self._run(tensors, sizes)

    def _tune(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
        baseline = benchmark_candidates({"default": self._run}, tensors, sizes, self._target)
        if baseline.seconds.get("default", 0) < MIN_FIRST_CALL_SECONDS:
            return
        default, *configs = gpu.list_candidates(self._operation, self._target)[:MAX_FIRST_CALL_CANDIDATES]
        runners = {default: self._run} | {config: self._create_runner(config) for config in configs}
        result = benchmark_candidates(runners, tensors, sizes, self._target)
        for config in result.incorrect_configs:
            message = f"{self._operation.name}: {config} differs from the default schedule and is not used"
            warnings.warn(message, stacklevel=1)
        if result.seconds:
            self._run, self._is_tuned = runners[result.best_config], True
            try:
                tuning.save_entry(tuning.get_user_table(), self._operation, self._target, result.best_config)
            except SpecError as error:
                warnings.warn(f"the tuned schedule holds for this process only: {error}", stacklevel=1)


def _can_time_call() -> bool:
    """A dispatch mode is off the stack while it runs an op, so `is_plain_eager` misses it here."""
    return is_plain_eager() and not (is_in_torch_dispatch_mode() or torch.jit.is_tracing())
