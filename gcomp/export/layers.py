"""The two kinds of node that can be folded into each other. Channels lie on axis 1, of a grid or of rows."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

IntTuple = tuple[int, ...]
# The coefficient of each (tensor, channel index)
type Terms[Source] = dict[tuple[Source, int], float]


class Channel[Source](NamedTuple):
    """A weighted sum of the channels of some tensors, plus a constant."""

    terms: Terms[Source]
    constant: float = 0.0

    @property
    def is_copy(self) -> bool:
        return not self.constant and list(self.terms.values()) == [1.0]

    def select_terms(self, sources: Container[Source]) -> Terms[Source]:
        return {key: coefficient for key, coefficient in self.terms.items() if key[0] in sources}

    def replace_terms(self, sources: Container[Source], key: tuple[Source, int]) -> Terms[Source]:
        """Return the terms, with all those from `sources` replaced by the one channel `key`."""
        return {key: 1.0} | {other: c for other, c in self.terms.items() if other[0] not in sources}


def combine_channels[Source](parts: Iterable[tuple[float, Channel[Source]]]) -> Channel[Source]:
    terms: Terms[Source] = {}
    constant = 0.0
    for factor, channel in parts:
        constant += factor * channel.constant
        for key, coefficient in channel.terms.items():
            terms[key] = terms.get(key, 0.0) + factor * coefficient
    return Channel(terms, constant)


@dataclass
class Affine:
    """On tensors with `rank` sides. The arguments of its node are the sources of its channels."""

    channels: list[Channel[fx.Node]]
    rank: int

    @property
    def sources(self) -> tuple[fx.Node, ...]:
        return tuple(dict.fromkeys(source for channel in self.channels for source, _ in channel.terms))


class Geometry(NamedTuple):
    """`before` and `after` are the padding at the two ends, or if `is_transposed`, what is cut off there."""

    kernel: IntTuple
    stride: IntTuple
    dilation: IntTuple
    before: IntTuple
    after: IntTuple
    is_transposed: bool = False


@dataclass
class Filter:
    """A convolution, or with no sides a linear layer, of the channels `reads` of its node's argument.

    The weight is `[outputs, reads / groups, kernel...]`, transposed or not.
    """

    name: str
    geometry: Geometry
    reads: list[int]
    weight: torch.Tensor
    bias: torch.Tensor
    groups: int = 1


def call_layer(*sources: fx.Node) -> Any:
    """The placeholder target of nodes that hold an `Affine` or a `Filter`, until they become modules."""
    raise NotImplementedError


def get_layer(node: fx.Node) -> Affine | Filter | None:
    return node.meta.get("layer")


def add_filter(graph: fx.Graph, filter: Filter, source: fx.Node) -> fx.Node:
    return _add_layer_node(graph, filter, (source,), len(filter.weight))


def add_affine(graph: fx.Graph, affine: Affine, shape_source: fx.Node) -> fx.Node:
    """`shape_source` gives the shape if all channels are constant."""
    return _add_layer_node(graph, affine, affine.sources or (shape_source,), len(affine.channels))


def copy_channels(source: fx.Node, channels: Iterable[int]) -> list[Channel[fx.Node]]:
    return [Channel({(source, channel): 1.0}) for channel in channels]


def _add_layer_node(
    graph: fx.Graph, content: Affine | Filter, sources: tuple[fx.Node, ...], width: int
) -> fx.Node:
    node = graph.call_function(call_layer, sources)
    node.meta.update(layer=content, width=width)
    return node
