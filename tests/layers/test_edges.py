import pytest
import torch

import gcomp
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.specs import assert_equivariant, create_model, draw_normal

# Unsorted, with a self edge and a repeated pair. Node 3 receives nothing.
EDGES = torch.tensor([[1, 3, 0, 2, 1, 0, 4], [0, 2, 1, 2, 0, 4, 2]])
BATCH = torch.tensor([2, 0, 0, 2, 2])


def sum_into_receivers(x):
    return x.new_zeros(5, x.shape[1]).index_add(0, EDGES[1], x)


def compute_reference_softmax(s, weight):
    terms = weight * s.exp()
    return terms / sum_into_receivers(terms)[EDGES[1]]


@pytest.mark.parametrize(
    ("result", "oracle"),
    [
        ("sender(x, g) - 2 * receiver(x, g)", lambda x, e: x[EDGES[0]] - 2 * x[EDGES[1]]),
        ("aggregate(e, g) + x", lambda x, e: sum_into_receivers(e) + x),
    ],
)
def test_features_move_between_nodes_and_edges(result, oracle, device):
    built = create_model("O3", "x: nodes of 2x1o + 0e, e: edges of 2x1o + 0e, g: graph", result)
    inputs = [draw_normal(5, 7), draw_normal(7, 7)]
    assert_matches(lambda x, e: built(x, e, EDGES.to(device)), oracle, inputs, device=device)


def test_there_may_be_more_senders_than_receivers():
    parameters = "x: nodes of 0e, y: nodes of 0e, g: graph"
    built = create_model("O3", parameters, "aggregate(receiver(y, g) * sender(x, g), g)")
    graph, x, y = gcomp.Graph(EDGES, 8, num_receivers=5), draw_normal(8, 1), draw_normal(5, 1)
    assert_close(built(x, y, graph), sum_into_receivers(x[EDGES[0]] * y[EDGES[1]]))
    with pytest.raises(ValueError, match="same number of nodes, but gets 5 from the receivers of g and 8"):
        built(x, x, graph)


def test_edges_alone_need_a_graph_that_counts_the_nodes():
    built = create_model("O3", "e: edges of 1o, g: graph", "aggregate(e, g)")
    assert built(draw_normal(0, 3), gcomp.Graph(EDGES[:, :0], 2)).tolist() == [[0, 0, 0]] * 2
    with pytest.raises(TypeError, match=r"g should be a gcomp\.Graph"):
        built(draw_normal(7, 3), EDGES)
    with pytest.raises(ValueError, match="same number of edges"):
        built(draw_normal(6, 3), gcomp.Graph(EDGES, 5))


def test_softmax_runs_over_incoming_edges(device):
    graph = gcomp.Graph(EDGES.to(device), 5)
    plain = create_model("O3", "s: edges of 3x0e, g: graph", "softmax(s, g)")
    assert_matches(
        lambda s: plain(s, graph), lambda s: compute_reference_softmax(s, 1), [draw_normal(7, 3)], 2, device
    )
    weighted = create_model("O3", "s: edges of 3x0e, w: edges of 0e, g: graph", "softmax(s, g, weight=w)")
    inputs = [draw_normal(7, 3), draw_normal(7, 1).exp()]
    assert_matches(lambda s, w: weighted(s, w, graph), compute_reference_softmax, inputs, 2, device)


def test_softmax_is_stable(device):
    built = create_model("O3", "s: edges of 2x0e, w: edges of 0e, g: graph", "softmax(s, g, weight=w)")
    s, w = (draw_normal(7, 2) * 4).round() + torch.tensor([1e4, -1e4]), draw_normal(7, 1).exp()
    actual = built(s.float().to(device), w.float().to(device), gcomp.Graph(EDGES.to(device), 5))
    assert_close(actual, compute_reference_softmax(s - s[0], w))


@pytest.mark.parametrize("logit", [1e30, torch.inf])
def test_padding_edges_add_exactly_nothing_to_a_softmax(logit, device):
    built = create_model("O3", "s: edges of 2x0e, w: edges of 0e, g: graph", "softmax(s, g, weight=w)")
    s, w, mix = (x.to(device) for x in (draw_normal(7, 2), draw_normal(7, 1).exp(), draw_normal(10, 2)))
    # Node 3 gets only padding.
    padded = torch.cat([EDGES, torch.tensor([[0, 1, 2], [0, 3, 3]])], 1)

    def rounds(edges, s, w):
        graph, inputs = gcomp.Graph(edges.to(device), 5), [x.clone().requires_grad_() for x in (s, w)]
        results = [built(*inputs, graph)]
        for _ in range(3):
            loss = sum((result * mix[: len(s)]).sum() for result in results[-2:])
            results += torch.autograd.grad(loss, inputs, create_graph=True)
        return results

    longer = rounds(padded, torch.cat([s, s.new_full((3, 2), logit)]), torch.cat([w, w.new_zeros(3, 1)]))
    for actual, expected in zip(longer, rounds(EDGES, s, w), strict=True):
        assert not actual[7:].any()
        assert torch.equal(actual[:7], expected)


def test_dot_is_over_a_row_or_over_each_field(device):
    def of_fields(a, b):
        return torch.cat([(a * b)[:, :6].unflatten(1, (2, 3)).sum(2) / 3**0.5, (a * b)[:, 6:]], 1)

    parameters, inputs = "a: 2x1o + 0o, b: 2x1o + 0o", [draw_normal(4, 7), draw_normal(4, 7)]
    whole = create_model("O3", parameters, "dot(a, b)")
    assert_matches(whole, lambda a, b: (a * b).sum(1, keepdim=True) / 7**0.5, inputs, 2, device)
    assert_matches(create_model("O3", parameters, "dot(a, b, fieldwise=true)"), of_fields, inputs, 2, device)


@pytest.mark.parametrize(
    ("arguments", "columns"),
    [
        ("0e", [0]),
        ("1o + 3x0e", [2, 3, 4, 0, 1, 8]),
        ("2x1o, after=1o", [5, 6, 7, 9, 10, 11]),
        ("0e + 1o + 0e, after=0e + 2x1o", [1, 9, 10, 11, 8]),
    ],
)
def test_select_takes_the_next_fields_of_each_representation(arguments, columns, device):
    built = create_model("O3", "x: 2x0e + 2x1o + 0e + 2x1o", f"select(x, {arguments})")
    assert_matches(built, lambda x: x[:, columns], [draw_normal(3, 15)], device=device)


def test_broadcast_returns_each_graphs_row_to_its_nodes(device):
    built = create_model("O3", "u: 2x1o, g: graph", "broadcast(u, g)")
    graph = gcomp.Graph(EDGES, 5, batch=BATCH).to(device)
    assert_matches(lambda u: built(u, graph), lambda u: u[BATCH], [draw_normal(3, 6)], device=device)


def test_broadcast_needs_a_batch_with_a_graph_for_each_row():
    built = create_model("O3", "u: 1o, g: graph", "broadcast(u, g)")
    with pytest.raises(ValueError, match=r"gets \[3\] from the batch of g and \[2\] from u"):
        built(draw_normal(2, 3), gcomp.Graph(EDGES, 5, batch=BATCH))
    with pytest.raises(TypeError, match="batch=batch"):
        built(draw_normal(3, 3), EDGES)


def test_broadcast_returns_each_images_row_to_its_pixels():
    built = create_model("p4", "x: grid of 2 * vector", "x - broadcast(global_pool(x, mean), x)")
    assert_matches(built, lambda x: x - x.mean((2, 3), keepdim=True), [draw_normal(2, 4, 3, 5)])
    assert built(draw_normal(0, 4, 3, 5)).shape == (0, 4, 3, 5)


@pytest.mark.parametrize(("group", "type"), [("O3", "2x0e + 2x1o + 2e"), ("p4m", "regular + 2 * vector")])
def test_attention_is_equivariant(group, type):
    shares = "softmax(dot(receiver(linear(x), g), sender(x, g)), g)"
    built = create_model(group, f"x: nodes of {type}, g: graph", f"aggregate({shares} * sender(x, g), g)")
    x = draw_normal(5, built.inputs["x"].width)
    assert_equivariant(built, x, EDGES)
    assert all(
        gradient.isfinite().all()
        for (gradient,) in compute_derivatives(lambda x: built(x, EDGES), [0 * x], 2)
    )


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("sender(r, g)", "needs `x` on nodes"),
        ("aggregate(x, g)", "needs `x` on edges"),
        ("softmax(r, g)", "would break the symmetry of `1o`"),
        ("softmax(norm(r), g, weight=r)", "needs one invariant"),
        ("dot(sender(x, g), r)", "needs equal types"),
        ("select(x, 1e)", r"needs 1 `1e`, but `0e \+ 2x1o` has 0"),
        ("select(x, 2x1o, after=1o)", "needs 3 `1o`"),
        ("broadcast(x, g)", "needs `x` on rows"),
        ("broadcast(global_pool(x, sum, g), x)", "should be a graph, or a feature on a grid"),
        ("instance_norm(x)", r"name the graph, as in `instance_norm\(g\)`"),
        ("dropout(x, 1)", "at least 0 and below 1"),
    ],
)
def test_misuse_is_rejected(result, message):
    with pytest.raises(gcomp.SpecError, match=message):
        create_model("O3", "x: nodes of 0e + 2x1o, r: edges of 1o, g: graph", result)
