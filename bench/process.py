"""The environment in which benchmarks run."""

import os
import sys

# Otherwise glibc returns memory to the system after every call, and page faults double the peers' times.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6"}


def restart_with_allocator_settings() -> None:
    """Re-execute this process with the allocator settings, if it lacks them."""
    if not _ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, os.environ | _ALLOCATOR | _QUIET_PROFILER)
