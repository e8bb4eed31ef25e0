"""Generates, caches or imports the Triton source of operations, without importing Triton."""

import linecache
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch

from gcomp.algebra.operation import Operation, compute_digest
from gcomp.backends.triton import IMPORTS, print_module
from gcomp.jit import cache
from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.support.progress import report_progress

PACKAGE_TARGET = GpuTarget.parse("cuda:90")

# For each cache key, the module of a built package that holds its kernels.
_package_modules: dict[str, str] = {}


class TritonModule(NamedTuple):
    """An operation's launcher, and its `triton.jit` functions with their compiler options."""

    launcher: Callable[..., Sequence[torch.Tensor]]
    kernels: list[tuple[Any, dict[str, Any]]]


def print_package_module(operations: Iterable[Operation]) -> str:
    """Return the `kernels.py` of a built package."""
    sections = {_format_name(op): _print_operation(op, PACKAGE_TARGET) for op in operations}
    title = f'"""Forward kernels for float32 on {PACKAGE_TARGET}. gcomp generates the others on demand."""\n'
    return "\n\n".join([f"{title}\n{IMPORTS}", *sections.values()])


def list_package_digests(operations: Iterable[Operation]) -> list[str]:
    """Return the cache keys of `print_package_module`'s kernels. They depend on the compiler and tuning."""
    return sorted({_compute_key(op, PACKAGE_TARGET) for op in operations})


def register_package_kernels(module_name: str, digests: Iterable[str]) -> None:
    """Record that `module_name` holds the kernels with `digests`. It is imported when one is needed."""
    _package_modules.update(dict.fromkeys(digests, module_name))


def load_triton_module(operation: Operation, target: GpuTarget, config: Any = None) -> TritonModule:
    key, name = _compute_key(operation, target, config), _format_name(operation)
    if key in _package_modules:
        with suppress(ImportError, AttributeError):  # The package was removed or rebuilt.
            return _get_entry_points(import_module(_package_modules[key]), name)
    with report_progress(f"generating {operation.name}"):
        source = cache.fetch_entry(f"{key}.py", lambda: _print_operation(operation, target, config).encode())
    return execute_source(source.decode(), name, key)


def execute_source(source: str, name: str, key: str) -> TritonModule:
    """Load the output of `print_module` for the module `name`. `key` must be unique to `source`."""
    source = f"{IMPORTS}\n\n{source}"
    module, filename = ModuleType(f"gcomp_kernels_{key}"), f"<gcomp kernels {key}>"
    # `triton.jit` reads the source of its function, and newer versions look up its module.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec"), vars(module))
    return _get_entry_points(module, name)


def _get_entry_points(module: ModuleType, name: str) -> TritonModule:
    return TritonModule(getattr(module, name), getattr(module, f"{name}_kernels"))


def _format_name(operation: Operation) -> str:
    return f"{operation.name}_{compute_digest(operation)[:8]}"


def _compute_key(operation: Operation, target: GpuTarget, config: Any = None) -> str:
    digest = compute_digest(operation)
    return cache.compute_cache_key("triton", digest, target, config or tuning.list_entries(digest, target))


def _print_operation(operation: Operation, target: GpuTarget, config: Any = None) -> str:
    # Tuning tables are keyed by the operation's digest, which the new name would change.
    config = config or gpu.select_config(operation, target)
    module = gpu.schedule(replace(operation, name=_format_name(operation)), target, config)
    return print_module(module, target.dtype, target.precision)
