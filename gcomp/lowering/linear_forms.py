"""Cheaper forms of a linear map between types of a finite group. All read the same weights.

A wide block runs in the basis of irreps, where it is block diagonal. It is a convolution with one tap, along
a line with one pixel for each row. A narrow map is expanded to one dense matrix, which fills the lanes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from gcomp.algebra.convolution import BasisVector, Channels, Convolution, Factorization, Orbit, PatternEntry
from gcomp.algebra.expression import MatmulAccess, StridedAccess, combine, read
from gcomp.algebra.folding import list_terms
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.convolution import list_basis_vectors
from gcomp.lowering.layout import Layout
from gcomp.lowering.operations import create_op
from gcomp.symbolic.representations import FiniteRepresentation
from gcomp.symbolic.types import FeatureType, Summand

# A block must save this many multiplications for each element of its source and its target row.
_MIN_SAVED_MULTIPLICATIONS = 4
# The search for a fast transform takes seconds beyond this dimension.
_MAX_DIM = 64
_MAX_DENSE_ENTRIES = 1024


class Block(NamedTuple):
    """The map from summand `source` to summand `target`. Its filter starts at weight `offset`."""

    source: int
    target: int
    offset: int
    convolution: Convolution


@cache
def split_linear(op: RowwiseOp, source: FeatureType, target: FeatureType) -> tuple[list[Block], RowwiseOp]:
    """Split `op`, from `lower_linear` with shared weights, into the blocks that are cheaper in the basis of
    irreps, and the operation that computes all other terms."""
    summands = source.summands + target.summands
    if not all(isinstance(rep, FiniteRepresentation) for _, rep in summands):
        return [], op
    sources, targets, blocks = _index_components(source), _index_components(target), []
    for (i, j), entries in sorted(group_entries(op, source, target).items()):
        if convolution := _lower_block(source.summands[i], target.summands[j], entries):
            blocks.append(Block(i, j, min(entry.weight for entry in entries), convolution))
    moved, loops = {block[:2] for block in blocks}, []
    for lanes, ((destination, value),) in op.loops:
        j = targets[destination.offset][0]
        kept = [term for term in list_terms(value) if (sources[term[1].data.start][0], j) not in moved]
        loops += [make_loop(lanes, [(destination, combine(kept))])] if kept else []
    return blocks, replace(op, loops=tuple(loops)) if blocks else op


def group_entries(
    op: RowwiseOp, source: FeatureType, target: FeatureType
) -> dict[tuple[int, int], list[PatternEntry]]:
    """Return the terms of `op` for each pair of summands. An entry's `weight` is the offset of its matrix."""
    sources, targets, entries = _index_components(source), _index_components(target), defaultdict(list)
    for destination, value in (write for loop in op.loops for write in loop.writes):
        for coefficient, term in list_terms(value):
            (i, row), (j, column) = sources[term.data.start], targets[destination.offset]
            entries[i, j].append(PatternEntry(0, row, column, term.data.offset, coefficient))
    return entries


def _index_components(type: FeatureType) -> dict[int, tuple[int, int]]:
    """Map the first column of each component to its summand and its index in that."""
    return {
        offset + component * fields: (index, component)
        for index, (offset, (fields, rep)) in enumerate(zip(type.offsets, type.summands))
        for component in range(rep.dim)
    }


def _lower_block(source: Summand, target: Summand, entries: list[PatternEntry]) -> Convolution | None:
    """Returns None if the transforms do not pay."""
    field_pairs = source.multiplicity * target.multiplicity
    max_multiplications = len(entries) - _MIN_SAVED_MULTIPLICATIONS * (source.dim + target.dim) / field_pairs
    if max_multiplications < 1 or max(source.representation.dim, target.representation.dim) > _MAX_DIM:
        return None
    modes = [list_basis_vectors(rep, Counter()) for _, rep in (source, target)]  # type: ignore[arg-type]
    if sum((a.product, a.row) == (b.product, b.row) for a, b in product(*modes)) > max_multiplications:
        return None
    numbers = {offset: n for n, offset in enumerate(sorted({entry.weight for entry in entries}))}
    entries = [entry._replace(weight=numbers[entry.weight]) for entry in entries]
    return create_block(entries, modes, (source.multiplicity, target.multiplicity))


def create_block(
    entries: Sequence[PatternEntry], modes: Sequence[tuple[BasisVector, ...]], field_counts: Sequence[int]
) -> Convolution:
    """`modes` and `field_counts` have an item for the source and one for the target."""
    orbits = [Orbit(tuple((0, component) for component in range(len(basis))), basis) for basis in modes]
    return Convolution(
        name="linear",
        taps=((0,),),
        stride=(1,),
        divisor=(1,),
        source=Channels(len(modes[0]), field_counts[0]),
        target=Channels(len(modes[1]), field_counts[1]),
        weights=1 + max(entry.weight for entry in entries),
        entries=tuple(entries),
        factorization=Factorization((orbits[0],), modes[1]),
        adjoint_factorization=Factorization((orbits[1],), modes[0]),
    )


def convert_to_rowwise(block: Convolution) -> RowwiseOp:
    """Return the convolution of a block as a sum of matrix products, with a flat filter."""
    depth, width = block.group_fields
    writes = [
        (
            StridedAccess(2, target * width),
            factor * read(MatmulAccess(0, source * depth, depth, 1, weight * depth * width, width)),
        )
        for _, source, target, weight, factor in block.entries
    ]
    inputs = block.source.width, OperandSpec(block.weights * depth * width, "shared")
    return create_op(block.name, inputs, block.target.width, [make_loop(width, writes)])


def prefers_dense_matrix(source: FeatureType, target: FeatureType) -> bool:
    """A map between permutation types has no zero entry, so the dense matrix adds no multiplication."""
    representations = [rep for _, rep in source.summands + target.summands]
    is_full = all(rep.is_permutation for rep in representations) and any(
        rep.dim > 1 for rep in representations
    )
    return is_full and source.dim * target.dim <= _MAX_DENSE_ENTRIES


@cache
def lower_dense_matrix(
    op: RowwiseOp, source: FeatureType, target: FeatureType, source_layout: Layout, target_layout: Layout
) -> tuple[RowwiseOp, RowwiseOp]:
    """Return the operation from the weights of `op` to its matrix, and the product of rows with that."""
    loops = []
    for (i, j), entries in group_entries(op, source, target).items():
        rows, columns = source_layout(0, source, i), target_layout(1, target, j)
        width, writes = target.summands[j].multiplicity, []
        for entry, field in product(entries, range(source.summands[i].multiplicity)):
            row, column = rows[entry.source], columns[entry.target]
            start = (row.offset + field * row.stride) * target.dim + column.offset
            weights = read(StridedAccess(0, entry.weight + field * width))
            writes.append((column._replace(offset=start), entry.coefficient * weights))
        loops.append(make_loop(width, writes))
    matrix = OperandSpec(source.dim * target.dim, "shared")
    write = StridedAccess(2, 0), read(MatmulAccess(0, 0, source.dim, 1, 0, target.dim))
    multiply = create_op("linear", (source.dim, matrix), target.dim, [make_loop(target.dim, [write])])
    return create_op("matrix", op.inputs[1:], matrix, loops), multiply
