"""Composes two row-wise operations into one, by substituting the first one's writes for the second's
reads."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from gcomp.algebra.expression import (
    Expr,
    MatmulAccess,
    MemoryAccess,
    StridedAccess,
    add_all,
    read,
    substitute,
)
from gcomp.algebra.rewrites import is_copy, join_names, list_expressions
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop, Write, make_loop

# The derivative of a nonlinearity recomputes its argument. Past this depth, recomputing a matrix product
# costs more than storing its result.
MAX_RECOMPUTED_DEPTH = 16
# Keeps a long chain of layers from becoming one kernel that takes minutes to compile.
_MAX_EXPRESSION_COUNT = 512


def is_cheap(op: RowwiseOp) -> bool:
    """Whether recomputing the result of `op` costs no more than reading it."""
    widths = [spec.width for spec in op.inputs if spec.access != "shared"]
    is_polynomial = all(
        expr.op in ("constant", "sum", "product") or isinstance(expr.data, StridedAccess)
        for expr in list_expressions(op)
    )
    return len(widths) == 1 and widths[0] <= op.outputs[0].width and is_polynomial


class _Term(NamedTuple):
    """One term of a column of the producer's output: `value` at `lane`, in the loop with that index."""

    loop_index: int
    value: Expr
    lane: int


class _IncompatibleLanesError(Exception):
    pass


@lru_cache(maxsize=1024)
def compose(
    first: RowwiseOp, second: RowwiseOp, first_inputs: tuple[int, ...], second_inputs: tuple[int | None, ...]
) -> RowwiseOp | None:
    """Return `second` after `first`, or None if that is impossible or unprofitable. The tuples give each
    input's index in the result, or None for the output of `first`. Both number their indices as the
    result does, and `second` has its `index_count`."""
    if len(list_expressions(first)) > _MAX_EXPRESSION_COUNT:
        return None
    specs = zip(first_inputs + second_inputs, first.inputs + second.inputs)
    inputs = {number: spec for number, spec in specs if number is not None}
    # During the substitution, the intermediate is numbered after all other operands.
    intermediate = len(inputs) + len(second.outputs)
    first_mapping = dict(enumerate((*first_inputs, intermediate)))
    second_numbers = [intermediate if n is None else n for n in second_inputs]
    second_mapping = dict(enumerate([*second_numbers, *range(len(inputs), intermediate)]))
    max_cut_count = 2 * sum(len(loop.writes) for loop in first.loops)
    try:
        columns = _collect_terms([loop.remap_operands(first_mapping) for loop in first.loops])
        consumers = (loop.remap_operands(second_mapping) for loop in second.loops)
        loops = tuple(
            new for loop in consumers for new in _inline(loop, intermediate, columns, max_cut_count)
        )
    except _IncompatibleLanesError:
        return None
    input_specs = tuple(map(inputs.__getitem__, sorted(inputs)))
    result = RowwiseOp(join_names(first, second), input_specs, second.outputs, loops, second.index_count)
    return result if loops and (is_copy(first) or not _recomputes_deep_product(result)) else None


def _collect_terms(loops: list[VectorLoop]) -> dict[int, list[_Term]]:
    columns: dict[int, list[_Term]] = defaultdict(list)
    for loop_index, (lanes, writes) in enumerate(loops):
        for access, value in writes:
            if not isinstance(access, StridedAccess) or (access.stride == 0 and lanes > 1):
                raise _IncompatibleLanesError
            for lane in range(lanes):
                columns[access.offset + lane * access.stride].append(_Term(loop_index, value, lane))
    return columns


def _inline(
    consumer: VectorLoop, intermediate: int, columns: dict[int, list[_Term]], max_cut_count: int
) -> Iterator[VectorLoop]:
    """Cut `consumer` into ranges of lanes within which each read of `intermediate` has the same terms."""
    accesses = [access for access in consumer.accesses if intermediate in access.tensors]
    strided = [access for access in accesses if isinstance(access, StridedAccess)]
    if len(strided) < len(accesses):
        raise _IncompatibleLanesError

    def get_terms(access: StridedAccess, lane: int) -> list[_Term]:
        return columns[access.offset + lane * access.stride]

    def get_pattern(lane: int) -> list[list[tuple[int, Expr, int]]]:
        return [[(n, value, own - lane) for n, value, own in get_terms(a, lane)] for a in strided if a.stride]

    def replace_read(start: int, lanes: int, access: MemoryAccess) -> Expr:
        if not (isinstance(access, StridedAccess) and access.tensor == intermediate):
            return read(_shift_lanes(access, start))
        is_broadcast = access.stride == 0 and lanes > 1
        return add_all(
            _start_at_lane(term.value, term.lane, is_broadcast) for term in get_terms(access, start)
        )

    patterns = map(get_pattern, range(consumer.lanes))
    cuts = [lane for lane, (previous, current) in enumerate(pairwise(patterns), 1) if previous != current]
    if len(cuts) > max_cut_count:
        raise _IncompatibleLanesError
    # Ranges that come from the same loops share reads, such as the matrix of a linear layer.
    merged: dict[tuple[int, frozenset[int]], list[Write]] = defaultdict(list)
    for start, stop in pairwise([0, *cuts, consumer.lanes]):
        values = substitute((w.value for w in consumer.writes), partial(replace_read, start, stop - start))
        destinations = (_shift_lanes(write.destination, start) for write in consumer.writes)
        sources = frozenset(term.loop_index for access in strided for term in get_terms(access, start))
        merged[stop - start, sources] += map(Write, destinations, values)
    loops = (make_loop(lanes, writes) for (lanes, _), writes in merged.items())
    return (loop for loop in loops if loop.writes)


def _shift_lanes(access: MemoryAccess, lane_count: int) -> MemoryAccess:
    stride = access.stride if isinstance(access, StridedAccess) else 1
    return access._replace(offset=access.offset + lane_count * stride)


def _start_at_lane(value: Expr, lane: int, is_broadcast: bool) -> Expr:
    """Return `value` with its lanes counted from `lane` or, if `is_broadcast`, with that one in every
    lane."""

    def replace_read(access: MemoryAccess) -> Expr:
        access = _shift_lanes(access, lane)
        if not is_broadcast:
            return read(access)
        if isinstance(access, MatmulAccess):
            raise _IncompatibleLanesError
        return read(access._replace(stride=0))

    return substitute([value], replace_read)[0]


def _recomputes_deep_product(op: RowwiseOp) -> bool:
    dependents: set[Expr] = set()
    for expr in list_expressions(op):
        if isinstance(expr.data, MatmulAccess) and expr.data.depth > MAX_RECOMPUTED_DEPTH:
            dependents.add(expr)
        elif dependents.intersection(expr.args):
            if expr.op != "sum":
                return True
            dependents.add(expr)
    return False
