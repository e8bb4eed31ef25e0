"""Runs Triton's compiler, which holds the GIL, in a pool of processes.

They run `triton_worker.py` as plain subprocesses: `multiprocessing` would import the user's `__main__` again,
or fork a process that has threads and a CUDA context. One thread here sends each its jobs.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gcomp.jit import cache
from gcomp.support.forking import register_at_fork

WORKER_SCRIPT = Path(__file__).with_name("triton_worker.py")
IDLE_TIMEOUT_SECONDS = 20.0
# Each process uses a few hundred MB.
MAX_DEFAULT_PROCESS_COUNT = 16


def get_process_count() -> int:
    """By default the ranks that `torchrun` starts on a machine divide its cores."""
    if setting := os.environ.get("GCOMP_COMPILE_PROCESSES"):
        if not (setting.isdecimal() and int(setting) > 0):
            raise ValueError(f"GCOMP_COMPILE_PROCESSES must be a positive integer, got {setting!r}")
        return int(setting)
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(core_count, MAX_DEFAULT_PROCESS_COUNT))


class Worker:
    """One compiler process, started at the first job and again after a crash."""

    def __init__(self) -> None:
        self._process: Any = None

    def run_job(self, job: tuple[Any, ...], function_name: str = "compile_kernel") -> Any:
        """`job` holds the arguments of that function of `triton_worker`, the kernel's name first."""
        self._process = self._process or _start_process()
        process: Any = self._process
        try:
            pickle.dump((function_name, job), process.stdin)
            process.stdin.flush()
            response = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise RuntimeError(
                f"the compiler process exited with status {process.returncode} while it compiled {job[0]}; "
                "if memory ran out, lower GCOMP_COMPILE_PROCESSES"
            ) from None
        if isinstance(response, Exception):
            raise response
        return response

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        if process := self._process:
            process.kill()
            with suppress(OSError):
                process.communicate()
            process.wait()
            self._process = None


def _start_process() -> subprocess.Popen[bytes]:
    environment = {"TRITON_DISABLE_LINE_INFO": "1"} | os.environ.copy()
    environment.pop("TRITON_INTERPRET", None)
    # This process removes that directory at exit, also after it has killed a worker.
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "TMPDIR": str(cache.get_fallback_directory("triton")),
    }
    command = [sys.executable, "-P", str(WORKER_SCRIPT)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


# Takes a worker and whether the task may be deferred. It returns None to go to the end of the queue, once.
type Task = Callable[[Worker, bool], Any]


class _QueueEntry(NamedTuple):
    key: str
    task: Task
    may_defer: bool


class CompilePool:
    """Runs tasks in the order of submission. Threads and processes exist only while there is work."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queue: deque[_QueueEntry] = deque()
        self._futures: dict[str, Future[Any]] = {}
        self._workers: list[Worker] = []

    def submit(self, key: str, task: Task) -> Future[Any]:
        """If a task with the same `key` is unfinished, return its future and discard `task`."""
        process_count = get_process_count()
        with self._condition:
            if key not in self._futures:
                self._futures[key] = Future()
                self._queue.append(_QueueEntry(key, task, True))
                self._condition.notify()
                if len(self._workers) < min(process_count, len(self._futures)):
                    self._workers.append(worker := Worker())
                    threading.Thread(target=self._serve, args=(worker,), name="gcomp", daemon=True).start()
            return self._futures[key]

    def kill_workers(self) -> None:
        with self._condition:
            self._queue.clear()
            for worker in self._workers:
                worker.kill()

    def _serve(self, worker: Worker) -> None:
        while entry := self._take_entry(worker):
            result, error = None, None
            try:
                result = entry.task(worker, entry.may_defer)
            except Exception as exception:
                error = exception
            with self._condition:
                if result is None and error is None:
                    self._queue.append(entry._replace(may_defer=False))
                    continue
                future = self._futures.pop(entry.key)
            future.set_exception(error) if error else future.set_result(result)
        worker.stop()

    def _take_entry(self, worker: Worker) -> _QueueEntry | None:
        with self._condition:
            if self._condition.wait_for(lambda: self._queue, IDLE_TIMEOUT_SECONDS):
                return self._queue.popleft()
            self._workers.remove(worker)
            return None


_pool = CompilePool()


def get_pool() -> CompilePool:
    return _pool


def _reset_pool() -> None:
    """A forked child has none of the parent's threads, and must not use or kill the parent's processes."""
    global _pool
    _pool = CompilePool()


register_at_fork(after_in_child=_reset_pool)
atexit.register(lambda: _pool.kill_workers())
