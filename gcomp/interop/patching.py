"""Replaces a module's `forward` with an adapter, and falls back to the host's code call by call.

The module stays the same object, of the same class and with the same children. So optimisers, checkpoints,
copies and conversions are unaffected.
"""

import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import nn

from gcomp.interop.adapter import Adapter, UnsupportedError, get_class_path
from gcomp.interop.guards import StateGuard
from gcomp.interop.operands import find_operand_mismatch
from gcomp.interop.self_check import check_adapter, check_dtype_and_device
from gcomp.support import torch_internals
from gcomp.support.forking import create_fork_safe_lock
from gcomp.support.torch_internals import get_load_hooks

# The methods that torch looks up on a module, and that `patch_module` overrides on the instance
_OVERRIDDEN_METHODS = ("forward", "__prepare_scriptable__", "_replicate_for_data_parallel")
_deferred_build_lock = create_fork_safe_lock()


class PatchedForward:
    """The replacement of `module.forward`. Unless `build` has been called, the first eager call builds it.

    `error` says why there is no adapter, if building failed.
    """

    # The result of `_list_wrappers` at the last build
    _wrapper_names: tuple[str, ...] = ()

    def __init__(self, module: nn.Module, adapter_class: type[Adapter], tabulate: bool) -> None:
        self.module, self.adapter_class, self.tabulate = module, adapter_class, tabulate
        self.adapter: Adapter | None = None
        self.guard: StateGuard | None = None
        self.error: str | None = None
        # The number of calls that ran the host's code, by reason
        self.fallback_counts: Counter[str] = Counter()

    def __reduce_package__(self, exporter: Any) -> NoReturn:
        _reject_export("torch.package")

    @property
    def is_deferred(self) -> bool:
        return self.adapter is None and self.error is None

    def build(self, default_example: torch.Tensor | None = None) -> None:
        """Create and check the adapter. `default_example` has the dtype and the device of a module without
        tensors."""
        module, cls, self._wrapper_names = self.module, self.adapter_class, self._list_wrappers()
        example = find_example_tensor(module, torch.empty(0) if default_example is None else default_example)
        check_dtype_and_device(example)
        try:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                covered = cls.list_covered_modules(module)
                variable_names = cls.list_variable_attributes(module)
                self.guard = StateGuard(module, covered, variable_names, not cls.is_potential)
                if self.guard.find_changes()[0]:
                    raise UnsupportedError("a module inside it has a hook, or a `forward` of its own")
                adapter = cls(module, self.tabulate)
                check_adapter(adapter, example)
        except UnsupportedError:
            raise
        except Exception as error:  # another version of the host may differ in any way
            raise UnsupportedError(f"{type(error).__name__}: {error}") from error
        self.adapter, self.error = adapter, None

    def _list_wrappers(self) -> tuple[str, ...]:
        paths = self.adapter_class.wrapper_paths
        modules = self.module.named_modules() if paths else ()
        return tuple(name for name, module in modules if get_class_path(type(module)) in paths)

    def _try_to_build(self) -> None:
        """Build in a new thread, which has none of the caller's modes and saved tensor hooks."""
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.build).result()
        except UnsupportedError as error:
            self.adapter, self.error = None, str(error)

    def rebuild_if_changed(self) -> None:
        """Coupling coefficients are buffers, so a checkpoint may change the constants of the kernels."""
        if self.guard and self.guard.find_constant_change():
            self._try_to_build()
            if self.error:
                name = type(self.module).__name__
                warnings.warn(f"gcomp cannot run a {name} after loading: {self.error}", stacklevel=2)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reason = self.find_state_change()
        if reason is None and (adapter := self.adapter) is not None:
            operands = adapter.list_operands(*args, **kwargs)
            reason = operands and find_operand_mismatch(operands, adapter.list_weights())  # type: ignore[assignment]
            if not (reason := reason or adapter.find_fallback_reason(*args, **kwargs)):
                return adapter(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            self.fallback_counts[str(reason)] += 1
        return type(self.module).forward(self.module, *args, **kwargs)

    def find_state_change(self) -> str | None:
        """Return the reason why any call would now run the host's code, or None."""
        if torch_internals.is_autocast_enabled():
            return "autocast was enabled"
        if torch.jit.is_tracing():
            return "torch.jit was tracing"
        if torch_internals.has_global_module_hooks() and (self.guard is None or self.guard.modules[1:]):
            return "a global module hook applies to the modules inside it"
        if self.is_deferred and torch_internals.is_plain_eager():
            with _deferred_build_lock:
                if self.is_deferred:
                    self._try_to_build()
        reason = self._find_adapter_failure()
        if reason and self.adapter_class.wrapper_paths and torch_internals.is_plain_eager():
            with _deferred_build_lock:
                if self._list_wrappers() != self._wrapper_names:
                    self._try_to_build()
                    return self._find_adapter_failure()
        return reason

    def _find_adapter_failure(self) -> str | None:
        if self.adapter is None or self.guard is None:
            return self.error or "it was traced before its first eager call"
        if not torch.compiler.is_dynamo_compiling():
            return self._find_guard_failure()
        reason = self.guard.find_module_change() or self._find_guard_failure()
        return reason or (None if self.guard.matches_scalars() else "an attribute was changed")

    @torch_internals.run_while_tracing
    def _find_guard_failure(self) -> str | None:
        assert self.guard
        module_change, constant_change = self.guard.find_changes()
        if module_change or not constant_change:
            return module_change
        if (reason := f"{constant_change} after it was translated") not in self.fallback_counts:
            warnings.warn(f"gcomp cannot run a {type(self.module).__name__}: {reason}", stacklevel=2)
        return reason


def patch_module(patched: PatchedForward) -> None:
    module = patched.module
    overrides = (patched, partial(_reject_export, "TorchScript"), partial(_replicate_host_module, module))
    module.__dict__.update(zip(_OVERRIDDEN_METHODS, overrides))
    module.register_load_state_dict_post_hook(rebuild_after_loading)


def unpatch_module(module: nn.Module) -> None:
    if get_patch(module):
        _remove_overrides(module)
    hooks = get_load_hooks(module)
    for key in [key for key, hook in hooks.items() if hook is rebuild_after_loading]:
        del hooks[key]


def get_patch(module: nn.Module) -> PatchedForward | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, PatchedForward) else None


def find_example_tensor(module: nn.Module, default: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the dtype and the device that `module` computes in."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), default)


def rebuild_after_loading(module: nn.Module, _: Any) -> None:
    if patched := get_patch(module):
        patched.rebuild_if_changed()


def _remove_overrides(module: nn.Module) -> None:
    for name in _OVERRIDDEN_METHODS:
        module.__dict__.pop(name, None)


def _reject_export(exporter_name: str) -> NoReturn:
    raise RuntimeError(
        f"{exporter_name} cannot store an accelerated module: call gcomp.interop.restore(model) first"
    )


def _replicate_host_module(module: nn.Module) -> nn.Module:
    """A replica for `DataParallel` has its own weights, but would share the adapter, which reads those of
    `module`. So replicas run the host's code."""
    replica = type(module)._replicate_for_data_parallel(module)
    _remove_overrides(replica)
    if patched := get_patch(module):
        patched.fallback_counts["DataParallel replicated it"] += 1
    return replica
