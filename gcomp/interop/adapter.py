"""The interface of adapters, and the errors with which they reject a module."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gcomp.interop.operands import Operand
from gcomp.support.torch_internals import get_children, get_parameters

# Takes a shape, and returns normally distributed values whose gradient the self-check compares.
Random = Callable[..., torch.Tensor]
# A parent, the name of one of its children, and that child.
ChildEntry = tuple[nn.Module, str, nn.Module]

# `torch.package` puts this before the name of each module that it imports from an archive.
_PACKAGE_PREFIX = re.compile(r"^<torch_package_\d+>\.")


class UnsupportedError(Exception):
    """The reason why a module is not accelerated."""


class NoGainError(UnsupportedError):
    """The host is faster for this module, so skipping it needs no warning."""


class Adapter:
    """Computes what a host's module does. It owns no weights: it reads the module's in every call."""

    # Relative to the largest value. The self-check allows more where the dtype needs it.
    tolerance = 1e-7
    # Whether `module` is a whole model, of which only the covered modules are translated
    is_potential = False
    # The attributes, buffers and parameters, of any covered module, that the adapter does not read, or reads
    # and casts in every call. All other attributes and buffers are constants of its kernels.
    variable_attributes: tuple[str, ...] = ()
    # The class paths of wrappers, such as LoRA's, that the host adds to a model or removes from it at any
    # time. The module is then translated again.
    wrapper_paths: tuple[str, ...] = ()

    def __init__(self, module: Any, tabulate: bool) -> None:
        self.module = module
        modules = [module, *(child for _, _, child in self.list_covered_modules(module))]
        self._weight_owners = [owner for owner in modules if get_parameters(owner)]

    @classmethod
    def list_covered_modules(cls, module: nn.Module) -> list[ChildEntry]:
        """Return the descendants of `module` whose computation the adapter has translated."""
        return list(iterate_descendants(module))

    @classmethod
    def list_variable_attributes(cls, module: nn.Module) -> Sequence[str]:
        """Override it where the names depend on the module."""
        return cls.variable_attributes

    def list_operands(self, *args: Any, **kwargs: Any) -> list[Operand]:
        """Describe what the kernels require of the arguments of `forward`. The first operand sets the dtype
        and the device."""
        return []

    def list_weights(self) -> list[torch.Tensor]:
        items = [item for owner in self._weight_owners for item in get_parameters(owner).items()]
        return [x for name, x in items if x is not None and name not in self.variable_attributes]

    def find_fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        """Return any other reason to run the host's code. It is called only if the operands match."""
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of the module's `forward`."""
        raise NotImplementedError

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        """Apply `call`, which is the adapter or the host's `forward`, to random input."""
        raise NotImplementedError

    def format_details(self) -> str:
        """Return the text of the module's entry in the report."""
        return ""


def get_class_path(cls: type) -> str:
    return f"{_PACKAGE_PREFIX.sub('', cls.__module__)}.{cls.__qualname__}"


def get_package_name(cls: type) -> str:
    return get_class_path(cls).partition(".")[0]


def require_class(module: Any, *paths: str) -> None:
    """Reject subclasses too, since they may compute anything."""
    if (path := get_class_path(type(module))) not in paths:
        names = " or ".join(expected.rpartition(".")[2] for expected in paths)
        raise UnsupportedError(f"it holds a {path} where the host has its {names}")


def is_generated(module: nn.Module) -> bool:
    """Whether it is generated code, which e3nn replaces with a new object in each copy."""
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def iterate_descendants(module: nn.Module, names: Container[str] | None = None) -> Iterator[ChildEntry]:
    """Yield the children in `names`, by default all, and their descendants, except generated code."""
    for name, child in get_children(module).items():
        if child is not None and not is_generated(child) and (names is None or name in names):
            yield module, name, child
            yield from iterate_descendants(child)
