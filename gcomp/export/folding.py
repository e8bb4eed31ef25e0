"""Folds layout conversions, biases and batch norms into filters, and merges the filters of one layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gcomp.export.layers import Affine, Channel, Filter, add_filter, combine_channels, get_layer

Filters = dict[fx.Node, Filter]


def fold_graph(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    for node in graph.nodes:
        layer = get_layer(node)
        if isinstance(layer, Filter):
            _bypass_copies(node, layer)
        elif isinstance(layer, Affine) and layer.sources:
            layer.channels = list(map(_resolve_copies, layer.channels))
            _set_arguments(node, layer.sources)
            for filters in _group_single_user_filters(layer):
                _merge_filters(node, layer, filters)
    graph.eliminate_dead_code()


def _resolve_copies(channel: Channel[fx.Node]) -> Channel[fx.Node]:
    terms = ((coefficient, _find_original(*key)) for key, coefficient in channel.terms.items())
    return combine_channels([(1, Channel({}, channel.constant)), *terms])


def _find_original(source: fx.Node, index: int) -> Channel[fx.Node]:
    """Return channel `index` of `source` or, if `source` only copies channels, the channel that it copies."""
    affine = get_layer(source)
    if isinstance(affine, Affine):
        if "copies" not in source.meta:
            source.meta["copies"] = all(channel.is_copy for channel in affine.channels)
        if source.meta["copies"]:
            return affine.channels[index]
    return Channel({(source, index): 1.0})


def _set_arguments(node: fx.Node, sources: tuple[fx.Node, ...]) -> None:
    """Set the arguments of `node`. Dead old arguments are erased at once, because folding counts users."""
    old, node.args = node.all_input_nodes, sources
    for source in old:
        if not source.users and get_layer(source):
            _set_arguments(source, ())
            node.graph.erase_node(source)


def _bypass_copies(node: fx.Node, filter: Filter) -> None:
    (source,) = node.all_input_nodes
    sources, reads = zip(*(key for index in filter.reads for key in _find_original(source, index).terms))
    if len(set(sources)) == 1:
        filter.reads = list(reads)
        _set_arguments(node, sources[:1])
    if filter.groups == 1:
        ordered = sorted(set(filter.reads))
        filter.weight, filter.reads = _reindex_weight(filter, ordered), ordered


def _reindex_weight(filter: Filter, reads: list[int]) -> torch.Tensor:
    """Return the weight for the input channels `reads`, which include those that `filter` reads."""
    positions = torch.searchsorted(torch.tensor(reads), torch.tensor(filter.reads))
    zeros = filter.weight.new_zeros(len(filter.weight), len(reads), *filter.geometry.kernel)
    return zeros.index_add_(1, positions, filter.weight)


def _group_single_user_filters(affine: Affine) -> list[Filters]:
    """Return the filters whose only user is `affine`, in groups that can be merged."""
    groups: dict[Any, Filters] = {}
    for source in affine.sources:
        if isinstance(filter := get_layer(source), Filter) and len(source.users) == 1:
            key = (source.args, filter.geometry) if filter.groups == 1 else source
            groups.setdefault(key, {})[source] = filter
    return list(groups.values())


def _merge_filters(node: fx.Node, affine: Affine, filters: Filters) -> None:
    """Replace `filters` by one that computes their part of each channel of `affine`, plus its constant."""
    filter_terms = [channel.select_terms(filters) for channel in affine.channels]
    rows = [index for index, terms in enumerate(filter_terms) if terms]
    (first_node, first), outputs = next(iter(filters.items())), sum(len(f.weight) for f in filters.values())
    if first.groups > 1:
        # Each output must stay in its group.
        rows.sort(key=lambda row: [index for _, index in filter_terms[row]])
        if [list(filter_terms[row]) for row in rows] != [[(first_node, index)] for index in range(outputs)]:
            return
    if len(rows) > outputs:
        return
    reads = first.reads if first.groups > 1 else sorted({n for f in filters.values() for n in f.reads})
    weights = {
        source: f.weight if f.groups > 1 else _reindex_weight(f, reads) for source, f in filters.items()
    }
    weight = torch.stack([sum(c * weights[s][n] for (s, n), c in filter_terms[row].items()) for row in rows])  # type: ignore[misc]
    shifts = (sum(c * filters[s].bias[n].item() for (s, n), c in filter_terms[row].items()) for row in rows)
    bias = first.bias.new_tensor([affine.channels[row].constant + shift for row, shift in zip(rows, shifts)])
    merged = replace(first, reads=reads, weight=weight, bias=bias)
    with node.graph.inserting_before(node):
        joined = add_filter(node.graph, merged, *first_node.all_input_nodes)
    for index, row in enumerate(rows):
        affine.channels[row] = Channel(affine.channels[row].replace_terms(filters, (joined, index)))
    _set_arguments(node, affine.sources)
