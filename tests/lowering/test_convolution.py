from itertools import product

import numpy as np
import pytest
import torch

from gcomp.lowering.convolution import compute_filter_variance, count_filters, lower_convolution
from gcomp.schedule.spectral import build_block_diagonal_form, find_butterflies
from gcomp.symbolic.representations import irreps, regular, trivial, vector
from gcomp.symbolic.types import Summand
from tests.lowering.execution import convolve
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.group_correlation import correlate
from tests.symbolic.groups_under_test import GROUPS


def lower_test_convolution(source, target, size=3, stride=1, padding=0, dilation=1, fields=(2, 3)):
    geometry = [(value,) * source.group.rank for value in (size, stride, padding, dilation)]
    return lower_convolution(source.group, Summand(fields[0], source), Summand(fields[1], target), *geometry)


@pytest.mark.parametrize(
    ("name", "source", "size", "stride", "padding", "dilation", "dtype"),
    [
        ("p4", trivial, 3, 1, 1, 1, torch.float32),
        ("p4", regular, 3, 2, 1, 1, torch.float64),
        ("p4", regular, 2, 1, 0, 2, torch.float32),
        ("p4m", trivial, 4, 2, 1, 1, torch.float64),
        ("p4m", regular, 3, 1, 1, 1, torch.float32),
        ("p4m", regular, 2, 2, 0, 1, torch.float64),
    ],
)
def test_values_and_gradients_match_the_defining_sums(
    backend, device, name, source, size, stride, padding, dilation, dtype
):
    group = GROUPS[name]
    conv = lower_test_convolution(source(group), regular(group), size, stride, padding, dilation)
    x = torch.randn(2, 2, source(group).dim, 3, 4, dtype=dtype)
    filters = torch.randn(source(group).dim, size, size, 2, 3, dtype=dtype)

    def oracle(x, filters):
        return correlate(name, x, filters, stride, padding, dilation)

    shape = oracle(x, filters).shape[3:]
    assert_matches(lambda x, w: convolve(conv, x, w.flatten(0, 2), shape), oracle, [x, filters], 1, device)


@pytest.mark.parametrize(
    ("name", "source", "target"), [("p4m", vector, regular), ("p4", regular, vector), ("p4", vector, vector)]
)
def test_steerable_layers_commute_with_the_group(backend, device, name, source, target):
    group = GROUPS[name]
    conv = lower_test_convolution(source(group), target(group), padding=1)
    x = torch.randn(1, 2, source(group).dim, 2, 3, dtype=torch.float64, device=device)
    filters = torch.randn(conv.weights, 2, 3, dtype=torch.float64, device=device)

    def act(g, representation, x):
        transformed = torch.rot90(x.flip(-1) if g >= 4 else x, g % 4, (-2, -1))
        return torch.einsum("ij,bfjyx->bfiyx", x.new_tensor(representation.matrices[g]), transformed)

    out = convolve(conv, x, filters, x.shape[3:])
    assert out.abs().min() > 0
    for g in group.generators:
        transformed = act(g, source(group), x)
        assert_close(convolve(conv, transformed, filters, transformed.shape[3:]), act(g, target(group), out))


def assert_factorization_equals_pattern(conv):
    weights = np.random.default_rng(0).normal(size=conv.weights)
    expected = np.zeros((len(conv.taps), conv.source.components, conv.target.components))
    for tap, source, target, weight, coefficient in conv.entries:
        expected[tap, source, target] += coefficient * weights[weight]
    actual = np.zeros_like(expected)
    form = build_block_diagonal_form(conv, conv.factorization)
    for members, modes in form.orbits:
        for inner, outer in product(modes, form.target_modes):
            if (inner.product, inner.row) == (outer.product, outer.row):
                element = sum(
                    factor * weights[w] for w, factor in form.blocks[inner.product, inner.slot, outer.slot]
                )
                actual[*zip(*members)] += element * np.outer(inner.vector, outer.vector)
    assert np.abs(actual - expected).max() <= 1e-12 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("name", "size"),
    [("p1", 2), ("p2", 3), ("pm", 3), ("pmm", 2), ("p4", 3), ("p4m", 3), ("p4m", 2), ("p6m", 1), ("p23", 2)],
)
def test_both_factorizations_equal_the_pattern(name, size):
    group = GROUPS[name]
    for source, target in product([regular(group), vector(group), *irreps(group)], repeat=2):
        conv = lower_test_convolution(source, target, size)
        conv.verify()
        assert conv.weights == count_filters(group, source, target, (size,) * group.rank)
        assert_factorization_equals_pattern(conv)
        assert_factorization_equals_pattern(conv.adjoint())


@pytest.mark.parametrize(
    ("name", "size", "multiplications"),
    [("p4", 3, 6), ("p4m", 3, 12), ("p6m", 1, 20), ("p432", 3, 64), ("pm3m", 2, 128)],
)
def test_regular_layers_are_block_diagonal_with_one_transform(name, size, multiplications):
    conv = lower_test_convolution(regular(GROUPS[name]), regular(GROUPS[name]), size)
    for operation in (conv, conv.adjoint()):
        form = build_block_diagonal_form(operation, operation.factorization)
        assert form.multiplications == multiplications * len(conv.taps)
        transforms = {tuple(mode.vector for mode in orbit.modes) for orbit in form.orbits}
        assert transforms == {tuple(mode.vector for mode in form.target_modes)}


def test_the_p4m_transform_takes_twenty_additions():
    conv = lower_test_convolution(regular(GROUPS["p4m"]), regular(GROUPS["p4m"]))
    matrix = tuple(mode.vector for mode in conv.factorization.target_modes)
    pairs, rows = find_butterflies(matrix)
    assert set(np.ravel(matrix)) == {-1, 0, 1}
    assert len(pairs) + sum(len(row) - 1 for row in rows) == 20


@pytest.mark.parametrize(("source", "target"), [(regular, regular), (trivial, vector), (vector, trivial)])
def test_the_variance_of_a_filter_is_predicted(monkeypatch, source, target):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    group = GROUPS["p4m"]
    conv = lower_test_convolution(source(group), target(group), fields=(32, 64))
    out = convolve(
        conv, torch.randn(64, 32, source(group).dim, 3, 3), torch.randn(conv.weights, 32, 64), (1, 1)
    )
    assert out.square().mean() == pytest.approx(compute_filter_variance(conv), rel=0.1)
