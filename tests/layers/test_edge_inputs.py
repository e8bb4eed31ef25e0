"""Fixed tables, gathered indices, reverse edges and radial bases."""

import math

import pytest
import torch
from typer.testing import CliRunner

import gcomp
from gcomp.cli.main import app
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import create_model, draw_normal, format_spec

EDGES = torch.tensor([[1, 3, 0, 2, 1, 0, 4], [0, 2, 1, 2, 0, 4, 2]])
SPECIES = torch.tensor([2, 0, 1, 1, 2])
TABLE = torch.tensor([[1.0, -1029.863123456789], [6.0, 0.0], [8.0, 1e-7]], dtype=torch.float64)


def test_lookup_is_exact_in_float64(device):
    result = f"concat(lookup(s, {TABLE.tolist()}), lookup(s, [0, 0, 0]) + x)"
    built, x = create_model("O3", "s: nodes of index[3], x: nodes of 0e", result), draw_normal(5, 1)
    assert torch.equal(built(SPECIES.to(device), x.to(device)).cpu(), torch.cat([TABLE[SPECIES], x], 1))
    if device.type == "cpu":
        with pytest.raises(IndexError, match="s holds 3 at position 0"):
            built(SPECIES + 1, x)


def test_gathered_numbers_combine_on_many_edges():
    result = "sender(lookup(s, [1, 6, 8]), g) * receiver(x, g) * lookup(receiver(s, g), [2, 3, 5])"
    built = create_model("O3", "s: nodes of index[3], x: nodes of 0e, g: graph", result)
    (senders, receivers), x = (edges := torch.randint(5, (2, 203))), draw_normal(5, 1)
    factors = TABLE[SPECIES[senders], 0] * torch.tensor([2, 3, 5])[SPECIES[receivers]]
    assert_close(built(SPECIES, x, edges), factors[:, None] * x[receivers])


def test_indices_move_onto_edges_and_nodes(device):
    parameters = "s: nodes of index[3], q: index[2], x: edges of 0e, g: graph"
    charges = "lookup(receiver(broadcast(q, g), g), [-1, 1])"
    result = f"concat(embed(sender(s, g), 2x0e), linear(x, per=receiver(s, g)), {charges})"
    built, x = create_model("O3", parameters, result).to(device), draw_normal(7, 1)
    batch, charge = torch.tensor([0, 0, 1, 2, 2]), torch.tensor([1, 0, 1])
    graph = gcomp.Graph(EDGES.to(device), 5, batch=batch.to(device))
    actual = built(SPECIES.to(device), charge.to(device), x.to(device), graph)
    embedding, scales = (weight.cpu() for weight in built.parameters())
    parts = embedding[SPECIES[EDGES[0]]], x * scales[SPECIES[EDGES[1]]], 2 * charge[batch[EDGES[1]], None] - 1
    assert_close(actual, torch.cat(parts, 1))
    with pytest.raises(ValueError, match=r"3.* from the batch of g and .*2.* from q"):
        built(SPECIES.to(device), charge[:2].to(device), x.to(device), graph)


def draw_periodic_edges(pair_count=30):
    """Return the edges, their vectors and their reverses. Many images join the same two of three nodes."""
    ends, vectors = torch.randint(3, (2, pair_count)), draw_normal(pair_count, 3)
    order = torch.randperm(2 * pair_count)
    reverses = order.argsort()[(order + pair_count) % (2 * pair_count)]
    rounding = 1e-6 * draw_normal(pair_count, 3)
    return (
        torch.cat([ends, ends.flip(0)], 1)[:, order],
        torch.cat([vectors, rounding - vectors])[order],
        reverses,
    )


@pytest.fixture
def reversal():
    return create_model("O3", "x: edges of 2x1o, r: edges of 1o, g: graph", "reverse(x, r, g) * norm(r)")


def test_reverse_tells_periodic_images_apart(reversal, device):
    edges, r, reverses = draw_periodic_edges()
    graph = gcomp.Graph(edges.to(device), 3)
    inputs = [draw_normal(60, 6), r]
    assert_matches(
        lambda x, r: reversal(x, r, graph),
        lambda x, r: x[reverses] * r.norm(dim=1)[:, None],
        inputs,
        1,
        device,
    )


@pytest.mark.parametrize("has_images", [False, True])
def test_reverse_takes_many_edges(reversal, has_images):
    ends = torch.triu_indices(50, 50, 1).repeat(1, 1 + has_images)
    count, r = ends.shape[1], draw_normal(ends.shape[1], 3)
    x, r = draw_normal(2 * count, 6), torch.cat([r, -r])
    assert_close(
        reversal(x, r, gcomp.Graph(torch.cat([ends, ends.flip(0)], 1), 50)),
        x.roll(count, 0) * r.norm(dim=1)[:, None],
    )


def test_reverse_takes_no_edges_and_runs_compiled_and_under_vmap(reversal):
    edges, r, _ = draw_periodic_edges()
    x, graph = draw_normal(60, 6), gcomp.Graph(edges, 3)
    assert reversal(x[:0], r[:0], gcomp.Graph(edges[:, :0], 3)).shape == (0, 6)
    expected = reversal(x, r, graph)
    assert_close(torch.compile(reversal, fullgraph=True, backend="aot_eager")(x, r, graph), expected)
    assert_close(torch.vmap(lambda r: reversal(x, r, graph))(torch.stack([r, 2 * r]))[1], 2 * expected)


def test_an_edge_without_a_reverse_is_named(reversal):
    edges, r, reverses = draw_periodic_edges()
    with pytest.raises(ValueError, match=f"for edge {reverses[-1]}, from node .* full neighbour list"):
        reversal(draw_normal(59, 6), r[:-1], gcomp.Graph(edges[:, :-1], 3))


@pytest.mark.parametrize("command", ["verify", "explain"])
def test_commands_take_a_model_with_reverse_and_parameters(command, tmp_path, reference):
    result = "aggregate(reverse(r, r, g) * exp(parameter(0e)), g)"
    (path := tmp_path / "spec.geq").write_text(format_spec("O3", "r: edges of 1o, g: graph", result))
    run = CliRunner().invoke(app, [command, str(path)], catch_exceptions=False)
    assert run.exit_code == 0 and ("reverse_1" if command == "explain" else "ok") in run.stdout


def test_gaussians_match_their_formula(device):
    built, centres = create_model("O3", "d: 0e", "gaussian(d, 6, 2.5, width=0.7)"), torch.arange(6.0) / 2
    d = torch.tensor([0, 0.3, 1.1, 2.5, 4, 1e200], dtype=torch.float64)[:, None]
    assert_matches(built, lambda d: (-0.5 * ((d - centres) / 0.35) ** 2).exp(), [d], 1, device)


def test_a_trainable_bessel_basis_learns_its_frequencies(device):
    built = create_model("O3", "d: 0e", "bessel(d, 3, 2.0, p=2, trainable=true)").to(device)

    def compute_expected(d, offsets):
        u, frequencies = (d / 2).clamp(max=1), torch.arange(1, 4) + offsets
        envelope = 1 - 6 * u**2 + 8 * u**3 - 3 * u**4
        return (2 / 3) ** 0.5 * math.pi * frequencies * torch.sinc(frequencies * u) * envelope

    def run(d, offsets):
        return torch.func.functional_call(built, {"bessel_1.frequency_offset": offsets}, d)

    d = torch.tensor([0, 0.05, 0.3, 1.1, 2, 3], dtype=torch.float64)[:, None]
    assert_matches(run, compute_expected, [d, 0.3 * draw_normal(3)], 1, device)
