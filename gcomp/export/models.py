"""The export to plain torch."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import fx

from gcomp.export.folding import fold_graph
from gcomp.export.modules import build_graph_module
from gcomp.export.tracing import trace_model
from gcomp.runtime.model import Model
from gcomp.runtime.ports import FeatureSpec
from gcomp.runtime.scopes import WEIGHT_HOOKS_KEY, run_weight_hooks
from gcomp.support.torch_internals import get_forward_hooks, get_forward_pre_hooks


def to_torch(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that computes what `model.eval()` does, and needs no gcomp to run, save or load.

    `model` is a built model, or any module that holds some.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected an instance of a model, got {model!r}")
    exported = {id(module): export_model(module) for module in model.modules() if isinstance(module, Model)}
    # `deepcopy` substitutes the entries of its memo, so it replaces each built model by its export.
    plain = copy.deepcopy(model, dict(exported))
    for cls in map(type, plain.modules()):
        if cls.__module__.startswith("gcomp."):
            raise ValueError(f"cannot export a {cls.__name__}: only models built from a spec can be exported")
    if not exported:
        raise ValueError(f"this {type(model).__name__} holds no model built by gcomp")
    return plain.eval()


def export_model(model: Model) -> fx.GraphModule:
    name = type(model).__name__
    for port in model.inputs.values():
        if not isinstance(port, FeatureSpec):
            raise ValueError(f"cannot export {name}: `{port.name}` is `{port.text}`, and no grid or feature")
    built: Any = next(cls for cls in type(model).__mro__ if "inputs" in vars(cls))
    has_hooks = get_forward_hooks(model) or get_forward_pre_hooks(model).keys() - {WEIGHT_HOOKS_KEY}
    if model.forward != built.forward.__get__(model) or has_hooks:
        raise ValueError(
            f"cannot export {name}: it overrides `forward` or has hooks; "
            "put that code in a module that holds the built model, and export that module"
        )
    # Filters are expanded and folded in float64, and rounded once.
    with torch.no_grad():
        model_copy = copy.deepcopy(model).to("cpu", torch.float64).eval()
        run_weight_hooks(model_copy, ())
        graph = trace_model(model_copy)
        fold_graph(graph)
        plain = build_graph_module(graph, name)
    reference_tensor = next(chain(model.parameters(), model.buffers()), torch.empty(0))
    return plain.to(reference_tensor.device, reference_tensor.dtype)
