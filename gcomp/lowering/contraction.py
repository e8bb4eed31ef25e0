"""Weighted sums of polynomials, channel by channel: MACE's symmetric contraction."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import sqrt

from gcomp.algebra.expression import ONE, Expr, StridedAccess, add_all, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, make_loop
from gcomp.lowering.layout import access_component, access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.polynomials import Component, Monomial, Polynomial, derive_polynomial_basis
from gcomp.symbolic.types import FeatureType

# Limits for one loop. A second derivative holds each shared product four times, and must still fit a GPU
# thread's registers.
_MAX_TERMS, _MAX_SHARED_PRODUCTS = 96, 12


def list_irreps(type: FeatureType) -> tuple[Irrep, ...]:
    return tuple(irrep for _, irrep in type.summands if isinstance(irrep, Irrep))


def lower_symmetric_contraction(
    source: FeatureType, target: FeatureType, order: int, indexed: bool
) -> RowwiseOp:
    """`lower_contraction` on the derived basis, with each target summand scaled to unit mean square."""
    bases = [derive_polynomial_basis(list_irreps(source), order, irrep) for irrep in list_irreps(target)]
    return lower_contraction(source, target, bases, [1 / sqrt(len(basis) or 1) for basis in bases], indexed)


def lower_contraction(
    source: FeatureType,
    target: FeatureType,
    bases: Sequence[Sequence[Polynomial]],
    scales: Sequence[float],
    indexed: bool,
) -> RowwiseOp:
    """From (x, weight) to `out[s, c] = scales[s] * sum over p of weight[s, p, c] * bases[s][p](x[c])`.

    s is a target summand and c a channel; all summands have the same multiplicity. The polynomials need not
    be linearly independent. If `indexed`, index 0 selects the row of weights for each row.
    """
    lane_count = source.summands[0].multiplicity
    loops: list[VectorLoop] = []
    column = 0
    for summand, (basis, scale) in enumerate(zip(bases, scales, strict=True)):
        terms: _Terms = defaultdict(list)
        for polynomial in basis:
            weight = StridedAccess(1, column, int(lane_count > 1))
            column += lane_count
            for out, coefficients in zip(access_ir_mul(2, target, summand), polynomial, strict=True):
                for monomial, coefficient in coefficients.items():
                    terms[monomial].append((out, weight, scale * coefficient))
        loops += (_lower_terms(lane_count, source, part) for part in _partition_terms(terms))
    weights = OperandSpec(column, 0 if indexed else "shared")
    return create_op("symmetric_contraction", (source.dim, weights), target.dim, loops)


# The (output, weight, coefficient) of each term of each monomial
_Terms = dict[Monomial, list[tuple[StridedAccess, StridedAccess, float]]]


def _split_monomial(monomial: Monomial) -> tuple[Monomial, Monomial]:
    """Return the shared product, and the factor that is moved outside the sums.

    That is the first factor: sorted types end in their widest irrep, and longer sums leave fewer products.
    """
    return monomial[1:], monomial[:1]


def _partition_terms(terms: _Terms) -> Iterator[_Terms]:
    """Partition `terms` into small sets over the same summands, keeping equal shared products together."""

    def get_summands(monomial: Monomial) -> tuple[int, ...]:
        return tuple(summand for summand, _ in monomial)

    for _, monomials in groupby(
        sorted(terms, key=lambda m: (get_summands(m), _split_monomial(m))), get_summands
    ):
        part: _Terms = {}
        term_counts: Counter[Monomial] = Counter()
        for monomial in monomials:
            shared, _ = _split_monomial(monomial)
            if shared not in term_counts and (
                term_counts.total() >= _MAX_TERMS or len(term_counts) >= _MAX_SHARED_PRODUCTS
            ):
                yield part
                part, term_counts = {}, Counter()
            part[monomial] = terms[monomial]
            term_counts[shared] += len(terms[monomial])
        yield part


def _lower_terms(lane_count: int, source: FeatureType, terms: _Terms) -> VectorLoop:
    """`out += weight * sum of factor * (sum of coefficient * shared product)`."""

    def multiply(components: Sequence[Component]) -> Expr:
        if not components:
            return ONE
        return read(access_component(0, source, *components[0])) * multiply(components[1:])

    sums: dict[tuple[StridedAccess, StridedAccess], dict[Monomial, list[tuple[float, Expr]]]] = {}
    for monomial, uses in terms.items():
        shared, factor = _split_monomial(monomial)
        for out, weight, coefficient in uses:
            sums.setdefault((out, weight), {}).setdefault(factor, []).append((coefficient, multiply(shared)))
    writes = []
    for (out, weight), by_factor in sums.items():
        products = (_multiply_sum(multiply(factor), inner) for factor, inner in by_factor.items())
        writes.append((out, read(weight) * add_all(products)))
    return make_loop(lane_count, writes)


def _multiply_sum(factor: Expr, terms: list[tuple[float, Expr]]) -> Expr:
    """Factor out the first coefficient: it fuses into the addition, and proportional sums become shared."""
    first = terms[0][0]
    return first * (factor * combine((coefficient / first, term) for coefficient, term in terms))
