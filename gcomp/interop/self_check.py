"""Compares an adapter with its module on random input and weights, in values and gradients."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gcomp.interop.adapter import Adapter, UnsupportedError, is_generated
from gcomp.interop.operands import DEVICE_TYPES, FLOAT_DTYPES
from gcomp.support.torch_internals import get_buffers, get_children, get_parameters, pytree

# A GPU's libraries may round a float32 product to TF32.
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 5e-5, 3e-3
# Rounding errors accumulate over the layers of a whole model.
_POTENTIAL_FACTOR = 10
_WEIGHT_NOISE = 0.1


def check_dtype_and_device(example: torch.Tensor) -> None:
    if example.dtype not in FLOAT_DTYPES:
        raise UnsupportedError(f"its dtype is {example.dtype}; the self-check requires float32 or float64")
    if example.device.type not in DEVICE_TYPES:
        raise UnsupportedError(f"it is on the device type {example.device.type}, which has no back end")


def check_adapter(adapter: Adapter, example: torch.Tensor) -> None:
    """Raise unless the adapter matches its module in the dtype and on the device of `example`.

    It runs on a clone, so the user's module, its gradients and its hooks are never touched.
    """
    is_double = example.dtype == torch.float64
    rounding = 0 if is_double else _FLOAT32_TOLERANCE if example.is_cpu else _TF32_TOLERANCE
    rounding *= _POTENTIAL_FACTOR if adapter.is_potential else 1
    clones: dict[int, Any] = {}
    _clone_module(adapter.module, clones, torch.Generator().manual_seed(1))
    clone = copy.deepcopy(adapter, clones)
    with torch.enable_grad(), torch.autocast(example.device.type, enabled=False):
        expected = _compute_results(clone, clone.module.forward, example)
        actual = _compute_results(clone, clone, example)
    if expected.keys() != actual.keys():
        raise UnsupportedError("the kernel returns other tensors than the module")
    for name, value in expected.items():
        if actual[name].shape != value.shape:
            raise UnsupportedError(f"the kernel differs from the module in the shape of {name}")
        if value.numel():
            error, size = (float(t.detach().abs().max()) for t in (actual[name] - value, value))
            if not error <= max(adapter.tolerance, rounding) * size:
                raise UnsupportedError(
                    f"the kernel differs from the module in {name}, by {error:.1e} in {size:.1e}"
                )


def _clone_module(module: Any, clones: dict[int, Any], generator: torch.Generator) -> Any:
    """A module without hooks that shares the constants of `module`, and has perturbed copies of its
    parameters: weights of zero would match any kernel. `clones` maps the id of each original to its clone."""
    if module is None or is_generated(module):
        return module
    if id(module) not in clones:
        clone = clones[id(module)] = object.__new__(type(module))
        clone.__dict__.update(module.__dict__ | vars(nn.Module()), training=module.training)
        clone.__dict__.pop("forward", None)
        get_buffers(clone).update(get_buffers(module))
        for name, weight in get_parameters(module).items():
            if weight is not None and id(weight) not in clones:
                noise = _WEIGHT_NOISE * _draw_noise(weight.shape, generator, weight)
                clones[id(weight)] = nn.Parameter(weight.detach() + noise)
            get_parameters(clone)[name] = clones.get(id(weight))
        for name, child in get_children(module).items():
            get_children(clone)[name] = _clone_module(child, clones, generator)
    return clones[id(module)]


def _draw_noise(shape: tuple[int, ...], generator: torch.Generator, example: torch.Tensor) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(example)


def _compute_results(
    adapter: Adapter, call: Callable[..., Any], example: torch.Tensor
) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs: list[torch.Tensor] = []

    def draw_input(*shape: int) -> torch.Tensor:
        inputs.append(_draw_noise(shape, generator, example).requires_grad_())
        return inputs[-1]

    result = adapter.run_self_check(call, draw_input)
    outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    results = {f"output {n}": output for n, output in enumerate(outputs)}
    leaves = {f"input {n}": x for n, x in enumerate(inputs)} | dict(adapter.module.named_parameters())
    # The cotangent includes the output itself, or the gradient of a common factor could cancel to rounding.
    loss = sum((y * (y.detach() + _draw_noise(y.shape, generator, example))).sum() for y in outputs)
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        results |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
    return results
