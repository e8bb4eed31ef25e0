"""Registers gcomp's ops as soon as torch is imported, so that gcomp itself need not import torch.

`import gcomp` is then enough to load an exported program, and `gcomp check` still does not wait for torch.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRATION_MODULE = "gcomp.runtime.ops"


def register_ops_with_torch() -> None:
    """At once if torch is imported, and otherwise at the end of its import."""
    if sys.modules.get("torch"):
        import_module(_REGISTRATION_MODULE)
    else:
        sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _TorchLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _TorchLoader:
    """Stands in for torch's own loader until the module starts to execute."""

    def __init__(self, loader: Any, finder: _TorchFinder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self._finder]
        # A runtime module that is importing torch is incomplete. Every public name imports the ops anyway.
        if not any(_is_importing_runtime(*entry) for entry in list(sys.modules.items())):
            import_module(_REGISTRATION_MODULE)


def _is_importing_runtime(name: str, module: ModuleType) -> bool:
    return name.startswith(("gcomp.runtime.", "gcomp.jit.", "gcomp.support.")) and getattr(
        module.__spec__, "_initializing", False
    )
