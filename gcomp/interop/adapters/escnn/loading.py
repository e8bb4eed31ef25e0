"""Pairs the layers of a spec with the modules of an escnn network, and checks that the two then agree."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from escnn.nn import EquivariantModule, GeometricTensor
from torch import nn

from gcomp.algebra.convolution import Convolution
from gcomp.checker.model import CheckedModel
from gcomp.checker.spec import check_spec
from gcomp.interop.acceleration import restore
from gcomp.interop.adapter import get_class_path, get_package_name
from gcomp.interop.adapters.escnn import transfer
from gcomp.interop.adapters.escnn.channels import MismatchError, match_channels
from gcomp.interop.escnn_classes import ESCNN_ADAPTERS
from gcomp.layers.framework.activations import compute_gain
from gcomp.layers.framework.values import Feature
from gcomp.runtime.model import Model
from gcomp.support.diagnostics import Source
from gcomp.support.torch_internals import pytree
from gcomp.syntax.parser import parse_spec

# Relative to the norm of the host's result, in float32
_TOLERANCE = 3e-4
_SIDES = range(24, 1024)
_MAP_ADAPTERS = ("escnn.Convolution", "escnn.Linear")
_TORCH_KINDS = {
    (nn.Linear, nn.Conv2d, nn.Conv3d): "map",
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d): "norm",
}
# These pass on the constant factor by which a feature of the spec exceeds the host's.
_HOMOGENEOUS_LAYERS = ("dropout", "global_pool", "pool", "blur_pool", "relu")


class _Layer(NamedTuple):
    """`transfer` returns weights by name. The layer has the `shapes` of them, under `path`."""

    path: str
    kind: str
    shapes: dict[str, tuple[int, ...]]
    transfer: Callable[[Any], transfer.Weights]


def compute_state(
    spec_model: Any, escnn_model: nn.Module, example: Any, verify: bool
) -> dict[str, torch.Tensor]:
    checked = _check_model(spec_model)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        host = restore(_copy_host(escnn_model)).cpu().float().eval()
        modules = dict(_list_weighted_modules(host))
        if verify:
            example = _draw_example(spec_model) if example is None else example.cpu().float()
            calls, expected = _run_host(host, example)
            modules = {module: modules[module] for module in [*calls, *modules] if module in modules}
        state = _assign_modules(list(_list_layers(checked)), modules)
        if missing := state.keys() - spec_model.state_dict().keys():
            raise ValueError(f"spec_model has no entry {min(missing)}: remove its parametrisations first")
        if verify:
            candidate = copy.deepcopy(spec_model).cpu().float().eval()
            candidate.load_state_dict(state, strict=False)
            _compare_results(checked, candidate, example, calls, expected)
    return state


def _copy_host(host: nn.Module) -> nn.Module:
    """Neither escnn's groups nor a stored filter with an autograd graph can be copied."""
    values = pytree.tree_leaves([vars(module) for module in host.modules()])
    module_ids = set(map(id, host.modules()))
    shared = [x for x in values if get_package_name(type(x)) == "escnn" and id(x) not in module_ids]
    return copy.deepcopy(
        host, {id(x): x for x in shared} | {id(x): x.detach().clone() for x in host.buffers()}
    )


def _check_model(spec_model: Any) -> CheckedModel:
    if not isinstance(spec_model, Model):
        raise TypeError(f"spec_model should be the model of a spec, got {type(spec_model).__name__}")
    if not hasattr(spec_model, "_blank"):
        fix = "load the weights into the model from gcomp.load(spec), and then copy its state_dict"
        raise TypeError(f"spec_model is from a built package, which lacks the spec's types: {fix}")
    (text, constants, file_name), name = type(spec_model)._blank.args  # type: ignore[attr-defined]
    source = Source(file_name, text)
    return next(
        model for model in check_spec(source, parse_spec(source), constants).models if model.name == name
    )


def _find_kind(module: nn.Module) -> str | None:
    adapter = ESCNN_ADAPTERS.get(get_class_path(type(module)), "")
    torch_kinds = (kind for classes, kind in _TORCH_KINDS.items() if type(module) in classes)
    return (
        "map" if adapter in _MAP_ADAPTERS else "norm" if adapter.endswith("Norm") else next(torch_kinds, None)
    )


def _list_weighted_modules(module: nn.Module, name: str = "") -> Iterator[tuple[nn.Module, str]]:
    label = f"{name or 'escnn_model'} ({type(module).__name__})"
    if _find_kind(module):
        yield module, label
        return
    if any(weight.requires_grad for weight in module.parameters(recurse=False)):
        raise ValueError(f"the module {label} has weights, and no layer of a spec can take them")
    for child_name, child in module.named_children():
        yield from _list_weighted_modules(child, f"{name}.{child_name}".lstrip("."))


def _compute_input_gain(x: Feature) -> float:
    """An `mlp` scales its activations, and the host does not."""
    while x.site.layer in _HOMOGENEOUS_LAYERS:
        x = x.inputs[0]
    return compute_gain(x.site.arguments.get("activation", "silu")) if x.site.layer == "mlp" else 1.0


def _list_layers(model: CheckedModel) -> Iterator[_Layer]:
    convolutions = [node for node in model.build_program().kernels if isinstance(node.operation, Convolution)]
    for site, y in {feature.site: feature for feature in model.features if feature.site.weights}.items():
        path, x = ".".join(site.path), site.arguments.get("x")
        shapes = {weight.path[-1]: weight.shape for weight in site.weights}
        if (
            site.layer not in ("conv", "conv_transpose", "linear", "batch_norm", "mlp")
            or "per" in site.arguments
        ):
            raise ValueError(f"the layer {path} has weights, and no module of escnn can give them")
        assert isinstance(x, Feature)
        options: dict[str, Any] = {"x": x, "gain": _compute_input_gain(x)}
        if site.layer == "batch_norm":
            epsilon = site.weights[-1].epsilon
            yield _Layer(path, "norm", shapes, partial(transfer.transfer_norm, epsilon=epsilon, **options))
        elif site.layer == "mlp":
            yield from _list_mlp_layers(path, x, y, shapes)
        elif site.layer == "linear":
            function = partial(transfer.transfer_linear, y=y, has_bias="bias" in shapes, **options)
            yield _Layer(path, "map", shapes, function)
        else:
            nodes = [node for node in convolutions if node.layers == (path,)]
            yield _Layer(
                path, "map", shapes, partial(transfer.transfer_convolution, y=y, nodes=nodes, **options)
            )


def _list_mlp_layers(
    path: str, x: Feature, y: Feature, shapes: dict[str, tuple[int, ...]]
) -> Iterator[_Layer]:
    def transfer_layer(suffix: str, *arguments: Any) -> Callable[[Any], transfer.Weights]:
        return lambda module: {n + suffix: x for n, x in transfer.transfer_linear(module, *arguments).items()}

    gain = _compute_input_gain(x)
    for suffix in [name.removeprefix("weight") for name in shapes if name.startswith("weight")]:
        hidden = replace(y, type=y.group.invariants(shapes[f"weight{suffix}"][0] // x.type.dim))
        own_shapes = {name: shape for name, shape in shapes.items() if name.endswith(suffix)}
        yield _Layer(path, "map", own_shapes, transfer_layer(suffix, x, hidden, len(own_shapes) > 1, gain))
        x, gain = hidden, _compute_input_gain(y)


def _assign_modules(layers: list[_Layer], modules: dict[nn.Module, str]) -> dict[str, torch.Tensor]:
    state, unused = dict[str, torch.Tensor](), dict(modules)
    for layer in layers:
        reasons = []
        for module in [module for module in unused if _find_kind(module) == layer.kind]:
            try:
                weights = layer.transfer(module)
                if not (weights.keys() - layer.shapes.keys()) & {"weight"} or _is_identity(weights):
                    break
                raise MismatchError("the module has a weight and a bias, and the layer has affine=false")
            except MismatchError as error:
                reasons.append(f"it does not match the next one, {unused[module]}: {error}")
        else:
            raise ValueError(
                f"found no module for the layer {layer.path}: {(*reasons, 'all of its kind are used')[0]}"
            )
        del unused[module]
        state |= {
            f"{layer.path}.{name}": torch.from_numpy(weights[name].reshape(shape))
            for name, shape in layer.shapes.items()
        }
    if unused:
        raise ValueError(f"the spec has no layer for the module {next(iter(unused.values()))}")
    return state


def _is_identity(weights: transfer.Weights) -> bool:
    return np.allclose(weights["weight"], 1, atol=1e-4) and np.allclose(weights["bias"], 0, atol=1e-4)


def _draw_example(spec_model: Any) -> torch.Tensor:
    port, *others = spec_model.inputs.values()
    if others or not hasattr(port, "windows"):
        raise ValueError("only a model with one feature as its argument can be verified: pass verify=False")
    sides = (next((n for n in _SIDES if all(w.fits(n) for w in axis)), _SIDES[0]) for axis in port.windows)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, port.width, *(port.shapes[0] if port.shapes else sides), generator=generator)


def _run_host(host: Any, example: torch.Tensor) -> tuple[list[nn.Module], Any]:
    """Return the modules in the order of their calls, and the result."""
    calls: list[nn.Module] = []
    handles = [module.register_forward_pre_hook(lambda m, _: calls.append(m)) for module in host.modules()]
    try:
        return calls, host(
            GeometricTensor(example.clone(), host.in_type)
            if isinstance(host, EquivariantModule)
            else example.clone()
        )
    except Exception as error:
        fix = "pass an `example` that it takes, or verify=False"
        raise ValueError(f"escnn_model failed on a tensor of shape {list(example.shape)}: {fix}") from error
    finally:
        for handle in handles:
            handle.remove()


def _convert_tensor(feature: Feature, x: torch.Tensor, types: list[Any]) -> torch.Tensor:
    """Convert the channels of `x` to the spec's, if the first of the host's `types` describes them."""
    if not (
        types and types[0].size == feature.type.dim == x.shape[1]
    ) or feature.type == feature.group.invariants(x.shape[1]):
        return x
    matrix = torch.from_numpy(match_channels(feature, types[0], is_ir_mul=False).toarray()).to(x)
    return torch.einsum("sh,bh...->bs...", matrix, x)


def _compare_results(
    model: CheckedModel, candidate: nn.Module, example: torch.Tensor, calls: list[Any], result: Any
) -> None:
    modules = [module for module in calls if isinstance(module, EquivariantModule) and module.in_type]
    source: Any = next(iter(model.inputs.values()))
    results = candidate(_convert_tensor(source, example, [module.in_type for module in modules]))
    actual, expected = (x if isinstance(x, tuple | list) else [x] for x in (results, result))
    if len(actual) != len(expected):
        raise ValueError(f"the spec has {len(actual)} results, and escnn_model has {len(expected)}")
    for feature, ours, theirs in zip(model.outputs, actual, expected):
        is_typed = isinstance(theirs, GeometricTensor)
        types = [theirs.type] if is_typed else [module.out_type for module in reversed(modules)]
        theirs = _convert_tensor(feature, theirs.tensor if is_typed else theirs, types)
        if ours.squeeze().shape != theirs.squeeze().shape:
            raise ValueError(
                f"the spec returns the shape {list(ours.shape)}, and escnn_model {list(theirs.shape)}"
            )
        if not (error := (ours.flatten() - theirs.flatten()).norm()) <= _TOLERANCE * theirs.norm():
            raise ValueError(
                f"all weights fit, but the results differ by {error / theirs.norm():.1e} of their norm: "
                "check the layers without weights and the order of parallel branches, or pass verify=False"
            )
