"""The names in a model that release 0.1.0 accelerated and pickled. Its first call builds new adapters."""

import sys
from types import ModuleType
from typing import Any

from gcomp.algebra import expression
from gcomp.interop.patching import PatchedForward, rebuild_after_loading
from gcomp.interop.registry import find_adapter_class

_after_loading = rebuild_after_loading
_REMOVED_MODULES = {
    "interop.hosts": "e3nn escnn mace nequip sevennet",
    "interop.parts": "contraction convolution edges embedding kernel linear radial species table",
    "algebra": "rowmap",
}


class Swap(PatchedForward):
    def __setstate__(self, state: dict[str, Any]) -> None:
        adapter_class = find_adapter_class(state["module"])
        super().__init__(state["module"], adapter_class, state["tabulate"])  # type: ignore[arg-type]
        self.error = None if adapter_class else "its adapter was removed; call gcomp.accelerate again"
        self.__class__ = PatchedForward  # type: ignore[assignment]


class _Discarded:
    """Stands for each class and function of the removed modules."""

    def __new__(cls, *args: Any) -> "_Discarded":
        return super().__new__(cls)


class _RemovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return super().__getattribute__(name) if name.startswith("__") else _Discarded


# A pickle names this module before any of the removed names.
vars(expression).update(Slot=_Discarded, Projection=_Discarded)
for _package, _names in _REMOVED_MODULES.items():
    for _name in _names.split():
        sys.modules[f"gcomp.{_package}.{_name}"] = _RemovedModule(_name)
