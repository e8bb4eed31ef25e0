"""Translates linear layers that MACE's LoRA may have wrapped. Each call merges the low-rank update into the
weights, so the kernels are those of the plain layer, and autograd reaches the factors."""

from typing import Any

import torch

from gcomp.interop.adapter import get_class_path, require_class
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.translator import Feature, Translator

WRAPPERS = tuple(f"mace.modules.lora.LoRA{kind}" for kind in ("O3Linear", "DenseLinear", "FCLayer"))
# The wrappers' attributes that each call reads, or that only the host uses
VARIABLE_ATTRIBUTES = ("scaling", "_cached_merged_weight", "_cached_delta")


def get_base(module: Any) -> Any:
    return module.base if get_class_path(type(module)) in WRAPPERS else module


def compute_weight(module: Any) -> torch.Tensor:
    """Return the weight of `module` in the layout of its base, with any update merged."""
    path = get_class_path(type(module))
    if path == WRAPPERS[0]:
        return module.compute_merged_weight()
    if path in WRAPPERS:
        return module.base.weight.add(module.compute_delta(), alpha=module.scaling)
    return module.weight


def _get_weight_owner(module: Any) -> Any:
    return module if get_base(module) is module else radial.ComputedWeight(compute_weight, module)


def translate_linear(translator: Translator, module: Any, x: Feature) -> Feature:
    return e3nn.translate_linear(translator, get_base(module), x, _get_weight_owner(module))


def read_fully_connected_net(net: Any) -> list[radial.DenseLayer]:
    require_class(net, "e3nn.nn._fc.FullyConnectedNet")
    return [radial.read_dense_layer(get_base(x))._replace(module=_get_weight_owner(x)) for x in net]


def get_dense_parameters(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weight and the bias of a `torch.nn.Linear`."""
    return compute_weight(module), get_base(module).bias
