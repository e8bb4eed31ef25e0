"""Writes the filters and the affine maps of a graph as torch's own modules and functions."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import chain, count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn

from gcomp.export.layers import Affine, Channel, Filter, get_layer

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def build_graph_module(graph: fx.Graph, name: str) -> fx.GraphModule:
    writer = _Writer()
    for node in graph.nodes:
        writer.write(node)
    return fx.GraphModule(writer.root, writer.tracer.graph, name)


class _Writer:
    def __init__(self) -> None:
        self.root, self.tracer = nn.Module(), fx.proxy.GraphAppendingTracer(fx.Graph())
        self._values: dict[fx.Node, Any] = {}

    def write(self, node: fx.Node) -> None:
        match get_layer(node):
            case Filter() as filter:
                value = self._write_filter(filter, *node.all_input_nodes)
            case Affine() as affine:
                value = self._write_affine(affine, node.all_input_nodes[0])
            case _ if node.op == "get_attr":
                value = self._add_constant(node.meta["tensor"], "constant")
            case _:
                copy = self.tracer.graph.node_copy(node, lambda argument: self._values[argument].node)
                copy.meta, value = {}, fx.Proxy(copy, self.tracer)
        self._values[node] = value

    def _get_unique_name(self, name: str) -> str:
        names = (f"{name}_{n}" if n > 1 else name for n in count(1))
        return next(n for n in names if not hasattr(self.root, n) and not hasattr(fx.GraphModule, n))

    def _add_constant(self, tensor: torch.Tensor, name: str) -> fx.Proxy:
        self.root.register_buffer(name := self._get_unique_name(name), tensor)
        return self.tracer.create_proxy("get_attr", name, (), {})

    def _select_channels(self, x: Any, width: int, channels: Sequence[int]) -> Any:
        first, size = channels[0], len(channels)
        if list(channels) != list(range(first, first + size)):
            return x.index_select(1, self._add_constant(torch.tensor(channels), "channels"))
        return x if size == width else x[:, first : first + size]

    def _read_channels(self, source: fx.Node, channels: Sequence[int]) -> Any:
        return self._select_channels(self._values[source], source.meta["width"], channels)

    def _write_filter(self, filter: Filter, source: fx.Node) -> Any:
        x, geometry = self._read_channels(source, filter.reads), filter.geometry
        padding = [max(0, min(ends)) for ends in zip(geometry.before, geometry.after)]
        axes = reversed([*zip(padding, geometry.before, geometry.after)])
        rest = [end - symmetric for symmetric, *ends in axes for end in ends]
        self.root.add_module(name := self._get_unique_name(filter.name), _create_module(filter, padding))
        if any(rest) and not geometry.is_transposed:
            x = F.pad(x, rest)
        y: Any = self.tracer.create_proxy("call_module", name, (x,), {})
        return F.pad(y, [-end for end in rest]) if any(rest) and geometry.is_transposed else y

    def _write_affine(self, affine: Affine, shape_source: fx.Node) -> Any:
        """Channels that read the same tensors are computed together."""
        by_sources: dict[tuple[fx.Node, ...], list[int]] = {}
        for index, channel in enumerate(affine.channels):
            by_sources.setdefault(tuple(source for source, _ in channel.terms), []).append(index)
        groups = ([affine.channels[n] for n in indices] for indices in by_sources.values())
        parts = [self._write_sum(channels, affine.rank, shape_source) for channels in groups]
        order = np.argsort(list(chain(*by_sources.values()))).tolist()
        return self._select_channels(torch.cat(parts, 1) if len(parts) > 1 else parts[0], len(order), order)

    def _write_sum(self, channels: list[Channel[fx.Node]], rank: int, shape_source: fx.Node) -> Any:
        def add_constant(values: Sequence[float], name: str) -> Any:
            tensor = torch.tensor(values, dtype=torch.float64).view(-1, *[1] * rank)
            return self._add_constant(tensor, name)

        terms = []
        for items in zip(*(channel.terms.items() for channel in channels)):
            keys, scales = zip(*items)
            source = keys[0][0]
            x = self._read_channels(source, [index for _, index in keys])
            terms.append(x if set(scales) == {1} else x * add_constant(scales, "scale"))
        constants = [channel.constant for channel in channels]
        if not terms:
            return torch.zeros_like(self._values[shape_source][:, :1]) + add_constant(constants, "shift")
        return reduce(operator.add, [*terms, add_constant(constants, "shift")] if any(constants) else terms)


def _create_module(filter: Filter, padding: list[int]) -> nn.Module:
    kernel, stride, dilation, _, _, is_transposed = filter.geometry
    weight, groups, has_bias = filter.weight, filter.groups, bool(filter.bias.any())
    # On the meta device, so that no random numbers are drawn.
    options: dict[str, Any] = {"bias": has_bias, "device": "meta"}
    cls: Any = nn.Linear
    if kernel:
        cls = (_TRANSPOSED if is_transposed else _CONVOLUTIONS)[len(kernel) - 1]
        options |= {"kernel_size": kernel, "stride": stride, "dilation": dilation}
        options |= {"padding": tuple(padding), "groups": groups}
    module = cls(len(filter.reads), len(weight), **options)
    if is_transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    module.weight = nn.Parameter(weight.contiguous())
    if has_bias:
        module.bias = nn.Parameter(filter.bias)
    return module
