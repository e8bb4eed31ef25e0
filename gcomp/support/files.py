"""Atomic file writing."""

import tempfile
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path`. A concurrent reader sees either the old content or the new one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging_directory:
        write_staged(path.parent, {path.name: content}, Path(staging_directory))


def write_staged(directory: Path, files: Mapping[str, bytes], staging_directory: Path) -> None:
    """Write all `files` to `staging_directory`, then rename them, in order, into `directory`.

    A failed write leaves `directory` unchanged. Both directories must be on one file system.
    """
    for name, content in files.items():
        (staging_directory / name).write_bytes(content)
    directory.mkdir(exist_ok=True)
    for name in files:
        (staging_directory / name).replace(directory / name)
