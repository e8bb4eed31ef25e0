"""Allegro's environment sums and products run on the nodes, and its linear layers on edges are folded."""

import pytest
import torch

import gcomp
from bench.hosts import use_default_dtype
from bench.reference_models import copy_weights
from bench.reference_models.allegro import Allegro
from gcomp.cli.explain.layers import describe_layers
from gcomp.program.builder import get_extent
from gcomp.program.cost import estimate_row_flops
from tests.oracles.compare import assert_close
from tests.program.graph_models import assert_matches_unfused, draw_arguments
from tests.specs import EXAMPLES, build_program, check_model, create_model, format_spec

PARAMETERS = "e: edges of 16x0e, r: edges of 1o, x: nodes of 8x0e + 8x1o, g: graph"
TENSORS = "8x0e + 8x1o"
WEIGHTED = f"tensor_product(e, harmonics(r, 1), {TENSORS})"
ENVIRONMENT = f"aggregate({WEIGHTED}, g)"


def format_product(v, environment, target=TENSORS):
    return f"tensor_product({v}, receiver({environment}, g), {target}, mode=uuu)"


CHAIN = format_product(format_product(WEIGHTED, "x"), ENVIRONMENT, "8x0e")
CONCATENATION = "concat(linear(e, 24x0e), concat(silu(e), e))"
# Each result, and the names of kernels that its program has on edges
CASES = {
    "sum": (ENVIRONMENT, ["moments"]),
    "chain": (CHAIN, ["moments", "linear", "contraction"]),
    "selection": (f"select({format_product('sender(x, g)', 'x')}, 8x0e)", None),
    "scaled": (f"select({format_product(WEIGHTED, 'x')} / 3, 8x0e)", ["linear", "contraction"]),
    "two indices": (
        f"tensor_product({format_product(WEIGHTED, 'x')}, sender(x, g), 8x0e, mode=uuu)",
        None,
    ),
    "mixed channels": (format_product(f"linear({format_product(WEIGHTED, 'x')})", "x", "8x0e"), None),
    "nonlinear": (format_product(f"gate(linear({WEIGHTED}, gated({TENSORS})))", "x", "8x0e"), None),
    # The divisor is zero on the last node, which has no edge.
    "quotient": (f"select({WEIGHTED} / receiver(linear(aggregate(e, g)), g), 8x0e)", None),
    "concatenation": (f"aggregate(mlp({CONCATENATION}, 20), g)", None),
    "folded sum": (ENVIRONMENT.replace("(e,", "(linear(linear(e, 40x0e), 24x0e),"), ["moments"]),
}


def list_edge_operations(text):
    program = build_program(text)
    edges = next(
        get_extent(node.sizes[0])
        for node in program.kernels
        if "harmonics" in node.operation.name or node.indices
    )
    return [node.operation for node in program.kernels if get_extent(node.sizes[0]) == edges]


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_are_kept(monkeypatch, name):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    result, expected = CASES[name]
    assert_matches_unfused(PARAMETERS, result, order=3 if name == "chain" else 2)
    if expected:
        names = [op.name for op in list_edge_operations(format_spec("O3", PARAMETERS, result))]
        assert sorted(set(names) - {"harmonics"}) == sorted(expected)


def test_it_runs_on_every_backend(device):
    assert_matches_unfused(
        PARAMETERS, f"linear(concat({CONCATENATION}, concat({CHAIN}, e)), 8x0e)", 1, device
    )


def test_a_product_that_is_returned_stays_on_the_edges_with_its_gather():
    text = format_spec("O3", PARAMETERS, f"concat(v, {format_product('v', 'x', '8x0e')})")
    text = text.replace("    return", f"    v = {format_product(WEIGHTED, 'x')}\n    return")
    names = [op.name for op in list_edge_operations(text)]
    assert not any("contraction" in name for name in names) and "gather" not in names


def count_edge_flops(result):
    return sum(map(estimate_row_flops, list_edge_operations(format_spec("O3", PARAMETERS, result))))


def test_a_linear_layer_is_folded_only_if_that_saves_work():
    assert count_edge_flops(f"aggregate(mlp({CONCATENATION}, 20), g)") < 2 * 3 * 16 * 20 + 200
    bottleneck = "aggregate(mlp(concat(linear(mlp(e, 64), 16x0e), e), 64), g)"
    assert count_edge_flops(bottleneck) < 2 * 4 * 16 * 64 + 700


def test_the_example_stores_no_tensor_features_on_edges():
    operations = list_edge_operations((EXAMPLES / "allegro.geq").read_text("utf-8"))
    assert max(spec.width for op in operations for spec in op.outputs if spec.access == "row") == 3 * 16


def test_explain_counts_work_on_nodes_as_a_share_of_each_edge():
    (model,) = check_model(format_spec("O3", PARAMETERS, ENVIRONMENT)).models
    flops = {layer.kind: layer.flops for layer in describe_layers(model)}
    assert flops["tensor_product"] == 2 * 4 * 16 * 8 // 30


def test_the_example_matches_e3nn(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    model = gcomp.load(EXAMPLES / "allegro.geq").Potential().double()
    with use_default_dtype(torch.float64):
        copy_weights(model, reference := Allegro())
    species, r, graph = draw_arguments(model).values()
    energies = [module(species, r.requires_grad_(), graph) for module in (model, reference)]
    assert_close(*energies, "energies")
    assert_close(*(torch.autograd.grad(x.sum(), r)[0] for x in energies), "gradients")


def test_a_graph_without_edges_gives_zeros():
    model = create_model("O3", PARAMETERS, f"aggregate({CHAIN}, g)")
    e, r, x, graph = draw_arguments(model).values()
    result = model(e[:0], r[:0], x.requires_grad_(), graph[:, :0])
    assert not result.any() and not torch.autograd.grad(result.sum(), x)[0].any()
