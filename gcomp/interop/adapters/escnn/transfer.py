"""Computes the weights with which one layer of a spec does what one module of a host does."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from escnn.nn import GeometricTensor

from gcomp.algebra.convolution import Convolution, PatternEntry
from gcomp.interop.adapters.escnn.channels import MismatchError, match_channels
from gcomp.interop.adapters.escnn.filters import fit_weights
from gcomp.interop.adapters.escnn.packing import FieldLayout
from gcomp.layers.framework.filters import list_blocks, list_columns
from gcomp.layers.framework.outputs import derive_invariant_vectors
from gcomp.layers.framework.values import Feature
from gcomp.lowering.linear import lower_linear
from gcomp.lowering.linear_forms import group_entries
from gcomp.program.ir import KernelNode

# By the name of a weight in its layer
Weights = dict[str, np.ndarray]
# Relative to the largest value. The host computes in float32.
_TOLERANCE = 2e-5
_POINTWISE = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().double().numpy()


def _require_zero(residual: np.ndarray, reference: np.ndarray, reason: str) -> None:
    if not np.abs(residual).max(initial=0) <= _TOLERANCE * np.abs(reference).max(initial=0):
        raise MismatchError(reason)


def _read_filter(module: Any, source: Feature, target: Feature) -> tuple[np.ndarray, np.ndarray]:
    """Return the dense `[target, source, tap]` filter and the bias, in the spec's `ir_mul` layout."""
    is_escnn, groups = hasattr(module, "in_type"), getattr(module, "groups", 1)
    tensor = getattr(module, "matrix", None) if is_escnn else module.weight
    filter, bias = (
        _to_array(module.filter if tensor is None else tensor),
        getattr(module, "expanded_bias", module.bias),
    )
    blocks = filter.reshape(groups, len(filter) // groups, filter.shape[1], -1)
    filter = np.einsum("gh,gtsp->gthsp", np.eye(groups), blocks).reshape(len(filter), -1, blocks.shape[-1])
    filter = filter.swapaxes(0, 1) if _is_transposed(module) else filter
    types = (module.in_type, module.out_type) if is_escnn else filter.shape[1::-1]
    columns, rows = map(match_channels, (source, target), types)
    filter = np.stack([rows @ filter[..., tap] @ columns.T for tap in range(filter.shape[2])], axis=2)
    return filter, np.zeros(len(filter)) if bias is None else rows @ _to_array(bias)


def _take_block(
    filter: np.ndarray, rows: slice, columns: slice, dims: tuple[int, int], groups: int = 1
) -> np.ndarray:
    """Return the `[source field of a group, target field, target, source, tap]` filters, and zero them in
    `filter`. `dims` has the target's and the source's component count."""
    block = filter[rows, columns]
    fields = block.reshape(
        dims[0], groups, block.shape[0] // dims[0] // groups, dims[1], groups, -1, block.shape[2]
    )
    diagonal = np.einsum("tgosgip->igotsp", fields)
    result = diagonal.reshape(len(diagonal), -1, *diagonal.shape[3:]).copy()
    diagonal[...] = 0
    filter[rows, columns] = fields.reshape(block.shape)
    return result


def _fit(entries: Sequence[PatternEntry], profiles: Any, filters: np.ndarray) -> np.ndarray:
    """Return `[weight, source field, target field]`."""
    weights, residual = fit_weights(entries, profiles, filters.reshape(-1, *filters.shape[2:]))
    reason = "the layer lacks some of its filters: check the group, `rings`, `sigma` and `frequency_cutoff`"
    _require_zero(np.array(residual), filters, reason)
    return weights.reshape(-1, *filters.shape[:2])


def _fit_bias(bias: np.ndarray, target: Feature, has_bias: bool) -> Weights:
    parts, expanded = [np.zeros(0)], np.zeros_like(bias)
    for columns, (_, rep) in zip(target.type.slices, target.type.summands):
        if has_bias and len(basis := np.array(derive_invariant_vectors(rep))):
            weights = np.linalg.pinv(basis.T) @ bias[columns].reshape(rep.dim, -1)
            parts.append(weights.ravel())
            expanded[columns] = (basis.T @ weights).ravel()
    _require_zero(bias - expanded, bias, "the module has a bias that the layer lacks: write `bias=true`")
    return {"bias": np.concatenate(parts)} if has_bias else {}


def _describe_geometry(conv: Convolution) -> dict[str, Any]:
    """Return the attributes of a module with the same window."""
    is_transposed = conv.name == "conv_transpose"
    offsets = [np.unique(axis).tolist() for axis in np.array(conv.taps).T * (-1 if is_transposed else 1)]
    return {
        "transposed": is_transposed,
        "kernel_size": [len(axis) for axis in offsets],
        "stride": list(conv.divisor if is_transposed else conv.stride),
        "padding": [-axis[0] for axis in offsets],
        "dilation": [axis[1] - axis[0] if axis[1:] else 1 for axis in offsets],
    }


def _require_geometry(module: Any, geometry: dict[str, Any]) -> None:
    """Other boundaries than zeros pad before the convolution."""
    attributes = _POINTWISE | vars(module) | {"transposed": _is_transposed(module)}
    for name, value in geometry.items():
        is_checked = name != "padding" or attributes.get("padding_mode", "zeros") == "zeros"
        if is_checked and np.any(np.array(value) != attributes[name]):
            raise MismatchError(f"the layer has {name} {value}, and the module has {attributes[name]}")


def _is_transposed(module: Any) -> bool:
    return type(module).__name__.endswith("Transposed")


def transfer_convolution(
    module: Any, x: Feature, y: Feature, nodes: Sequence[KernelNode], gain: float
) -> Weights:
    """`nodes` are the layer's convolutions. The layer's input is `gain` times the module's."""
    _require_geometry(module, _describe_geometry(nodes[0].operation))  # type: ignore[arg-type]
    filter, bias = _read_filter(module, x, y)
    is_steerable, remainder, weights = y.site.builder.group.is_steerable, filter / gain, {}
    sources, targets = (list_columns(list_blocks(feature.type, is_steerable)) for feature in (x, y))
    for node in nodes:
        conv: Any = node.operation
        # Between sums of types, a filter's name ends in the numbers of its two blocks.
        i, j = map(int, (name := node.operands[1].name).split("_")[1:] or (0, 0))
        dims = conv.target.components, conv.source.components
        weights[name] = _fit(
            conv.entries, conv.profiles, _take_block(remainder, targets[j], sources[i], dims, conv.groups)
        )
    _require_zero(remainder, filter, "the module connects fields that the layer does not: check `groups`")
    return weights | _fit_bias(bias, y, any(weight.path[-1] == "bias" for weight in y.site.weights))


def transfer_linear(module: Any, x: Feature, y: Feature, has_bias: bool, gain: float) -> Weights:
    _require_geometry(module, _POINTWISE)
    filter, bias = _read_filter(module, x, y)
    operation, remainder, parts = lower_linear(x.type, y.type), filter / gain, [np.zeros(0)]
    for (i, j), entries in sorted(group_entries(operation, x.type, y.type).items()):
        numbers = {offset: n for n, offset in enumerate(sorted({entry.weight for entry in entries}))}
        dims = y.type.summands[j].representation.dim, x.type.summands[i].representation.dim
        filters = _take_block(remainder, y.type.slices[j], x.type.slices[i], dims)
        parts.append(_fit([e._replace(weight=numbers[e.weight]) for e in entries], None, filters).ravel())
    _require_zero(remainder, filter, "the module connects fields that the layer does not")
    return {"weight": np.concatenate(parts)} | _fit_bias(bias, y, has_bias)


def transfer_norm(module: Any, x: Feature, epsilon: float, gain: float) -> Weights:
    """The layer's weight and bias are such that it equals the module in evaluation mode."""
    is_escnn, weights = hasattr(module, "in_type"), dict[str, list[np.ndarray]]()
    matrix = match_channels(x, module.in_type if is_escnn else module.num_features)
    mean, variance = _read_statistics(module) if is_escnn else _require_statistics(module)
    rank = module.in_type.gspace.dimensionality if is_escnn else int(type(module).__name__[-2]) - 1
    probes = torch.from_numpy(np.stack([mean, mean + np.sqrt(variance + epsilon)])).float()
    probes = probes.view(2, -1, *[1] * (rank + (not is_escnn and rank > 0)))
    results = module(GeometricTensor(probes, module.in_type)).tensor if is_escnn else module(probes)
    bias, upper = _to_array(results.flatten(1))
    # A change of basis stays within a field, whose scale is uniform.
    squares, variance = matrix.power(2), gain**2 * (variance + epsilon) - epsilon
    columns = {"running_mean": gain * matrix @ mean, "running_var": squares @ variance}
    columns |= {"weight": squares @ (upper - bias), "bias": matrix @ bias}
    for (name, values), (span, (_, rep)) in product(columns.items(), zip(x.type.slices, x.type.summands)):
        block, is_kept = (
            values[span].reshape(rep.dim, -1),
            rep.is_permutation or name in ("running_var", "weight"),
        )
        reason = f"the module's {name} differs between the components of a field of `{rep}`"
        _require_zero(block - block.mean(axis=0) * is_kept, np.append(values, 1), reason)
        weights.setdefault(name, [np.zeros(0)]).extend([block.mean(axis=0)] * is_kept)
    return {name: np.concatenate(parts) for name, parts in weights.items()}


def _require_statistics(norm: Any) -> tuple[np.ndarray, np.ndarray]:
    if not norm.track_running_stats:
        raise MismatchError("the module has track_running_stats=False")
    return _to_array(norm.running_mean), _to_array(norm.running_var)


def _read_statistics(module: Any) -> np.ndarray:
    """Return the running mean and variance of each of the host's channels."""
    kind = type(module).__name__
    if not getattr(module, "track_running_stats", True):
        raise MismatchError("the module has track_running_stats=False")
    layout = FieldLayout(module.in_type, by_size=kind in ("InnerBatchNorm", "NormBatchNorm"))
    blocks = [
        [
            np.broadcast_to(x, (len(run.fields), run.size)).T.ravel()
            for x in _iterate_statistics(module, kind, run)
        ]
        for run in layout.runs
    ]
    return np.concatenate(blocks, axis=1)[:, layout.columns]


def _iterate_statistics(module: Any, kind: str, run: Any) -> Iterator[np.ndarray]:
    """Yield the mean and then the variance, which broadcast to `[field, component]`."""
    name = run.name.replace(".", "^") or run.size
    if kind == "InnerBatchNorm":
        yield from (x[:, None] for x in _require_statistics(getattr(module, f"batch_norm_[{name}]")))
        return
    mean = _to_array(getattr(module, f"{name}_running_mean", torch.zeros(1)))
    variance = _to_array(getattr(module, f"{name}_running_var")).reshape(len(run.fields), -1)
    if kind == "GNormBatchNorm":
        if hasattr(module, f"{name}_change_of_basis"):
            raise MismatchError("the module has a variance for each irrep of a permutation representation")
        mean = mean @ np.eye(run.size)[module._trivial_idxs[run.name].tolist()]
        variance = variance @ _to_array(getattr(module, f"vars_propagator_{name}")).T
    yield from (mean, variance)
