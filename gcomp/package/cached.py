"""Packages that live in the cache. Their models pickle with their spec, since no other process has them."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import NamedTuple

from gcomp.jit import cache
from gcomp.package.directory import is_package_intact, write_package
from gcomp.package.importing import import_files, import_package
from gcomp.support.diagnostics import SpecError


class Origin(NamedTuple):
    """All that a package is built from. Pickles name this class."""

    text: str
    constants: Mapping[str, object]
    file_name: str

    @property
    def package(self) -> str:
        return f"gcomp_{cache.compute_cache_key(cache.hash_sources('.'), *self)}"


def load_cached_package(
    origin: Origin, generate_files: Callable[[], dict[str, str]], unpickled: Callable[[Origin, str], object]
) -> ModuleType:
    """`make` gives the files if they are missing or damaged, and `unpickled` a blank model by its name."""
    name = origin.package
    if name in sys.modules:
        return sys.modules[name]
    module = _import_or_build(name, generate_files)
    for model in module.__all__:
        getattr(module, model)._blank = partial(unpickled, origin, model)
    return module


def _import_or_build(name: str, generate_files: Callable[[], dict[str, str]]) -> ModuleType:
    """A full disk only costs time."""
    with suppress(OSError):
        if is_package_intact(directory := cache.get_subdirectory("packages") / name):
            return import_package(directory)
    files = generate_files()
    try:
        write_package(directory := cache.get_subdirectory("packages") / name, files, is_private=True)
    except (OSError, SpecError):
        return import_files(name, files)
    return import_package(directory)
