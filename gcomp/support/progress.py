"""Progress messages during slow work, on the logger `gcomp`. By default that prints to standard error."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

REPORT_DELAY_SECONDS = 2.0

# Accumulated over calls, so that many short compilations also produce a message.
_unreported_seconds = 0.0


@contextmanager
def report_progress(activity: str) -> Iterator[None]:
    global _unreported_seconds
    start, done = time.monotonic(), threading.Event()
    last_report_time = start - _unreported_seconds

    def report() -> None:
        nonlocal last_report_time
        timeout = REPORT_DELAY_SECONDS - (start - last_report_time)
        while not done.wait(timeout):
            last_report_time = time.monotonic()
            logging.getLogger("gcomp").warning("gcomp: %s...", activity)
            timeout = max(5 * REPORT_DELAY_SECONDS, last_report_time - start)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        _unreported_seconds = time.monotonic() - last_report_time
