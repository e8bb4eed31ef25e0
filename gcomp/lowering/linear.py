"""The complete space of equivariant linear maps between two types, for any group."""

from collections.abc import Iterator, Sequence
from math import sqrt
from typing import NamedTuple

from gcomp.algebra.expression import Expr, MatmulAccess, StridedAccess, add_all, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp, VectorLoop, make_loop
from gcomp.lowering.layout import access_component, access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.representations import FiniteRepresentation, trivial
from gcomp.symbolic.sharing import FilterEntry, SharingPattern, count_invariants, derive_sharing_pattern
from gcomp.symbolic.types import FeatureType, Representation

# Per-row weights are not a matmul, so they are unrolled. Each loop reads about this many values of x.
_UNROLL_FACTOR = 8


class WeightMatrix(NamedTuple):
    """The `[source fields, target fields]` weights of one basis map between two summands."""

    source: int
    target: int
    entries: tuple[FilterEntry, ...]
    offset: int
    scale: float = 1.0


def lower_linear(source: FeatureType, target: FeatureType, weights: RowAccess = "shared") -> RowwiseOp:
    """From (x, weight) to the target, which keeps unit variance if the weights have it.

    The weights are ordered by source summand, target summand, basis map, source field and target field.
    """
    matrices = list(_list_matrices(source, target))
    variances = [0.0] * len(target.summands)
    for matrix in matrices:
        squares = sum(entry.coefficient**2 for entry in matrix.entries)
        components = target.summands[matrix.target].representation.dim
        variances[matrix.target] += source.summands[matrix.source].multiplicity * squares / components
    scaled = [matrix._replace(scale=1 / sqrt(variances[matrix.target])) for matrix in matrices]
    return lower_matrices(source, target, scaled, OperandSpec(count_linear_weights(source, target), weights))


def lower_matrices(
    source: FeatureType, target: FeatureType, matrices: Sequence[WeightMatrix], weights: OperandSpec
) -> RowwiseOp:
    """The sum of the given matrices."""
    lower = _lower_to_matmuls if weights.access == "shared" else _lower_unrolled
    loops: list[VectorLoop] = []
    for index in range(len(target.summands)):
        loops += lower(source, target, index, [matrix for matrix in matrices if matrix.target == index])
    return create_op("linear", (source.dim, weights), target.dim, loops)


def count_linear_weights(source: FeatureType, target: FeatureType) -> int:
    return sum(m * n * _count_basis_maps(a, b) for m, a in source.summands for n, b in target.summands)


def count_unrolled_terms(source: FeatureType, target: FeatureType) -> int:
    """Estimate the number of products in the unrolled kernel for per-row weights."""
    return sum(m * b.dim * _count_basis_maps(a, b) for m, a in source.summands for _, b in target.summands)


def is_reachable(source: FeatureType, representation: Representation) -> bool:
    """Whether any equivariant map from `source` to `representation` is not zero."""
    return any(
        fields and _count_basis_maps(source_rep, representation) for fields, source_rep in source.summands
    )


def _count_basis_maps(source: Representation, target: Representation) -> int:
    if isinstance(source, FiniteRepresentation) and isinstance(target, FiniteRepresentation):
        return count_invariants(source, target)
    return len(get_basis_maps(source, target))


def get_basis_maps(source: Representation, target: Representation) -> SharingPattern:
    if isinstance(source, FiniteRepresentation) and isinstance(target, FiniteRepresentation):
        return derive_sharing_pattern(trivial(source.group), source, target)
    # Schur's lemma, for the irreps of the continuous groups. Those of SO2 are complex numbers.
    if source != target:
        return ()
    identity = tuple(FilterEntry(0, c, c, 1.0) for c in range(source.dim))
    if isinstance(source, PlanarIrrep) and source.commutant_dim == 2:
        return identity, (FilterEntry(0, 1, 0, 1.0), FilterEntry(0, 0, 1, -1.0))
    return (identity,)


def _list_matrices(source: FeatureType, target: FeatureType) -> Iterator[WeightMatrix]:
    offset = 0
    for i, (rows, source_rep) in enumerate(source.summands):
        for j, (columns, target_rep) in enumerate(target.summands):
            for entries in get_basis_maps(source_rep, target_rep) if rows and columns else ():
                yield WeightMatrix(i, j, entries, offset)
                offset += rows * columns


def _lower_to_matmuls(
    source: FeatureType, target: FeatureType, summand: int, matrices: list[WeightMatrix]
) -> Iterator[VectorLoop]:
    """Yield a matmul loop for each component of the target `summand` that a matrix writes to."""
    width, outputs = target.summands[summand].multiplicity, access_ir_mul(2, target, summand)
    terms: list[list[tuple[float, Expr]]] = [[] for _ in outputs]
    for matrix in matrices:
        depth = source.summands[matrix.source].multiplicity
        for entry in matrix.entries:
            start = access_component(0, source, matrix.source, entry.source).offset
            product = read(MatmulAccess(0, start, depth, 1, matrix.offset, width))
            terms[entry.target].append((matrix.scale * entry.coefficient, product))
    return (make_loop(width, [(output, combine(parts))]) for output, parts in zip(outputs, terms) if parts)


def _lower_unrolled(
    source: FeatureType, target: FeatureType, summand: int, matrices: list[WeightMatrix]
) -> Iterator[VectorLoop]:
    """Yield loops that each cover a few matrix rows and all components, so that a weight is loaded once."""
    width, outputs = target.summands[summand].multiplicity, access_ir_mul(2, target, summand)
    for matrix in matrices:
        depth = source.summands[matrix.source].multiplicity
        step = max(1, _UNROLL_FACTOR // len(matrix.entries))
        for first in range(0, depth, step):
            fields = range(first, min(first + step, depth))
            weights = [read(StridedAccess(1, matrix.offset + k * width, int(width > 1))) for k in fields]
            writes = []
            for entry in matrix.entries:
                start = access_component(0, source, matrix.source, entry.source).offset
                value = add_all(read(StridedAccess(0, start + k, 0)) * w for k, w in zip(fields, weights))
                writes.append((outputs[entry.target], matrix.scale * entry.coefficient * value))
            yield make_loop(width, writes)
