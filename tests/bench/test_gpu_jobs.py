"""`bench/gpu`, on the CPU at tiny sizes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.gpu_jobs.summary import format_summary
from bench.gpu_jobs.worker import run_check, summarize_trace
from bench.gpu_jobs.workloads import Check

COMMAND = Path(__file__).parents[2] / "bench" / "gpu"


def start_command(output_directory, *options):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    arguments = [COMMAND, output_directory, "--device", "cpu", "--processes", "2", *options]
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True)


def read_records(output_directory):
    return list(map(json.loads, (output_directory / "results.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "pattern",
    [
        "p4m-32/float32/(gcomp|cudnn)$",
        *(
            pytest.param(pattern, marks=pytest.mark.slow)
            for pattern in ("^point/.*/(gcomp|e3nn)", "^spec/.*/(gcomp|e3nn)", "^lattice/.*/float32")
        ),
    ],
)
def test_jobs_are_checked_timed_and_compared(tmp_path, pattern):
    process = start_command(tmp_path, "--only", pattern, "--timeout", "1800")
    output, _ = process.communicate()
    records = read_records(tmp_path)

    def list_jobs(record_type):
        return {(r["subject"], r["library"]) for r in records if r["type"] == record_type}

    assert process.returncode == 0, output
    assert "did not finish" not in output
    assert list_jobs("check") == list_jobs("timing") == list_jobs("preparation")
    peer_libraries = {library for _, library in list_jobs("timing")} - {"gcomp", "gcomp-tuned"}
    assert peer_libraries and all(f"  {library}  " in output for library in peer_libraries)


def test_the_summary_is_printed_after_a_timeout(tmp_path):
    output, _ = start_command(
        tmp_path, "--only", "p4m-32/float32/(gcomp|cudnn)$", "--timeout", "0"
    ).communicate()
    assert "2 jobs did not finish" in output
    assert "Fastest peer" in output


@pytest.mark.slow
def test_sigterm_keeps_the_finished_jobs_and_prints_the_summary(tmp_path):
    process = start_command(tmp_path, "--only", "^lattice")
    finished_job = process.stdout.readline().split()[-1]
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate()
    assert "jobs did not finish" in output
    timings = [record for record in read_records(tmp_path) if record["type"] == "timing"]
    assert finished_job in {f"{record['subject']}/{record['library']}" for record in timings}


@pytest.mark.parametrize("value", [1.01, float("nan")])
def test_a_result_that_differs_from_the_oracle_fails_its_check(value):
    check = Check("forward", lambda: [torch.full((3,), value)], lambda: [torch.ones(3)])
    assert not run_check(check)["passed"]


def test_ratios_use_the_fastest_peer_that_passed_its_checks():
    def create_timing(library, wall_ms):
        fields = {"type": "timing", "workload": "forward", "variant": "", "wall_ms": wall_ms}
        return {"subject": "point/a", "library": library} | fields

    failed_check = create_timing("wrong", 0) | {"type": "check", "passed": False, "relative_errors": [0.5]}
    timings = [create_timing(*pair) for pair in [("gcomp", 2), ("slow", 8), ("fast", 6), ("wrong", 1)]]
    failure, _, row = format_summary([*timings, failed_check], []).splitlines()
    assert failure == "FAILED point/a/wrong forward: relative errors 5.0e-01"
    assert row.split() == ["point/a", "forward", "2", "fast", "3x"]


def test_a_trace_gives_the_launches_in_order():
    resources = {"grid": [7, 1, 1], "block": [32, 1, 1], "registers per thread": 80, "shared memory": 16}
    summary = summarize_trace(
        [
            {"cat": "kernel", "name": "second", "ts": 9, "dur": 1500.0, "args": resources},
            {"cat": "gpu_memset", "name": "first", "ts": 1, "dur": 500.0, "args": {}},
            {"cat": "cuda_runtime", "name": "cudaStreamSynchronize", "ts": 2, "dur": 7.0},
        ]
    )
    assert (summary["kernel_ms"], summary["launch_count"], summary["synchronization_count"]) == (2, 2, 1)
    assert list(summary["kernels"][1].values()) == ["second", 1500, [7, 1, 1], [32, 1, 1], 80, 16]
