"""Runs jobs in parallel processes, and suspends all the others while one job is timed."""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench.gpu_jobs.catalog import Job

type Record = dict[str, Any]

# A job sends records, READY when it has compiled, and DONE when it has been timed. START answers READY.
READY, START, DONE = "ready", "start", "done"
TIMING_TIMEOUT_SECONDS = 45
# A job synchronizes after each call, so a suspended one has at most one call's kernels in its queue.
GPU_DRAIN_SECONDS = 0.25


def _run_worker(job: Job, device: str, connection: Connection, log_path: Path) -> None:
    os.setpgid(0, 0)  # Signals to the group also reach the job's compiler processes.
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ["GCOMP_TUNING_FILE"] = f"{log_path}.json"  # No job may see another's tuned schedules.
    from bench.gpu_jobs.worker import run_job

    run_job(job, device, connection)


@dataclass
class _Worker:
    job: Job
    process: Any
    connection: Connection
    log_path: Path
    is_ready: bool = False

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            try:
                os.killpg(self.process.pid, signal_number)
            except ProcessLookupError:  # It has not created its process group yet.
                os.kill(self.process.pid, signal_number)


class Scheduler:
    """Appends each record to `results.jsonl` on arrival, and each job's output to `log.txt` at its end."""

    def __init__(self, jobs: Sequence[Job], device: str, process_count: int, output_directory: Path) -> None:
        self.records: list[Record] = []
        self._pending, self._device, self._process_count = list(jobs), device, process_count
        self._unfinished = list(jobs)
        self._output_directory = output_directory
        self._workers: list[_Worker] = []
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch"])
        self._start_time = time.monotonic()

    def list_unfinished_jobs(self) -> list[str]:
        return [job.name for job in self._unfinished]

    def run_jobs(self, timeout: float) -> None:
        deadline = self._start_time + timeout
        with tempfile.TemporaryDirectory(prefix="gcomp-bench-") as log_directory:
            try:
                while self._unfinished and time.monotonic() < deadline:
                    # A job that waits to be timed holds GPU memory, so it still counts.
                    while self._pending and len(self._workers) < self._process_count:
                        self._start_worker(self._pending.pop(0), Path(log_directory))
                    if worker := next((worker for worker in self._workers if worker.is_ready), None):
                        self._time_worker(worker, deadline)
                    is_any_ready = any(worker.is_ready for worker in self._workers)
                    self._receive_messages(self._workers, 0 if is_any_ready or self._has_free_slot() else 1)
            finally:
                for worker in list(self._workers):
                    self._stop_worker(worker)

    def _has_free_slot(self) -> bool:
        return len(self._workers) < min(self._process_count, len(self._unfinished) or 1)

    def _start_worker(self, job: Job, log_directory: Path) -> None:
        connection, child_connection = self._context.Pipe()
        log_path = log_directory / job.name.replace("/", "_")
        log_path.touch()
        arguments = (job, self._device, child_connection, log_path)
        process = self._context.Process(target=_run_worker, args=arguments)
        process.start()
        child_connection.close()
        self._workers.append(_Worker(job, process, connection, log_path))

    def _time_worker(self, worker: _Worker, deadline: float) -> None:
        others = [other for other in self._workers if other is not worker]
        for other in others:
            other.send_signal(signal.SIGSTOP)
        time.sleep(GPU_DRAIN_SECONDS)
        with suppress(BrokenPipeError):
            worker.connection.send(START)
        timing_deadline = time.monotonic() + TIMING_TIMEOUT_SECONDS
        while worker in self._workers and time.monotonic() < deadline:
            self._receive_messages([worker], 1)
            if worker in self._workers and time.monotonic() > timing_deadline:
                self._finish_job(worker, f"timing took more than {TIMING_TIMEOUT_SECONDS} s")
        for other in others:
            other.send_signal(signal.SIGCONT)

    def _receive_messages(self, workers: Sequence[_Worker], timeout: float) -> None:
        readable = wait([worker.connection for worker in workers], timeout)
        for worker in [worker for worker in workers if worker.connection in readable]:
            while worker in self._workers and worker.connection.poll():
                try:
                    message = worker.connection.recv()
                except (EOFError, OSError):
                    worker.process.join(5)
                    output = worker.log_path.read_text(errors="replace")[-3000:]
                    self._finish_job(worker, f"exit code {worker.process.exitcode}\n{output}")
                    break
                if message == READY:
                    worker.is_ready = True
                elif message == DONE:
                    self._finish_job(worker)
                else:
                    self._write_record(worker.job, message)

    def _finish_job(self, worker: _Worker, error: str | None = None) -> None:
        if error:
            self._write_record(worker.job, {"type": "error", "workload": "", "error": error})
        self._stop_worker(worker)
        self._unfinished.remove(worker.job)
        print(f"{time.monotonic() - self._start_time:4.0f} s  {worker.job.name}{': failed' if error else ''}")

    def _stop_worker(self, worker: _Worker) -> None:
        worker.send_signal(signal.SIGKILL)
        worker.connection.close()
        self._workers.remove(worker)
        if output := worker.log_path.read_bytes():
            with (self._output_directory / "log.txt").open("ab") as log:
                log.write(f"==== {worker.job.name}\n".encode() + output)

    def _write_record(self, job: Job, fields: Record) -> None:
        record = {"subject": job.subject, "library": job.library} | fields
        self.records.append(record)
        with (self._output_directory / "results.jsonl").open("a") as results:
            results.write(json.dumps(record) + "\n")
