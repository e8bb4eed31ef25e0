"""Chooses the back end for a device, and keeps the compiled runners of each operation."""

import os
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from types import ModuleType

import torch

from gcomp.algebra.operation import Operation, compute_digest

# Takes the inputs and then the prepared indices, all contiguous and aligned, and the sizes, all positive.
# It checks nothing.
Runner = Callable[[Sequence[torch.Tensor], Sequence[int]], Sequence[torch.Tensor]]
# A module with `get_variant(dtype, device)` and `prepare(operation, digest, variant)`, and a variant: all
# that its code depends on.
Backend = tuple[ModuleType, Hashable]

BACKENDS = ("llvm", "triton", "reference")
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
CPU = torch.device("cpu")
_GPU_ALIGNMENT = 16

_modules: dict[str, ModuleType] = {}
_launchers: dict[str, "KernelLauncher"] = {}


def get_backend_name(device: torch.device) -> str:
    return os.environ.get("GCOMP_BACKEND") or ("llvm" if device == CPU else "triton")


def choose_backend(dtype: torch.dtype, device: torch.device) -> Backend:
    if (name := get_backend_name(device)) not in _modules:
        if name not in BACKENDS:
            raise ValueError(f"GCOMP_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
        _modules[name] = import_module(f"gcomp.jit.{name}_runner")
    return _modules[name], _modules[name].get_variant(dtype, device)


def get_contiguous_converter(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the function that gives a tensor the memory layout that a runner expects."""
    return torch.Tensor.contiguous if device == CPU else _make_aligned


def _make_aligned(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _GPU_ALIGNMENT else tensor


def get_launcher(operation: Operation) -> "KernelLauncher":
    """Equal operations share one launcher, and so their kernels."""
    digest = compute_digest(operation)
    return _launchers.get(digest) or _launchers.setdefault(digest, KernelLauncher(operation, digest))


def list_launchers() -> list["KernelLauncher"]:
    """In the order of their creation."""
    return list(_launchers.values())


class KernelLauncher:
    def __init__(self, operation: Operation, digest: str) -> None:
        operation.verify()
        self.operation, self.digest = operation, digest
        self._runners: dict[Backend, Runner] = {}

    def list_backends(self) -> list[Backend]:
        """Those for which a runner has been prepared."""
        return list(self._runners)

    def get_runner(self, backend: Backend) -> Runner:
        if backend not in self._runners:
            module, variant = backend
            self._runners[backend] = module.prepare(self.operation, self.digest, variant)
        return self._runners[backend]

    def run_or_fill_zeros(
        self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> Sequence[torch.Tensor]:
        """As a runner, but a size may be zero."""
        operation, first = self.operation, tensors[0]
        if 0 not in sizes:
            return self.get_runner(choose_backend(first.dtype, first.device))(tensors, sizes)
        if operation.index_count and sizes[0]:
            raise IndexError(f"{operation.name}: {sizes[0]} indices point into an empty tensor")
        return [first.new_zeros(shape) for shape in operation.shapes(sizes)[len(operation.inputs) :]]
