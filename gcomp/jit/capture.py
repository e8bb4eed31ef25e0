"""One-time setup that may happen while a CUDA graph is being captured, and must not become part of it."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from threading import Thread
from typing import Any

import torch

from gcomp.support.torch_internals import load_extension_library

_RELAXED_CAPTURE_MODE = 2


@cache
def _load_mode_exchange() -> Any:
    """Return the GPU runtime's function, for which torch has no binding."""
    prefix = "hip" if torch.version.hip else "cuda"
    return getattr(load_extension_library(), f"{prefix}ThreadExchangeStreamCaptureMode")


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Let this thread allocate memory and load modules, which would otherwise invalidate any capture."""
    exchange_mode, mode = _load_mode_exchange(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    if status := exchange_mode(ctypes.byref(mode)):
        raise RuntimeError(f"{exchange_mode.__name__} failed with error {status}")
    try:
        yield
    finally:
        exchange_mode(ctypes.byref(mode))


def run_outside_capture[Result](function: Callable[[], Result], device: torch.device) -> Result:
    """Run `function` to completion on `device`, with its allocations in no graph's memory pool.

    A capture takes the allocations of its stream, and the warm-up of `torch.compile` those of its thread.
    So `function` runs on another stream and another thread.
    """

    def run_on_side_stream() -> Result:
        with relax_capture_mode():
            torch.cuda.set_device(device)
            # Streams come from a small round-robin pool, so a new one may be the capturing stream.
            torch.cuda.set_stream(torch.cuda.Stream(device))
            while torch.cuda.is_current_stream_capturing():
                torch.cuda.set_stream(torch.cuda.Stream(device))
            result = function()
            torch.cuda.current_stream(device).synchronize()
            return result

    return run_in_thread(run_on_side_stream)


def run_in_thread[Result](function: Callable[[], Result]) -> Result:
    """Unlike an executor, this works after the main thread has returned, as it may in a server."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="gcomp").start()
    return future.result()
