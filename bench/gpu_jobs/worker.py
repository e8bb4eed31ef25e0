"""One job's process: checks against the oracle, which compiles the kernels, and then times the workloads."""

import json
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from bench.gpu_jobs.catalog import Job, is_gcomp
from bench.gpu_jobs.scheduler import DONE, READY, Record
from bench.gpu_jobs.workloads import Check, Workload
from bench.measure import Settings, TimeBudget, Work, measure_median_seconds, measure_peak_bytes, time_call
from bench.report import describe_machine
from gcomp.jit.launcher import list_launchers
from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning

_PACE = TimeBudget(sample=0.02, rounds=0.12)


def run_job(job: Job, device_name: str, connection: Connection) -> None:
    start_time, device = time.monotonic(), torch.device(device_name)
    torch.set_num_threads(1)
    torch.manual_seed(0)

    @contextmanager
    def report_errors(name: str) -> Iterator[None]:
        """One workload's failure leaves the job's other results."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            connection.send({"type": "error", "workload": name, "error": traceback.format_exc()[-3000:]})

    family = import_module(f"bench.gpu_jobs.{job.family}")
    workloads = []
    for item in family.create_workloads(*job.arguments, job.library, Settings(device, torch.float32, False)):
        with report_errors(item.name):
            if isinstance(item, Check):
                connection.send(run_check(item))
            else:
                # Large inputs may select other kernels. Peers wait: cuDNN would cache an untimed algorithm.
                if is_gcomp(job.library):
                    with suppress(torch.OutOfMemoryError):  # Other jobs share the memory until the timing.
                        time_call(item.run, device)
                workloads.append(item)
        torch.cuda.empty_cache()
    if job.library == "gcomp-tuned" and device.type == "cuda":
        compile_tuning_candidates()
    seconds = round(time.monotonic() - start_time, 1)
    connection.send({"type": "preparation", "seconds": seconds, "machine": describe_machine(device)})
    connection.send(READY)
    connection.recv()

    torch.backends.cudnn.benchmark = job.library == "gcomp-tuned" or not is_gcomp(job.library)
    records = []
    for workload in workloads:
        with report_errors(workload.name):
            records.append((workload, measure_workload(workload, device)))
    # The profiler slows later launches, so it follows all wall times.
    for workload, record in records:
        if device.type == "cuda":
            with report_errors(workload.name):
                record |= profile_kernels(workload.run)
        connection.send(record)
    if table := tuning.read_table(tuning.get_user_table()):
        connection.send({"type": "tuning", "table": table})
    connection.send(DONE)


def compile_tuning_candidates() -> None:
    """So that tuning, which must run alone, finds its kernels in the cache."""
    from gcomp.jit import autotune, triton_compile, triton_runner, triton_source

    futures = []
    for launcher in list_launchers():
        operation = launcher.operation
        for target in {v.target for module, v in launcher.list_backends() if module is triton_runner}:
            for config in gpu.list_candidates(operation, target)[1 : autotune.MAX_FIRST_CALL_CANDIDATES]:
                kernels = triton_source.load_triton_module(operation, target, config).kernels
                futures += triton_compile.submit_kernels(kernels, target)
    wait(futures)


def run_check(check: Check) -> Record:
    errors = []
    for actual, expected in zip(check.run(), check.run_oracle(), strict=True):
        actual, expected = actual.detach().double(), expected.detach().double()
        errors.append(float((actual.reshape(expected.shape) - expected).norm() / expected.norm()))
    passed = all(error <= check.tolerance for error in errors)
    return {"type": "check", "workload": check.name, "relative_errors": errors, "passed": passed}


def measure_workload(workload: Workload, device: torch.device) -> Record:
    workload.run()  # TorchScript optimizes at the second call.
    return {
        "type": "timing",
        "workload": workload.name,
        "variant": workload.variant,
        "shape": workload.shape,
        "wall_ms": round(measure_median_seconds(workload.run, device, _PACE) * 1e3, 4),
        "peak_mib": round(measure_peak_bytes(workload.run, device) / 2**20, 1),
    }


def profile_kernels(work: Work) -> Record:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as directory:
        trace_path = Path(directory, "trace.json")
        profile.export_chrome_trace(str(trace_path))
        return summarize_trace(json.loads(trace_path.read_bytes())["traceEvents"])


def summarize_trace(events: list[Record]) -> Record:
    """From the events of a Chrome trace: the launches in order, and the host's waits for a stream."""
    launches = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    kernels = [
        {
            "name": event["name"][:120],
            "microseconds": round(event["dur"], 2),
            "grid": event["args"].get("grid"),
            "block": event["args"].get("block"),
            "registers": event["args"].get("registers per thread"),
            "shared_bytes": event["args"].get("shared memory"),
        }
        for event in sorted(launches, key=lambda event: event["ts"])
    ]
    return {
        "kernel_ms": round(sum(event["dur"] for event in launches) / 1e3, 4),
        "launch_count": len(kernels),
        "synchronization_count": sum(event.get("name") == "cudaStreamSynchronize" for event in events),
        "kernels": kernels,
    }
