"""`Graph.refill` between a forward pass and its backward pass never gives the gradient of the new edges."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gcomp
from gcomp.runtime.extern_ops import pairs
from tests.specs import create_model, draw_normal

NODE_COUNT, PAIR_COUNT = 5, 8
CONVOLUTION = "point_conv(x, harmonics(r, 1), mlp(bessel(norm(r), 3, 6.0), 4), g)"


def create_edge_index():
    one_direction = torch.randint(NODE_COUNT, (2, PAIR_COUNT))
    return torch.cat([one_direction, one_direction.flip(0)], 1)


class Problem:
    def __init__(self):
        self.model = create_model("O3", "x: nodes of 2x0e, r: edges of 1o, g: graph", CONVOLUTION)
        vectors = draw_normal(PAIR_COUNT, 3)
        self.x, self.vectors = draw_normal(NODE_COUNT, 2), torch.cat([vectors, -vectors]).requires_grad_()
        self.graph = gcomp.Graph(create_edge_index(), NODE_COUNT)

    def run_model(self, use_reentrant=None):
        call = partial(checkpoint, self.model, use_reentrant=use_reentrant)
        return (self.model if use_reentrant is None else call)(self.x, self.vectors, self.graph)

    def compute_gradient(self, use_reentrant=None):
        self.vectors.grad = None
        self.run_model(use_reentrant).sin().sum().backward()
        return self.vectors.grad


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    return Problem()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("is_paired", [False, True])
def test_backward_after_a_refill_raises(problem, monkeypatch, is_paired, create_graph):
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", 0 if is_paired else 10**9)
    calls, find_pairs = [], pairs._find_pairs
    monkeypatch.setattr(pairs, "_find_pairs", lambda *arguments: calls.append(1) or find_pairs(*arguments))
    loss = problem.run_model().sin().sum()
    assert bool(calls) == is_paired
    problem.graph.refill(create_edge_index())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, [problem.vectors, *problem.model.parameters()], create_graph=create_graph)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_after_a_refill_raises(problem, use_reentrant):
    first_loss = problem.run_model(use_reentrant).sin().sum()
    problem.graph.refill(create_edge_index())
    second_loss = problem.run_model(use_reentrant).sin().sum()
    with pytest.raises(RuntimeError, match="g was refilled between a checkpointed forward pass"):
        (first_loss + second_loss).backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_refill_before_the_forward_pass_can_be_checkpointed_in_any_thread(problem, use_reentrant):
    for _ in range(3):
        problem.graph.refill(create_edge_index())
        expected = problem.compute_gradient()
        torch.testing.assert_close(problem.compute_gradient(use_reentrant), expected)
        with ThreadPoolExecutor(1) as executor:
            actual = executor.submit(problem.compute_gradient, use_reentrant).result()
        torch.testing.assert_close(actual, expected)
