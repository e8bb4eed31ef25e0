"""The disk cache of compiled code. Entries are content-addressed and written atomically, without locks."""

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import platformdirs

from gcomp.support.files import write_atomically

_CHECKSUM_BYTES = 32
_ENTRY_DIRECTORY = "kernels"
_CODEGEN_PACKAGES = ("algebra", "backends", "jit", "kernel", "schedule", "support")


def get_cache_directory() -> Path:
    return Path(os.environ.get("GCOMP_CACHE_DIR") or platformdirs.user_cache_dir("gcomp"))


def get_subdirectory(name: str) -> Path:
    """Return directory `name` of the cache, or a temporary one if that is read-only or untrusted.

    It holds executable code, so only its owner has access.
    """
    path = get_cache_directory() / name
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return get_fallback_directory(name)
    if not _is_trusted(status):
        warnings.warn(f"{path} is writable by others, so gcomp does not use it as a cache", stacklevel=1)
        return get_fallback_directory(name)
    return path if os.access(path, os.W_OK) else get_fallback_directory(name)


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can write to the directory."""
    return os.name != "posix" or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


@cache
def get_fallback_directory(name: str) -> Path:
    path = tempfile.mkdtemp(prefix=f"gcomp-{name}-")
    atexit.register(_remove_directory, path, os.getpid())
    return Path(path)


def _remove_directory(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child leaves it to the parent.
        shutil.rmtree(path, ignore_errors=True)


@cache
def hash_sources(*packages: str) -> str:
    """Return a digest of the source files in these packages of gcomp."""
    root = Path(__file__).parents[1]
    paths = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compute_cache_key(*parts: object) -> str:
    """Return a hash of `parts` and of the code generator's source."""
    return hashlib.sha256(repr((hash_sources(*_CODEGEN_PACKAGES), parts)).encode()).hexdigest()[:32]


def fetch_entry(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the entry `name`. If it is missing or corrupt, call `make` and store the result."""
    if (content := read_entry(name)) is None:
        write_entry(name, content := make())
    return content


def read_entry(name: str) -> bytes | None:
    """Return None if the entry is missing or corrupt. The cache may be read-only."""
    primary_directory = get_cache_directory() / _ENTRY_DIRECTORY
    for entry_directory in dict.fromkeys([primary_directory, get_subdirectory(_ENTRY_DIRECTORY)]):
        with contextlib.suppress(OSError):
            if _is_trusted(entry_directory.stat()):
                stored = (entry_directory / name).read_bytes()
                checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if hashlib.sha256(content).digest() == checksum:
                    return content
    return None


def write_entry(name: str, content: bytes) -> None:
    """Ignore I/O errors such as a full disk: the entry is compiled again when needed."""
    path = get_subdirectory(_ENTRY_DIRECTORY) / name
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(content).digest() + content)


@contextlib.contextmanager
def claim_entry(name: str) -> Iterator[bool]:
    """Take an advisory, non-blocking lock on the entry. Yield False if another process holds it."""
    import fcntl  # Only GPU kernels are claimed, and those need Linux.

    lock_path, is_claimed = get_subdirectory(_ENTRY_DIRECTORY) / f"{name}.lock", True
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(lock_path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(lock_path.unlink, missing_ok=True)
        except OSError as error:
            is_claimed = not isinstance(error, BlockingIOError)
        yield is_claimed
