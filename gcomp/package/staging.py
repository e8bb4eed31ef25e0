"""The directory in which a build writes its files before it moves them into the package.

A build locks its staging directory. The lock ends with the process, so an unlocked one is a killed build's.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".gcomp-"
_PACKAGE_FILE = re.compile(r"__init__\.py|kernels\.py|algebra-[0-9a-f]+\.json")


@contextmanager
def create_staging_directory(parent_directory: Path) -> Iterator[Path]:
    """Also removes the staging directories that killed builds left in `parent_directory`."""
    _remove_stale_directories(parent_directory)
    while True:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent_directory))
        with _lock_directory(path, fcntl.LOCK_EX):
            # A concurrent build may have removed it before it was locked.
            if path.is_dir():
                try:
                    yield path
                finally:
                    shutil.rmtree(path, ignore_errors=True)
                return


def _remove_stale_directories(parent_directory: Path) -> None:
    for path in parent_directory.glob(_PREFIX + "[a-z0-9_]" * 8):
        with _lock_directory(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_locked, suppress(OSError):
            if is_locked and all(_PACKAGE_FILE.fullmatch(entry.name) for entry in path.iterdir()):
                shutil.rmtree(path)


@contextmanager
def _lock_directory(path: Path, operation: int) -> Iterator[bool]:
    """Yields False if `path` is no directory, is locked by another build, or its file system has no locks."""
    descriptor, is_locked = None, False
    try:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(descriptor, operation)
            is_locked = True
        yield is_locked
    finally:
        if descriptor is not None:
            os.close(descriptor)
