from itertools import product
from math import sqrt

import numpy as np
import pytest
import torch

from gcomp.symbolic.o3 import parse_irreps
from gcomp.symbolic.polynomials import count_polynomials, derive_polynomial_basis
from tests.oracles.e3nn_graph import o3, use_float64

DENSITY = "0e + 1o + 2e + 3o"
CASES = [
    (DENSITY, 3, "0e"),
    (DENSITY, 3, "1o"),
    (DENSITY, 3, "2e"),
    ("0e + 1o + 2e", 4, "1o"),
    ("2e + 1e + 0o + 1e", 3, "1e"),
    ("3o", 4, "2e"),
    ("5e + 4o", 2, "8o"),
]


def list_irreps(text):
    return tuple(irrep for _, irrep in parse_irreps(text).summands)


def derive_basis(source, order, target):
    return derive_polynomial_basis(list_irreps(source), order, *list_irreps(target))


def evaluate_basis(source, order, target, x):
    """`[polynomials, points, components]`"""
    starts = parse_irreps(source).offsets

    def evaluate(terms):
        return sum(c * np.prod([x[:, starts[s] + i] for s, i in m], axis=0) for m, c in terms.items())

    return np.array([list(map(evaluate, p)) for p in derive_basis(source, order, target)]).swapaxes(1, 2)


def evaluate_all_products(source, order, target, x):
    """The redundant set, from e3nn's coefficients: each sequence of summands, coupled in each way."""
    irreps = o3.Irreps(source)
    factors = [(ir, x[:, part]) for (_, ir), part in zip(irreps, irreps.slices())]
    layers = [factors]
    for _ in range(order - 1):
        layers.append(
            [
                (c, np.einsum("ijk,ni,nj->nk", o3.wigner_3j(a.l, b.l, c.l, torch.float64).numpy(), u, v))
                for (a, u), (b, v) in product(layers[-1], factors)
                for c in a * b
            ]
        )
    return np.array([value for layer in layers for ir, value in layer if ir == o3.Irrep(target)])


def draw_points(source, count):
    return np.random.default_rng(0).normal(size=(count, parse_irreps(source).dim))


def compute_rank(functions):
    values = np.linalg.svd(functions.reshape(len(functions), -1), compute_uv=False)
    return int((values > 1e-10 * values[0]).sum())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_basis_spans_all_products_without_redundancy(case):
    x = draw_points(case[0], 80)
    actual, expected = evaluate_basis(*case, x), evaluate_all_products(*case, x)
    count = count_polynomials(list_irreps(case[0]), case[1], *list_irreps(case[2]))
    assert (
        len(actual)
        == count
        == compute_rank(actual)
        == compute_rank(expected)
        == compute_rank(np.concatenate([actual, expected]))
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_polynomial_is_equivariant(case):
    with use_float64():
        matrix = -o3.rand_matrix()
        source_matrix, target_matrix = (
            o3.Irreps(irreps).D_from_matrix(matrix).numpy() for irreps in case[::2]
        )
    x = draw_points(case[0], 4)
    expected = evaluate_basis(*case, x) @ target_matrix.T
    assert (
        np.abs(evaluate_basis(*case, x @ source_matrix.T) - expected).max() <= 1e-12 * np.abs(expected).max()
    )


@pytest.mark.parametrize("case", [("0e + 1o", 4, "0e"), ("2e", 4, "2e"), ("1o + 1e", 3, "1o")], ids=str)
def test_each_component_has_a_mean_square_of_one(case):
    # Five nodes an axis integrate a polynomial of order 8 exactly.
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    grid = np.array(list(product(range(5), repeat=parse_irreps(case[0]).dim)))
    means = np.einsum(
        "pnk,n->pk", evaluate_basis(*case, nodes[grid]) ** 2, (weights / weights.sum())[grid].prod(1)
    )
    assert np.abs(means - 1).max() <= 1e-12


def test_the_counts_are_pinned():
    counts = [
        [len(derive_basis(DENSITY, order, target)) for order in (1, 2, 3, 4)] for target in ("0e", "1o")
    ]
    assert counts == [[1, 5, 13, 36], [1, 4, 16, 47]]


def test_a_square_holds_nothing_antisymmetric():
    assert (
        derive_basis("1o", 2, "1e") == () and count_polynomials(list_irreps("1o"), 2, *list_irreps("1e")) == 0
    )


def test_order_signs_and_scales_are_pinned():
    s, v = (0, 0), [(1, axis) for axis in range(3)]
    expected = [
        {(s,): 1},
        {(s, s): 1 / sqrt(3)},
        {(a, a): 1 / sqrt(15) for a in v},
        {(s, s, s): 1 / sqrt(15)},
        {(s, a, a): 1 / sqrt(15) for a in v},
    ]
    assert [terms for (terms,) in derive_basis("0e + 1o", 3, "0e")] == list(map(pytest.approx, expected))


@pytest.mark.parametrize(
    ("target", "expected"),
    [("0e", 9.305394246107031), ("1o", -24.73275935518124), ("2e", 151.94237439243133)],
)
def test_a_fingerprint_of_the_basis_of_mace_is_pinned(target, expected):
    values = evaluate_basis(DENSITY, 3, target, np.cos(np.arange(16.0))[None]).ravel()
    assert values @ np.arange(1, len(values) + 1) == pytest.approx(expected, rel=1e-12)
