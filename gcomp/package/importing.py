"""Imports a package that is not on Python's path."""

import importlib.util
import sys
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


def import_package(directory: Path) -> ModuleType:
    """The module is named after `directory`."""
    return _execute_module(importlib.util.spec_from_file_location(directory.name, directory / "__init__.py"))


def import_files(name: str, files: dict[str, str]) -> ModuleType:
    """Import a package from the texts in `files`, without touching the disk."""
    return _execute_module(importlib.util.spec_from_loader(name, _MemoryLoader(files)))


def _execute_module(specification: ModuleSpec | None) -> ModuleType:
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return sys.modules.setdefault(specification.name, module)


class _MemoryLoader(SourceLoader):
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def get_filename(self, name: str) -> str:
        return str(Path(f"<{name}>", "__init__.py"))

    def get_data(self, path: str) -> bytes:
        return self._files[Path(path).name].encode()
