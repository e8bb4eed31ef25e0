"""Hooks that reset state in a forked child process."""

import os
import threading
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    if os.name == "posix":
        os.register_at_fork(**hooks)


def create_fork_safe_lock() -> threading.Lock:
    """Return a lock that is held across `fork`, since its owner thread would not exist in the child."""
    lock = threading.Lock()
    register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
