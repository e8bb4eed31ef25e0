"""Compiles GPU benchmark jobs in parallel, times each job alone, and prints gcomp's speedups."""

import argparse
import os
import re
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from bench.gpu_jobs.catalog import list_jobs
from bench.gpu_jobs.scheduler import Scheduler
from bench.gpu_jobs.summary import format_summary, is_failure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/gpu", description=__doc__)
    parser.add_argument(
        "output_directory", nargs="?", type=Path, default="gpu-results", help="for results.jsonl and log.txt"
    )
    parser.add_argument("--timeout", type=float, default=540, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="filters job names")
    parser.add_argument(
        "--processes", type=int, default=os.cpu_count(), help="concurrent jobs; default: one per core"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses tiny sizes")
    parser.add_argument("--list", action="store_true", help="print the job names in priority order")
    options = parser.parse_args()
    options.jobs = [job for job in list_jobs() if options.only.search(job.name)]
    if not options.jobs:
        parser.error(f"--only {options.only.pattern!r} matches no job; see --list")
    if options.processes < 1:
        parser.error(f"--processes must be at least 1, got {options.processes}")
    return options


def main() -> int:
    options = parse_arguments()
    if options.list:
        print("\n".join(job.name for job in options.jobs))
        return 0
    missing = {package for job in options.jobs for package in job.packages if find_spec(package) is None}
    for package in sorted(missing):
        print(f"Skipping the jobs that need {package}, which is not installed")
    jobs = [job for job in options.jobs if missing.isdisjoint(job.packages)]

    # The jobs already occupy the cores, and every compiler process holds memory.
    os.environ.setdefault("GCOMP_COMPILE_PROCESSES", "4")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    scheduler = Scheduler(jobs, options.device, options.processes, options.output_directory)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        scheduler.run_jobs(options.timeout)
    except KeyboardInterrupt:
        print("Interrupted")
    print(format_summary(scheduler.records, scheduler.list_unfinished_jobs()))
    return int(any(map(is_failure, scheduler.records)))


if __name__ == "__main__":
    sys.exit(main())
