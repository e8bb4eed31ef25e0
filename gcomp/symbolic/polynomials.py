"""The equivariant polynomials in some irreps of O(3): symmetrised products of Clebsch-Gordan tensors.

With each component scaled by the root of its `_get_scale`, a Clebsch-Gordan tensor is a multiple of an
integer tensor. So the derivation runs in integers, and its tests for zero and linear dependence are exact.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement, product
from math import factorial, gcd, isqrt, lcm, prod

from gcomp.symbolic.o3 import Irrep, compute_coupling_squares
from gcomp.symbolic.roots import compute_float_root

# A component of the input: its summand index, and its index within the irrep.
Component = tuple[int, int]
# The sorted factors of a product of components.
Monomial = tuple[Component, ...]
# For each component of the result, the coefficients that are not zero.
Polynomial = tuple[Mapping[Monomial, float], ...]
_IntegerTerms = Mapping[Monomial, int]
_IntegerPolynomial = tuple[_IntegerTerms, ...]


@cache
def count_polynomials(irreps: tuple[Irrep, ...], order: int, target: Irrep) -> int:
    """Return the length of `derive_polynomial_basis`, computed from the characters."""
    # The monomials in the complex basis, by their order, their m and their parity.
    counts = [Counter({(0, 1): 1} if n == 0 else {}) for n in range(order + 1)]
    for irrep in irreps:
        for step, n in product(range(-irrep.degree, irrep.degree + 1), range(order)):
            for (m, parity), count in counts[n].items():
                counts[n + 1][m + step, parity * irrep.parity] += count
    return sum(c[target.degree, target.parity] - c[target.degree + 1, target.parity] for c in counts[1:])


@cache
def derive_polynomial_basis(irreps: tuple[Irrep, ...], order: int, target: Irrep) -> tuple[Polynomial, ...]:
    """Return a basis of the equivariant polynomials of orders 1 to `order`, with unit mean square on N(0, 1).

    They are sorted by order, by the sorted summands that they multiply, and by the intermediate degrees when
    those are coupled from left to right. Each is orthogonalised, as a symmetric tensor, against the preceding
    ones.
    """
    degrees = tuple(irrep.degree for irrep in irreps)
    return tuple(
        _normalize_polynomial(polynomial, degrees)
        for n in range(1, order + 1)
        for summands in combinations_with_replacement(range(len(irreps)), n)
        if prod(irreps[s].parity for s in summands) == target.parity
        for polynomial in _derive_orthogonal_basis(degrees, summands, target.degree)
    )


def _get_scale(degree: int, component: int) -> int:
    return factorial(component) * factorial(2 * degree - component) * (1 if component == degree else 2)


@cache
def _compute_integer_coupling(l1: int, l2: int, l3: int) -> list[tuple[int, int, int, int]]:
    """The entries (i, j, k, value) of a positive multiple of the coupling, between scaled components."""
    squares = {
        (i, j, k): square * _get_scale(l3, k) / (_get_scale(l1, i) * _get_scale(l2, j))
        for (i, j, k), square in compute_coupling_squares(l1, l2, l3).items()
    }
    unit = abs(next(iter(squares.values())))
    ratios = {position: square / unit for position, square in squares.items()}
    common = lcm(*(ratio.denominator for ratio in ratios.values()))
    return [(*at, isqrt(int(abs(r) * common)) * (1 if r > 0 else -1)) for at, r in ratios.items()]


def _list_coupling_trees(
    degrees: Sequence[int], summands: tuple[int, ...], target: int
) -> Iterator[tuple[int, ...]]:
    """The degree after each factor, for every way to couple them into `target`."""
    trees: list[tuple[int, ...]] = [(degrees[summands[0]],)]
    for degree in (degrees[summand] for summand in summands[1:]):
        trees = [(*t, n) for t in trees for n in range(abs(t[-1] - degree), t[-1] + degree + 1)]
    return (tree for tree in trees if tree[-1] == target)


@cache
def _couple_summands(
    degrees: tuple[int, ...], summands: tuple[int, ...], tree: tuple[int, ...]
) -> _IntegerPolynomial:
    last = summands[-1]
    if len(summands) == 1:
        return tuple({((last, c),): 1} for c in range(2 * tree[0] + 1))
    prefix = _couple_summands(degrees, summands[:-1], tree[:-1])
    result: list[Counter[Monomial]] = [Counter() for _ in range(2 * tree[-1] + 1)]
    for i, j, k, value in _compute_integer_coupling(tree[-2], degrees[last], tree[-1]):
        for monomial, coefficient in prefix[i].items():
            result[k][tuple(sorted((*monomial, (last, j))))] += value * coefficient
    return _divide_by_gcd(result)


def _divide_by_gcd(polynomial: Sequence[_IntegerTerms]) -> _IntegerPolynomial:
    common = gcd(*(value for terms in polynomial for value in terms.values()))
    return tuple({m: value // common for m, value in sorted(terms.items()) if value} for terms in polynomial)


def _derive_orthogonal_basis(
    degrees: tuple[int, ...], summands: tuple[int, ...], target: int
) -> list[_IntegerPolynomial]:
    """Gram-Schmidt on the coupling trees. By Schur's lemma, one component determines the inner product."""

    @cache
    def compute_metric(monomial: Monomial) -> int:
        return _get_monomial_scale(monomial, degrees) * prod(map(factorial, Counter(monomial).values()))

    def compute_inner_product(a: _IntegerPolynomial, b: _IntegerPolynomial) -> int:
        return sum(value * b[target].get(m, 0) * compute_metric(m) for m, value in a[target].items())

    basis: list[_IntegerPolynomial] = []
    for tree in _list_coupling_trees(degrees, summands, target):
        candidate = _couple_summands(degrees, summands, tree)
        for previous in basis:
            if overlap := compute_inner_product(candidate, previous):
                norm = compute_inner_product(previous, previous)
                residual = [_subtract_scaled(norm, a, overlap, b) for a, b in zip(candidate, previous)]
                candidate = _divide_by_gcd(residual)
        if candidate[target]:
            basis.append(candidate)
    return basis


def _subtract_scaled(p: int, a: _IntegerTerms, q: int, b: _IntegerTerms) -> _IntegerTerms:
    return {monomial: p * a.get(monomial, 0) - q * b.get(monomial, 0) for monomial in {*a, *b}}


def _get_monomial_scale(monomial: Monomial, degrees: Sequence[int]) -> int:
    return prod(_get_scale(degrees[summand], component) for summand, component in monomial)


def _normalize_polynomial(polynomial: _IntegerPolynomial, degrees: Sequence[int]) -> Polynomial:
    target = len(polynomial) // 2
    mean_square = Fraction(_compute_mean_square(polynomial[target], degrees), _get_scale(target, target))

    def normalize(k: int, monomial: Monomial, value: int) -> float:
        square = value * abs(value) * _get_monomial_scale(monomial, degrees)
        return compute_float_root(square / mean_square / _get_scale(target, k))

    return tuple({m: normalize(k, m, v) for m, v in terms.items()} for k, terms in enumerate(polynomial))


def _compute_mean_square(terms: _IntegerTerms, degrees: Sequence[int]) -> int:
    """On standard normal inputs. Two monomials correlate only if the same components have odd powers."""
    parity_classes: dict[frozenset[Component], list[Monomial]] = defaultdict(list)
    for monomial in terms:
        parity_classes[frozenset(c for c, power in Counter(monomial).items() if power % 2)].append(monomial)

    def compute_moment(monomial: Monomial) -> int:
        powers = Counter(monomial).items()
        return prod(_get_scale(degrees[s], c) ** (n // 2) * prod(range(1, n, 2)) for (s, c), n in powers)

    pairs = (pair for monomials in parity_classes.values() for pair in product(monomials, repeat=2))
    return sum(terms[a] * terms[b] * compute_moment(a + b) for a, b in pairs)
