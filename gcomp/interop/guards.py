"""Detects changes to the modules, attributes and buffers that an adapter has translated."""

import hashlib
from collections.abc import Sequence
from functools import cache
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import nn

from gcomp.interop import devices
from gcomp.interop.adapter import ChildEntry, is_generated
from gcomp.jit.capture import run_outside_capture
from gcomp.support import torch_internals
from gcomp.support.torch_internals import MODULE_HOOK_ATTRIBUTES, get_buffers, get_children, has_module_hooks

_VALUE_TYPES = (bool, int, float, str, tuple, type(None))
# e3nn's `normalize2mom` holds its activation under this name.
_FUNCTION_ATTRIBUTE = "f"
# No `forward` reads this buffer of e3nn's modules.
_UNUSED_BUFFER = "output_mask"
# Unpickling traces generated code again, which registers each buffer under a second name.
_ALIAS_PREFIX = "_tensor_constant"
_get_forward = attrgetter("forward")


class StateGuard:
    """Records the classes of `module` and of the `covered` modules, and the constants of the latter: all
    plain attributes and buffers but the `variable_names`. With `has_constants`, also those of `module`."""

    def __init__(
        self,
        module: nn.Module,
        covered: Sequence[ChildEntry],
        variable_names: Sequence[str],
        has_constants: bool,
    ) -> None:
        self._module, self._module_class = module, type(module)
        self._covered = [(*entry, type(entry[2]), len(get_children(entry[2]))) for entry in covered]
        self.modules = [module, *(child for _, _, child in covered)]
        self._ignored_names = {*_get_base_attributes(), *variable_names, _UNUSED_BUFFER}
        self._constant_owners = self.modules if has_constants else self.modules[1:]
        self._attributes = [self._read_attributes(owner) for owner in self._constant_owners]
        self._digest = _compute_digest([get_buffers(owner)[name] for owner, name in self._list_buffers()])
        # The rest belongs to this process and this copy.
        self._forwards = [type(module).forward for module in self.modules]
        self._snapshot: _Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_forwards": [], "_snapshot": None}

    def find_changes(self) -> tuple[str | None, str | None]:
        """Return the results of `find_module_change` and `find_constant_change`. They are computed again only
        if the last snapshot is outdated, since they are slow, and may synchronise a GPU."""
        if self._snapshot and self._snapshot.is_current():
            return self._snapshot.changes
        changes = self.find_module_change(), self.find_constant_change()
        if torch_internals.is_plain_eager():
            self._snapshot = self._take_snapshot(changes)
        return changes

    def find_module_change(self) -> str | None:
        if type(self._module) is not self._module_class:
            return "its class was replaced, as by a parametrisation"
        for parent, name, child, child_class, child_count in self._covered:
            is_replaced = get_children(parent).get(name) is not child or type(child) is not child_class
            if is_replaced or len(get_children(child)) != child_count:
                return "a module inside it was replaced"
            if has_module_hooks(child) or has_foreign_forward(child):
                return "a module inside it was hooked"
        return None

    def find_constant_change(self) -> str | None:
        self._forwards = self._forwards or [type(module).forward for module in self.modules]
        for module, forward in zip(self.modules, self._forwards):
            if type(module).forward is not forward:
                return f"{type(module).__name__}.forward was replaced"
        for owner, attributes in zip(self._constant_owners, self._attributes):
            if not attributes.items() <= owner.__dict__.items():
                name = next(item[0] for item in attributes.items() if item not in owner.__dict__.items())
                return f"{type(owner).__name__}.{name} was changed"
            if any(map(has_module_hooks, _list_generated_children(owner))):
                return "generated code was hooked"
        buffers = [get_buffers(owner)[name] for owner, name in self._list_buffers()]
        if any(buffer.requires_grad for buffer in buffers):
            return "a buffer requires a gradient"
        if any(map(torch_internals.is_fake, buffers)):
            return self._snapshot.changes[1] if self._snapshot else None
        is_wrapped = any(map(torch_internals.is_functorch_wrapped, buffers))
        return "a buffer was changed" if is_wrapped or _compute_digest(buffers) != self._digest else None

    def matches_scalars(self) -> bool:
        """The part of `find_constant_change` that Dynamo traces, so that an edit makes it recompile."""
        return all(
            isinstance(value, tuple) or getattr(owner, name, None) == value
            for owner, attributes in zip(self._constant_owners, self._attributes)
            for name, value in attributes.items()
        )

    def _read_attributes(self, module: nn.Module) -> dict[str, Any]:
        items = (item for item in module.__dict__.items() if item[0] not in self._ignored_names)
        return {name: x for name, x in items if isinstance(x, _VALUE_TYPES) or name == _FUNCTION_ATTRIBUTE}

    def _list_buffers(self) -> list[tuple[Any, str]]:
        return [
            (owner, name)
            for module in self._constant_owners
            for owner in (module, *_list_generated_children(module))
            for name, buffer in sorted(get_buffers(owner).items())
            if buffer is not None and name not in self._ignored_names and buffer.numel()
            if not name.startswith(_ALIAS_PREFIX)
        ]

    def _take_snapshot(self, changes: tuple[str | None, str | None]) -> "_Snapshot":
        generated = [child for owner in self._constant_owners for child in _list_generated_children(owner)]
        hooks = [(x.__dict__, name) for x in self.modules[1:] + generated for name in MODULE_HOOK_ATTRIBUTES]
        entries = [(x.__dict__, "forward") for x in self.modules[1:]] + hooks
        entries += [(get_children(x), name) for x in self.modules for name in get_children(x)]
        constants = zip(self._constant_owners, self._attributes)
        entries += [(owner.__dict__, name) for owner, names in constants for name in names]
        containers = [owner[name] for owner, name in hooks] + [get_children(x) for x in self.modules]
        return _Snapshot(self.modules, entries, containers, self._list_buffers(), changes)


class _Snapshot:
    """All that a guard's result depends on, in lists that `map` compares without running Python code.

    `entries` are keys of dictionaries, and `containers` are compared by length.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        entries: list[tuple[dict[str, Any], str]],
        containers: list[Any],
        buffers: list[tuple[Any, str]],
        changes: tuple[str | None, str | None],
    ) -> None:
        self.changes, self._modules, self._containers = changes, modules, containers
        self._entries = [owner for owner, _ in entries], [key for _, key in entries]
        self._buffer_entries = [get_buffers(owner) for owner, _ in buffers], [name for _, name in buffers]
        self._classes = list({type(module) for module in modules})
        self._buffers = [get_buffers(owner)[name] for owner, name in buffers]
        self._versioned_buffers = [buffer for buffer in self._buffers if not buffer.is_inference()]
        self._objects, self._numbers = self._list_objects(), self._list_numbers()
        # A write through `.data` keeps the version, so on a CPU the bytes are compared too.
        readable = [x for x in self._buffers if devices.is_host_readable(x) and x.dtype.itemsize >= 4]
        self._arrays = [buffer.detach().numpy().ravel("K") for buffer in readable]
        self._contents = [array.tobytes() for array in self._arrays]

    def _list_objects(self) -> list[Any]:
        classes = *map(type, self._modules), *map(_get_forward, self._classes)
        return [*classes, *map(dict.get, *self._entries), *map(getitem, *self._buffer_entries)]

    def _list_numbers(self) -> list[Any]:
        addresses = map(torch.Tensor.data_ptr, self._buffers)
        versions = map(torch_internals.get_version_and_requires_grad, self._versioned_buffers)
        return [*map(len, self._containers), *addresses, *versions]

    def is_current(self) -> bool:
        # The arrays are valid only at the same addresses. `startswith` compares them without a copy.
        return (
            all(map(is_, self._list_objects(), self._objects))
            and self._list_numbers() == self._numbers
            and all(map(bytes.startswith, self._contents, self._arrays))
        )


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that gcomp did not put there."""
    return "forward" in module.__dict__ and not hasattr(module.__dict__["forward"], "adapter_class")


def _list_generated_children(module: nn.Module) -> list[nn.Module]:
    """Sorted by name, since a copy of `module` regenerates them in another order."""
    return [x for _, x in sorted(get_children(module).items()) if x is not None and is_generated(x)]


@cache
def _get_base_attributes() -> frozenset[str]:
    return frozenset([*vars(nn.Module()), "_compiled_call_impl"])


def _compute_digest(buffers: Sequence[torch.Tensor]) -> bytes:
    """Hash the float32 values, so that `.float()` and `.double()` do not change the result."""

    def hash_values() -> bytes:
        with torch_internals.disable_modes_and_transforms():
            arrays = (x.detach().cpu().float().numpy() for x in buffers if not x.is_meta)
            return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    # A copy to the host would invalidate the capture of a CUDA graph.
    is_captured = buffers and buffers[0].is_cuda and devices.is_capturing()
    return run_outside_capture(hash_values, buffers[0].device) if is_captured else hash_values()
