"""Indices that are gathered through a graph, such as the species of each edge's sender."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.values import Feature, GraphInput, IndexInput, Rows, SpecValue, describe_value
from gcomp.program.ir import OBJECT, Value
from gcomp.support.diagnostics import Span, SpecError

Gather = Literal["sender", "receiver", "broadcast"]


@dataclass(frozen=True)
class GatheredIndex(IndexInput):
    source: IndexInput
    graph: GraphInput
    layer: Gather


class _FeatureOrIndex:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> SpecValue:
        if isinstance(value, Feature | IndexInput):
            return value
        raise SpecError(span, f"{subject} should be a feature or an index, not {describe_value(value)}")


FeatureOrIndex = Annotated[Any, _FeatureOrIndex()]


def gather_index(layer: Gather, source: IndexInput, graph: GraphInput) -> GatheredIndex:
    domain = graph.receivers if layer == "broadcast" else graph.edges
    return GatheredIndex(f"{layer}({source.name})", source.count, domain, source, graph, layer)


def emit_index(emit: Emitter, index: IndexInput) -> Value:
    """Return the tensor of `index`, whose entries are not yet checked against its count."""
    if not isinstance(index, GatheredIndex):
        return emit.arguments[index.name]
    source, graph, domain = emit_index(emit, index.source), index.graph, index.source.domain
    gathered: Rows
    if index.layer == "broadcast":
        rows, gathered = emit.prepare_batch(graph, None), graph.graphs
    elif index.layer == "sender":
        rows, gathered = emit.prepare_graph(graph, domain)[0], graph.senders
    else:
        rows, gathered = emit.prepare_graph(graph, domain, is_exact=False)[1], graph.receivers
    emit.check_same_size(gathered, domain)
    return emit.query("gather_index", source, rows, type=OBJECT, name=index.layer)
