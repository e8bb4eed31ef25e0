"""A convolution as its expanded filter, with the constant padding that torch's modules take."""

from collections.abc import Sequence
from functools import cache
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import fx

from gcomp.algebra.convolution import Channels, Convolution
from gcomp.export.layers import Affine, Filter, Geometry, add_affine, add_filter, copy_channels

# Sample lengths of an input's side. Padding that is valid for this many consecutive lengths is valid for all.
_LENGTHS = np.arange(2**20, 2**20 + 4096)


def run_convolution(
    conv: Convolution, grid: fx.Proxy, filter: torch.Tensor, sizes: Sequence[Any], name: str
) -> fx.Proxy:
    is_transposed = set(conv.divisor) != {1}
    if conv.outputs != ("target",) or (is_transposed and set(conv.stride) != {1}):
        raise ValueError(f"cannot export `{name}`: torch has no module for this convolution")
    _, source, target = conv.grids(sizes)
    axes = zip(zip(*conv.taps), conv.divisor if is_transposed else conv.stride, source, target)
    compute = _compute_transposed_geometry if is_transposed else _compute_geometry
    by_axis = (compute(taps, step, _evaluate_side(n), _evaluate_side(m)) for taps, step, n, m in axes)
    kernel, stride, dilation, before, after = zip(*by_axis)
    geometry = Geometry(kernel, stride, dilation, before, after, is_transposed)
    weight = _expand_filter(conv, filter, geometry)
    reads, bias = _order_by_group(conv.source, conv.groups), weight.new_zeros(len(weight))
    graph, grid.node.meta["width"] = grid.node.graph, conv.source.width
    node = add_filter(graph, Filter(name, geometry, reads.tolist(), weight, bias, conv.groups), grid.node)
    channels = copy_channels(node, _order_by_group(conv.target, conv.groups).argsort().tolist())
    return fx.Proxy(add_affine(graph, Affine(channels, len(stride)), node), grid.tracer)


def _evaluate_side(side: Any) -> np.ndarray:
    """Evaluate the symbolic `side` at each of `_LENGTHS`."""

    @cache
    def evaluate(node: Any) -> Any:
        if isinstance(node, int):
            return node
        return _LENGTHS if node.target == "size" else node.target(*map(evaluate, node.args))

    return evaluate(side.node)


def _compute_geometry(
    taps: Sequence[int], stride: int, source: np.ndarray, target: np.ndarray
) -> tuple[int, ...]:
    """Return the kernel, the stride, the dilation, and the padding at both ends of one axis."""
    low, high = min(taps), max(taps)
    dilation = gcd(*(tap - low for tap in taps)) or 1
    # Any padding in [minimum, minimum + stride) gives the same target length.
    minimum = (target - 1) * stride + high + 1 - source
    after = -low if minimum.max() <= -low < minimum.min() + stride else int(minimum.max())
    return (high - low) // dilation + 1, stride, dilation, -low, after


def _compute_transposed_geometry(
    taps: Sequence[int], stride: int, source: np.ndarray, target: np.ndarray
) -> tuple[int, ...]:
    """The kernel is padded with zeros until its outputs cover the target, so that all of it gets the bias."""
    last = int(((source - 1) * stride + 1 - target)[0])
    low, high = min(*taps, last), max(*taps, 0)
    dilation = gcd(*(high - tap for tap in (*taps, low))) or 1
    return (high - low) // dilation + 1, stride, dilation, high, last - low


def _order_by_group(channels: Channels, groups: int) -> np.ndarray:
    """Return the channels in torch's order, in which each group is contiguous."""
    return np.arange(channels.width).reshape(channels.components, groups, -1).swapaxes(0, 1).flatten()


def _expand_filter(conv: Convolution, filter: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    split = filter.unflatten(2, (conv.groups, -1))
    blocks = torch.einsum("woni->wnoi" if conv.swapped_filter else "wino->wnoi", split)
    taps = np.array(conv.taps) * (-1 if geometry.is_transposed else 1)
    positions = ((taps + geometry.before) // geometry.dilation).tolist()
    components = (conv.target.components, conv.source.components)
    profiles = filter.new_tensor(conv.profiles.values) if conv.profiles else None
    by_tap = filter.new_zeros(len(taps if profiles is None else profiles), *components, *blocks.shape[1:])
    for tap, source, target, index, coefficient in conv.entries:
        by_tap[tap, target, source].add_(blocks[index], alpha=coefficient)
    if profiles is not None:
        by_tap = torch.tensordot(profiles.T, by_tap, 1)
    weight = filter.new_zeros(*components, *geometry.kernel, *blocks.shape[1:])
    for position, values in zip(positions, by_tap):
        weight[:, :, *position] = values
    return torch.einsum("ts...noi->ntosi...", weight).flatten(0, 2).flatten(1, 2)
