"""Drawn irreps, instructions and graphs. Each path is compared by itself, so none can hide behind another."""

from math import prod

import pytest
import torch

from gcomp.nn import TensorProduct, TensorProductConv
from gcomp.runtime.graph import Graph
from tests.oracles.compare import assert_matches, assert_matches_differences
from tests.oracles.e3nn_graph import convolve, create_tensor_product
from tests.oracles.random_products import draw_graph, draw_product
from tests.specs import draw_normal

NARROW, WIDE = (1, 2, 3), (1, 3, 9)


def create_module_pair(seed, multiplicities, on_graph, device="cpu"):
    """Ours and e3nn's as functions of x, y and the weights; their inputs; and e3nn's product."""
    arguments, options = draw_product(seed, multiplicities)
    peer = create_tensor_product(*arguments, **options)
    edges, senders, receivers = draw_graph(seed)
    rows = edges.shape[1]
    weights = draw_normal(peer.weight_numel) if peer.shared_weights else draw_normal(rows, peer.weight_numel)
    inputs = [
        draw_normal(senders if on_graph else rows, arguments[0].dim),
        draw_normal(rows, arguments[1].dim),
        weights,
    ]
    if not on_graph:
        return TensorProduct(*arguments, **options, internal_weights=False), peer, inputs, peer
    conv, graph = TensorProductConv(*arguments, **options), Graph(edges, senders, receivers).to(device)
    return (lambda *a: conv(*a, graph)), (lambda *a: convolve(peer, *a, edges, receivers)), inputs, peer


def assert_each_path_matches(ours, theirs, inputs, peer, device="cpu"):
    """A path is its output's columns, with the weights of all other paths at zero."""
    start = 0
    for path in peer.instructions:
        count = prod(path.path_shape) * path.has_weight
        mask, part = torch.zeros(peer.weight_numel), peer.irreps_out.slices()[path.i_out]
        mask[start : start + count] = 1
        start += count

        def alone(function, mask=mask, part=part):
            return lambda x, y, weight: function(x, y, weight * mask.to(weight))[:, part]

        assert_matches(alone(ours), alone(theirs), inputs, 2, device)
    assert_matches(ours, theirs, inputs, 2, device)


@pytest.mark.parametrize("on_graph", [False, True], ids=["rows", "graph"])
@pytest.mark.parametrize(("seed", "multiplicities"), [(n, WIDE if n % 2 else NARROW) for n in range(12)])
def test_random_products_lower_to_what_e3nn_computes(monkeypatch, seed, multiplicities, on_graph):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert_each_path_matches(*create_module_pair(seed, multiplicities, on_graph))


@pytest.mark.parametrize(("seed", "on_graph"), [(12, False), (13, True), (14, False), (15, True)])
def test_random_products_compile_to_what_e3nn_computes(seed, on_graph):
    assert_each_path_matches(*create_module_pair(seed, NARROW, on_graph))


@pytest.mark.slow
@pytest.mark.parametrize("on_graph", [False, True], ids=["rows", "graph"])
@pytest.mark.parametrize("seed", range(16, 24))
def test_random_products_match_e3nn(backend, device, seed, on_graph):
    ours, theirs, inputs, _ = create_module_pair(seed, WIDE if seed % 2 else NARROW, on_graph, device)
    assert_matches(ours, theirs, inputs, 2, device)


@pytest.mark.parametrize(("seed", "on_graph"), [(12, False), (13, True)])
def test_third_derivatives_match_finite_differences(seed, on_graph):
    ours, _, inputs, _ = create_module_pair(seed, NARROW, on_graph)
    assert_matches_differences(lambda *a: ours(*a).sin(), inputs, 3)
