"""Walks a model, and patches each module that has an adapter which matches it."""

import warnings
from contextlib import suppress

import torch
from torch import nn

from gcomp.interop.adapter import NoGainError, UnsupportedError, get_package_name, is_generated
from gcomp.interop.patching import (
    PatchedForward,
    find_example_tensor,
    get_patch,
    patch_module,
    unpatch_module,
)
from gcomp.interop.registry import HOST_NAMES, find_adapter_class, is_potential
from gcomp.interop.reports import Entry, Report, format_fallbacks
from gcomp.support.torch_internals import get_parameters, has_module_hooks

# The attribute of a skipped module that holds the reason
_REASON = "_gcomp_reason"


def accelerate[Model: nn.Module](model: Model, *, tabulate: bool = False) -> Model:
    """Make the model run on generated kernels, in place, and return it.

    With `tabulate`, radial networks are read from a table that is accurate to about float32 rounding.
    `gcomp.interop.report` says which modules were replaced, and `gcomp.interop.restore` undoes it.
    """
    restore(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, which hides its modules: load the model that it was made from")
    example, rejected_count = find_example_tensor(model, torch.empty(0)), 0
    covered: set[nn.Module] = set()
    for module in model.modules():
        try:
            covered.update(() if module in covered else _patch_recognized_module(module, tabulate, example))
        except UnsupportedError as error:
            module.__dict__[_REASON] = str(error)
            # The modules of a rejected potential are still accelerated, but without tables.
            rejected_count += not isinstance(error, NoGainError) and (tabulate or not is_potential(module))
    outcome = report(model)
    if rejected_count or not outcome.swapped:
        rejection = rejected_count and f"left {rejected_count} of the modules that it knows"
        summary = rejection or "found no module to swap"
        message = f"{outcome.host_notice} gcomp {summary}: see gcomp.interop.report(model)"
        warnings.warn(message.lstrip(), stacklevel=2)
    return model


def _patch_recognized_module(module: nn.Module, tabulate: bool, example: torch.Tensor) -> list[nn.Module]:
    """Return the modules that the adapter of `module` covers, if it has one."""
    if not (adapter_class := find_adapter_class(module)):
        return []
    if "forward" in module.__dict__ or (has_module_hooks(module) and not adapter_class.is_potential):
        raise UnsupportedError("it has a hook, or a `forward` of its own")
    patched = PatchedForward(module, adapter_class, tabulate)
    patched.build(example)
    patch_module(patched)
    covered = _list_covered_modules(patched)
    # These run only if the potential falls back to the host's code, so they are built in their first call.
    for child in dict.fromkeys(covered) if adapter_class.is_potential else ():
        with suppress(UnsupportedError):
            if child_adapter_class := find_adapter_class(child):
                patch_module(PatchedForward(child, child_adapter_class, tabulate))
    patched.find_state_change()  # now, so that the first call reads no buffer from a GPU
    return covered


def _list_covered_modules(patched: PatchedForward) -> list[nn.Module]:
    return patched.guard.modules[1:] if patched.guard and patched.adapter else []


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    require_module(model)
    for module in model.modules():
        unpatch_module(module)
        module.__dict__.pop(_REASON, None)
    return model


def report(model: nn.Module) -> Report:
    """List what runs on generated kernels now, and which other modules are known or have weights."""
    require_module(model)
    swapped, left, covered = [], [], set()
    for name, module in model.named_modules():
        patched, entry = get_patch(module), Entry(name, type(module).__name__, "")
        if patched and not patched.is_deferred:
            covered.update(_list_covered_modules(patched))
            if reason := patched.find_state_change():
                left.append(entry._replace(remark=reason))
            else:
                details = patched.adapter.format_details(), *format_fallbacks(patched.fallback_counts)  # type: ignore[union-attr]
                swapped.append(entry._replace(remark="; ".join(filter(None, details))))
        elif module in covered:
            continue
        elif _REASON in module.__dict__ or any(
            weight is not None for weight in get_parameters(module).values()
        ):
            left.append(entry._replace(remark=module.__dict__.get(_REASON, "no adapter was applied to it")))
    return Report(tuple(swapped), tuple(left), _describe_unknown_hosts(model))


def _describe_unknown_hosts(model: nn.Module) -> str:
    packages = {get_package_name(type(module)) for module in model.modules() if not is_generated(module)}
    if not (unknown := sorted(packages - {"torch", "gcomp", "__main__", *HOST_NAMES})):
        return ""
    return f"gcomp has no adapters for {', '.join(unknown)}; its hosts are {', '.join(HOST_NAMES.values())}."


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model should be a torch.nn.Module, got {type(model).__name__}")
