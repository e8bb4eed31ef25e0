"""`embed` and `lookup`: a learned or a fixed row of invariants for each value of an index."""

from typing import Annotated, Any

from gcomp.algebra.expression import StridedAccess, combine, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.indices import emit_index
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, IndexInput, describe_value, is_number
from gcomp.layers.species import prepare_species
from gcomp.lowering.indexed import lower_gather
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.program.passes.folding import add_identity
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic.types import FeatureType

# The entries of a `lookup` are the coefficients of a kernel.
_MAX_TABLE_ENTRIES = 1024

_Rows = tuple[tuple[float, ...], ...]


@layer("embed", aliases=("embedding", "one_hot"))
def embed(site: Site, index: IndexInput, T: FeatureType) -> Feature:
    site.require_invariant(T, "T", "embed into invariants: an index has no direction")
    weight = site.weight("weight", index.count, T.dim)

    def lower(emit: Emitter) -> Value:
        if index.count > limits.SORTED_INDEX:
            return emit.call("embed", emit_index(emit, index), index.name, weight)
        return emit.map(lower_gather(T.dim), weight, indices=[prepare_species(emit, index)])

    return site.feature(T, index.domain, lower)


class _Table:
    def coerce(self, value: Any, span: Span, subject: str) -> Any:
        rows = _list_rows(value) if isinstance(value, tuple) else ()
        if len({len(row) for row in rows}) != 1 or not all(row and all(map(is_number, row)) for row in rows):
            expected = "a list of numbers, or of lists of equally many numbers"
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}")
        if (entry_count := len(rows) * len(rows[0])) > _MAX_TABLE_ENTRIES:
            reason = f"{subject} may have at most {_MAX_TABLE_ENTRIES:,} entries, and has {entry_count:,}"
            raise SpecError(span, reason, "use `embed`, and copy the values into its weight")
        return value


def _list_rows(values: tuple[Any, ...]) -> _Rows:
    return tuple(item if isinstance(item, tuple) else (item,) for item in values)


@layer("lookup", aliases=("table", "take"))
def lookup(site: Site, index: IndexInput, values: Annotated[Any, _Table()]) -> Feature:
    rows = _list_rows(values)
    if len(rows) != index.count:
        reason = f"`lookup` needs {index.count} entries for `{index}`, but gets {len(rows)}"
        raise site.error(reason, "give one entry for each value of the index", "values")

    def lower(emit: Emitter) -> Value:
        # A table that a kernel computes needs no copy from the host, and is exact in every dtype.
        table = emit.map(_lower_table(rows), add_identity(emit, emit.reference, len(rows)), name="table")
        return emit.map(lower_gather(len(rows[0])), table, indices=[prepare_species(emit, index)])

    return site.feature(site.group.invariants(len(rows[0])), index.domain, lower)


def _lower_table(rows: _Rows) -> RowwiseOp:
    """From row n of the identity matrix to `rows[n]`."""
    one_hot = [read(StridedAccess(0, n, 0)) for n in range(len(rows))]
    writes = [(StridedAccess(1, n, 0), combine(zip(column, one_hot))) for n, column in enumerate(zip(*rows))]
    return create_op("lookup", [len(rows)], len(rows[0]), [make_loop(1, writes)])
