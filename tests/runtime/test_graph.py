import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from gcomp.runtime.graph import Graph, as_graph

EDGES = torch.tensor([[3, 0, 1, 0], [2, 0, 2, 1]])


def list_entries(graph):
    return [tensor.tolist() for tensor in pytree.tree_leaves(graph)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.uint32, torch.int64])
def test_edges_are_sorted_both_ways_keeping_their_order(dtype):
    graph = Graph(EDGES.to(dtype), np.int64(4), 3, batch=torch.tensor([1, 0, 1], dtype=dtype))
    assert [t.tolist() for t in graph.senders] == [[3, 0, 1, 0], [1, 3, 2, 0], [0, 2, 3, 3, 4]]
    assert [t.tolist() for t in graph.receivers] == [[2, 0, 2, 1], [1, 3, 0, 2], [0, 1, 2, 4]]
    assert (graph.num_edges, graph.num_nodes, graph.num_receivers, graph.num_graphs) == (4, 4, 3, 2)


@pytest.mark.parametrize(("edges", "nodes"), [(1, 1), (3, 100_000), (5000, 7)])
def test_the_sort_is_torchs_at_any_density_and_stride(edges, nodes):
    edge_index = torch.randint(nodes, (edges, 2)).T
    (index, order, starts), (values, positions) = (
        Graph(edge_index, nodes).senders,
        edge_index[0].sort(stable=True),
    )
    assert torch.equal(index, edge_index[0]) and torch.equal(order, positions)
    assert torch.equal(starts, torch.searchsorted(values.contiguous(), torch.arange(nodes + 1)))


def test_a_graph_owns_its_indices():
    edges = EDGES.clone()
    graph = Graph(edges, 4)
    edges.fill_(99)
    assert list_entries(graph) == list_entries(Graph(EDGES, 4))


def test_a_graph_may_be_empty():
    graph = Graph(EDGES[:, :0], 0, batch=torch.zeros(0, dtype=torch.int64))
    assert (graph.num_edges, graph.num_nodes, graph.num_graphs) == (0, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((EDGES, 3), IndexError, r"edge_index\[0\] holds 3 at position 0"),
        ((EDGES - 1, 4), IndexError, "holds -1 at position 1"),
        ((EDGES, 4, 2), IndexError, r"edge_index\[1\] holds 2"),
        ((EDGES.T, 4), ValueError, r"\[2, edges\].*got \[4, 2\]"),
        ((EDGES.float(), 4), TypeError, "integers, got torch.float32"),
        ((EDGES.tolist(), 4), TypeError, "got list"),
        ((EDGES, 4.0), TypeError, "num_nodes should be an integer"),
        ((EDGES, -4), ValueError, "num_nodes should be 0 or more"),
        ((EDGES, 4, 4, torch.tensor([0, 1])), ValueError, r"batch should have the shape \[4\]"),
        ((EDGES, 4, 4, torch.tensor([0, -1, 0, 0])), IndexError, "batch holds -1"),
        ((EDGES, 4, 4, torch.tensor([0, 1, 2, 2]), 2), IndexError, "batch holds 2"),
        ((EDGES, 4, 4, None, 2), ValueError, "needs a batch"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Graph(*arguments)


@pytest.mark.parametrize("batch", [None, torch.tensor([0, 0, 1, 1])])
def test_a_graph_copies_pickles_moves_and_is_a_pytree(batch):
    graph = Graph(EDGES, 4, batch=batch)
    for other in (
        copy.deepcopy(graph),
        pickle.loads(pickle.dumps(graph)),
        pytree.tree_map(torch.clone, graph),
    ):
        assert list_entries(other) == list_entries(graph) and repr(other) == repr(graph)
    assert {tensor.device.type for tensor in pytree.tree_leaves(graph.to("meta"))} == {"meta"}


def test_refilling_keeps_the_memory_and_pads_the_edges():
    graph = Graph(EDGES, 4, 3, batch=torch.tensor([0, 0, 1]))
    addresses = [tensor.data_ptr() for tensor in pytree.tree_leaves(graph)]
    graph.refill(torch.tensor([[2], [1]]), batch=torch.tensor([0, 0, 0]))
    padded = Graph(torch.tensor([[2, 0, 1, 2], [1, 0, 1, 2]]), 4, 3, torch.tensor([0, 0, 0]), num_graphs=2)
    assert list_entries(graph) == list_entries(padded)
    assert [tensor.data_ptr() for tensor in pytree.tree_leaves(graph)] == addresses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((EDGES.repeat(1, 2),), "room for 4 edges"),
        ((EDGES + 1,), "holds 4"),
        ((EDGES, EDGES[0]), "without a batch"),
    ],
)
def test_a_refused_refill_changes_nothing(arguments, message):
    graph = Graph(EDGES.flip(1), 4)
    with pytest.raises((ValueError, IndexError), match=message):
        graph.refill(*arguments)
    assert list_entries(graph) == list_entries(Graph(EDGES.flip(1), 4))


def test_an_argument_becomes_a_graph_that_fits_the_features():
    graph = Graph(EDGES, 4)
    assert as_graph(graph, 4, 4, "g") is graph
    assert list_entries(as_graph(EDGES, 4, None, "g")) == list_entries(graph)
    with pytest.raises(ValueError, match=r"g should have 5 nodes.*got 4"):
        as_graph(graph, 5, 4, "g")
    with pytest.raises(ValueError, match=r"g should have 7 edges.*got 4"):
        as_graph(EDGES, 4, 7, "g")
    with pytest.raises(TypeError, match=r"g should be a gcomp\.Graph"):
        as_graph(EDGES, None, 4, "g")
