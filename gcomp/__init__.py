"""A compiler for equivariant neural networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gcomp.import_hook import register_ops_with_torch

if TYPE_CHECKING:
    from gcomp import atoms, cartesian, export, interop, nn, symbolic, testing
    from gcomp.action import act
    from gcomp.compiler import load, loads
    from gcomp.interop import accelerate
    from gcomp.runtime.graph import Graph
    from gcomp.support.diagnostics import SpecError

__all__ = [
    "Graph",
    "SpecError",
    "accelerate",
    "act",
    "atoms",
    "cartesian",
    "export",
    "interop",
    "load",
    "loads",
    "nn",
    "symbolic",
    "testing",
]

# Imported on first use, so that checking a spec does not wait for torch. The other names are modules.
_HOMES = {
    "Graph": "gcomp.runtime.ops",
    "SpecError": "gcomp.support.diagnostics",
    "accelerate": "gcomp.interop",
    "act": "gcomp.action",
    "load": "gcomp.compiler",
    "loads": "gcomp.compiler",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"gcomp.{name}")
    raise AttributeError(f"module 'gcomp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


register_ops_with_torch()
