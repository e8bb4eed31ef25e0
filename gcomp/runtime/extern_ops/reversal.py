"""Finds each edge's reverse for the layer `reverse`, on any device and without host synchronisation."""

from functools import reduce

import torch

from gcomp.runtime.index import PreparedIndex, define_op, prepare_index
from gcomp.runtime.torch_bridge.batching import run_each_sample
from gcomp.support.torch_internals import assert_async

# The bound on |r + r'| / |r|. It is well above rounding, and well below the distance of two periodic images.
_TOLERANCE = 1e-2
# Edges between the same nodes are ordered along a direction. The second resolves near ties of the first.
_DIRECTIONS = ((0.5377, 0.3188, 0.7806), (-0.6719, 0.7172, 0.1849))
# The number of unmatched edges that the error message may search, each in linear time
_MAX_SUSPECTS = 256
# From this edge count on, the sort along a direction takes longer than an attempt without it.
_MIN_SORT_BOUND_EDGES = 2048


def find_reverse_edges(
    vectors: torch.Tensor, senders: PreparedIndex, receivers: PreparedIndex
) -> PreparedIndex:
    edges = torch.ops.gcomp.reverse_edges(vectors.detach(), senders.index, receivers.index, senders.targets)
    return prepare_index(edges, vectors.shape[0], "reverse")


def _match_reverse_edges(
    vectors: torch.Tensor, senders: torch.Tensor, receivers: torch.Tensor, node_count: int
) -> torch.Tensor:
    """The k-th edge in the order of (sender, receiver, r) is the reverse of the k-th in that of
    (receiver, sender, -r)."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    keys, reverse_keys = senders * node_count + receivers, receivers * node_count + senders
    bounds = _TOLERANCE**2 * _square_lengths(vectors)
    result, is_matched = torch.zeros_like(senders), torch.zeros_like(senders, dtype=torch.bool)
    # In most graphs no two edges have the same ends. Only a CPU can test for that without waiting.
    tries_ends_alone = vectors.is_cpu and len(senders) >= _MIN_SORT_BOUND_EDGES
    for direction in (None, *_DIRECTIONS) if tries_ends_alone else _DIRECTIONS:
        if direction:
            order = reduce(torch.add, map(torch.mul, vectors.double().unbind(1), direction)).argsort(
                stable=True
            )
        else:
            order = torch.arange(len(senders), device=senders.device)
        forward = _sort_by_ends(order, senders, receivers, node_count)
        backward = _sort_by_ends(order.flip(0), receivers, senders, node_count)
        candidates = torch.empty_like(senders).scatter_(0, forward, backward)
        # Written so that a NaN vector matches, and propagates to the results instead of raising.
        is_opposite = ~(_square_lengths(vectors + vectors.index_select(0, candidates)) > bounds)
        is_valid = is_opposite & (reverse_keys.index_select(0, candidates) == keys)
        result, is_matched = torch.where(is_valid, candidates, result), is_matched | is_valid
        if vectors.is_cpu and is_matched.all():
            return result
    fix = "pass a full neighbour list, which has both directions of each edge"
    if vectors.is_cpu:
        edge = _find_unmatched_edge(vectors, keys, reverse_keys, bounds, is_matched)
        ends = f"from node {int(senders[edge])} to node {int(receivers[edge])}"
        raise ValueError(
            f"`reverse` finds no edge with swapped ends and the vector -r for edge {edge}, {ends}; {fix}"
        )
    assert_async(is_matched.all(), f"`reverse` finds no edge with swapped ends and the vector -r; {fix}")
    return result


def _square_lengths(vectors: torch.Tensor) -> torch.Tensor:
    """Many times faster than a reduction over so short an axis."""
    return reduce(torch.add, vectors.square().unbind(1))


def _sort_by_ends(
    edges: torch.Tensor, major: torch.Tensor, minor: torch.Tensor, node_count: int
) -> torch.Tensor:
    """A stable radix sort, with one pass for each end."""
    for ends in (minor, major):
        edges = edges.index_select(0, prepare_index(ends.index_select(0, edges), node_count, "graph").order)
    return edges


def _find_unmatched_edge(
    vectors: torch.Tensor,
    keys: torch.Tensor,
    reverse_keys: torch.Tensor,
    bounds: torch.Tensor,
    is_matched: torch.Tensor,
) -> int:
    """One missing edge shifts the order of many, so look for an edge that has no reverse at all."""
    is_missing = ~torch.isin(keys, reverse_keys)
    suspects = (is_missing if is_missing.any() else ~is_matched).nonzero().flatten().tolist()
    for edge in suspects[:_MAX_SUSPECTS]:
        if not ((vectors[reverse_keys == keys[edge]] + vectors[edge]).square().sum(1) <= bounds[edge]).any():
            return edge
    return suspects[0]


define_op(
    "reverse_edges(Tensor vectors, Tensor senders, Tensor receivers, SymInt node_count) -> Tensor",
    _match_reverse_edges,
    fake=lambda vectors, senders, *_: torch.empty_like(senders),
    vmap_rule=lambda info, axes, *args: (
        run_each_sample(
            lambda *sample: [torch.ops.gcomp.reverse_edges(*sample)], info.batch_size, axes, args
        )[0],
        0,
    ),
)
