"""The indices between the rows of a feature and its instances: the images, sequences or graphs of a batch."""

from typing import NamedTuple

from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.values import Domain, GraphInput, Grid, Rows
from gcomp.lowering import indexed
from gcomp.program.ir import OBJECT, IndexType, SizeType, Type, Value


class InstanceIndex(NamedTuple):
    """Each list has one index or none. On a grid, `inner` maps the pixels to their lines, or in 3D their
    planes, and `outer` maps those to their images: a sum over a whole image would occupy only one thread."""

    inner: list[Value]
    outer: list[Value]

    def reduce_lines(self, emit: Emitter, x: Value) -> Value:
        return emit.map(indexed.lower_scatter(int(x.shape[1])), x, indices=self.outer) if self.outer else x

    def spread_to_lines(self, emit: Emitter, x: Value) -> Value:
        return emit.map(indexed.lower_gather(int(x.shape[1])), x, indices=self.outer) if self.outer else x


def index_instances(emit: Emitter, domain: Domain, graph: GraphInput | None = None) -> InstanceIndex:
    """With neither a grid nor a `graph`, each row is an instance, and there is no index."""
    if not isinstance(domain, Grid):
        return InstanceIndex([emit.prepare_batch(graph, domain)] if graph else [], [])
    shape, lines = emit.get_shape(domain), emit.get_symbol((domain, "lines"), "lines")
    types: dict[str, Type] = {"to_lines": IndexType(emit.get_symbol(domain), lines), "lines": SizeType(lines)}
    types["to_images"] = IndexType(lines, emit.get_symbol(Rows("rows", domain.origin)))
    to_lines, _, to_images = emit.add_extern(
        "index_lines", emit.arguments[domain.origin], shape, outputs=types
    )
    return InstanceIndex([to_lines], [to_images])


def get_sequence(emit: Emitter, domain: Domain) -> tuple[Value | tuple[Value, ...], int]:
    """Return the leading shape of `domain`, and how many of its last axes index pixels or tokens."""
    return emit.get_leading_shape(domain), len(domain.sides) if isinstance(domain, Grid) else 1


def check_batch_shape(emit: Emitter, sequences: Domain, other: Domain, is_sequence: bool) -> None:
    """Check that the batch of `sequences` is that of `other`, or unless `is_sequence`, its leading shape."""
    batch = emit.query("get_batch_shape", *get_sequence(emit, sequences), type=OBJECT)
    expected = emit.get_leading_shape(other)
    if is_sequence:
        expected = emit.query("get_batch_shape", *get_sequence(emit, other), type=OBJECT)
    arguments = *emit.layers, "batch", sequences.origin, other.origin, batch, expected
    emit.add_extern("check_same_size", *arguments, outputs={}, kind="effect")
