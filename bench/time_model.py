"""Fits the rates of the GPU time model to measured kernels, and reports its error on jobs left out of the
fit.

`data/h200_kernels.csv` has a row for each distinct kernel of a job: its median time on an H200, its compiled
resources, and its counts from `gcomp.schedule.gpu.counts`.
"""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gcomp.schedule.gpu.counts import KernelCounts
from gcomp.schedule.gpu.time_model import Rates, compute_occupancy, predict_kernel_seconds

_TABLE = Path(__file__).with_name("data") / "h200_kernels.csv"
_INITIAL_RATES = Rates(memory=4e12, cache=6e12, issue=0.8e12, barrier_seconds=0.05e-6)


class Measurement(NamedTuple):
    job: str
    seconds: float
    occupancy: int
    counts: KernelCounts


def read_measurements() -> list[Measurement]:
    with _TABLE.open(newline="") as file:
        return [
            Measurement(
                row["job"],
                float(row["microseconds"]) * 1e-6,
                compute_occupancy(*(int(row[name]) for name in ("warps", "registers", "shared_bytes"))),
                KernelCounts(*(int(row[name]) for name in KernelCounts._fields)),
            )
            for row in csv.DictReader(file)
        ]


def compute_log_errors(measurements: Sequence[Measurement], rates: Rates) -> np.ndarray:
    return np.log([predict_kernel_seconds(m.counts, m.occupancy, rates) / m.seconds for m in measurements])


def fit_rates(measurements: Sequence[Measurement]) -> Rates:
    """Least squares in the logarithm of the time."""
    fit = least_squares(lambda x: compute_log_errors(measurements, Rates(*np.exp(x))), np.log(_INITIAL_RATES))
    return Rates(*np.exp(fit.x).tolist())


def compute_held_out_factors(measurements: Sequence[Measurement]) -> np.ndarray:
    """Return the factor by which each kernel's prediction is off, with rates fitted to the other jobs."""
    errors = []
    for job in sorted({m.job for m in measurements}):
        rates = fit_rates([m for m in measurements if m.job != job])
        errors.append(compute_log_errors([m for m in measurements if m.job == job], rates))
    return np.exp(np.abs(np.concatenate(errors)))


if __name__ == "__main__":
    table = read_measurements()
    print(", ".join(f"{name}={rate:.3g}" for name, rate in fit_rates(table)._asdict().items()))
    median, tail, worst = np.percentile(compute_held_out_factors(table), [50, 90, 100])
    print(f"{len(table)} kernels of {len({m.job for m in table})} jobs, each job held out in turn")
    print(f"error factor: median {median:.2f}, 90th percentile {tail:.2f}, worst {worst:.2f}")
