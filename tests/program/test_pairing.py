"""A radial network runs once for an edge and its reverse, and no result or derivative shows it."""

from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from gcomp.runtime.extern_ops import pairs as matching
from gcomp.runtime.index import prepare_index
from tests.specs import create_model, load_package

NODES = 4
SPEC = """
group O3
model Net(x: nodes of 2x0e + 2x1o, r: edges of 1o, g: graph) {
    y = harmonics(r, 1)
    basis = bessel(norm(r), 3, cutoff=9.0)
    radial = mlp(basis, 4)
    h = point_conv(x, y, radial, g, keep=0e + 1o) |> linear(2x0e + 2x1o)
    return point_conv(h, y, radial + linear(basis, 4x0e), g, keep=0e), 2 * basis
}
"""


@pytest.fixture(scope="module")
def Net():
    return load_package(SPEC).Net


@pytest.fixture
def matches(monkeypatch):
    """What each call's search for pairs gave."""
    results, find_pairs = [], matching._find_pairs
    monkeypatch.setattr(
        matching, "_find_pairs", lambda *args: results.append(find_pairs(*args)) or results[-1]
    )
    monkeypatch.setattr(matching, "MIN_EDGES_PER_THREAD", 0)
    return results


def draw_paired_edges(pairs=5):
    """Shuffled edges with their reverses, as in a small cell: two nodes meet twice, and one meets itself."""
    index = torch.cat([torch.tensor([[0, 1, 2], [1, 0, 2]]), torch.randint(NODES, (2, pairs - 3))], 1)
    vectors, order = torch.randn(pairs, 3, dtype=torch.float64), torch.randperm(2 * pairs)
    return torch.cat([index, index.flip(0)], 1)[:, order], torch.cat([vectors, -vectors])[order]


class Problem:
    def __init__(self, Net, pairs=5):
        self.model, (self.index, r) = Net().double(), draw_paired_edges(pairs)
        self.x, self.r = torch.randn(NODES, 8).double().requires_grad_(), r.requires_grad_()
        self.weights = list(self.model.parameters())

    def compute_energy(self, r=None):
        nodes, edges = self.model(self.x, self.r if r is None else r, self.index)
        return nodes.square().sum() + edges.square().sum()

    def differentiate(self, *levels):
        """Differentiates in each in turn, along directions that differ between an edge and its reverse."""
        value, generator = self.compute_energy(), torch.Generator().manual_seed(0)
        for number, names in enumerate(levels, 1):
            leaves = [t for n in names for t in {"r": [self.r], "x": [self.x], "w": self.weights}[n]]
            gradients = grad(value, leaves, create_graph=number < len(levels))
            value = sum((g * torch.randn(g.shape, generator=generator)).sum() for g in gradients)
        return gradients


def assert_same_with_pairs(compute, matches, monkeypatch):
    actual = compute()
    assert matches and all(matches)
    monkeypatch.setattr(matching, "MIN_EDGES_PER_THREAD", 10**9)
    for paired, unpaired in zip(actual, compute(), strict=True):
        assert (paired - unpaired).abs().max() <= 1e-12 * unpaired.abs().max() > 0


@pytest.mark.parametrize("levels", ["rxw", "r rxw", "w r", "x rw", "r r rw", "r w r", "rw rw"])
def test_derivatives_in_any_order_are_those_of_each_edge(Net, matches, monkeypatch, levels):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    problem = Problem(Net)
    assert_same_with_pairs(lambda: problem.differentiate(*levels.split()), matches, monkeypatch)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_training_step_matches_in_native_code(Net, matches, monkeypatch, request, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    problem = Problem(Net, 1000)
    assert_same_with_pairs(lambda: problem.differentiate("r", "rw"), matches, monkeypatch)


def test_the_gradient_of_each_edge_matches_finite_differences(Net, matches):
    problem = Problem(Net)
    assert torch.autograd.gradcheck(problem.compute_energy, problem.r) and matches[0]


def test_vectors_may_depend_on_the_weights_that_they_meet_again(Net, matches, monkeypatch):
    problem = Problem(Net)

    def compute():
        energy = problem.compute_energy(problem.r * (1 + 0.01 * problem.compute_energy().log()))
        return grad(energy, problem.weights, create_graph=True)

    assert_same_with_pairs(compute, matches, monkeypatch)


@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_a_batch_of_backward_passes_matches(Net, matches, monkeypatch, batching):
    problem, cotangents = Problem(Net), torch.randn(2, 10, 3).double()

    def compute():
        (forces,) = grad(problem.compute_energy(), problem.r, create_graph=True)
        if batching == "vmap":
            return torch.vmap(lambda seed: grad(forces, problem.r, seed, retain_graph=True))(cotangents)
        return grad(forces, problem.r, cotangents, is_grads_batched=True)

    assert_same_with_pairs(compute, matches, monkeypatch)


def test_checkpointing_takes_the_edges_one_by_one_and_transforms_match(Net, matches):
    problem = Problem(Net)
    (checkpointed,) = grad(checkpoint(problem.compute_energy, problem.r, use_reentrant=False), problem.r)
    assert not matches
    transformed = torch.func.grad(problem.compute_energy)(problem.r)
    torch.testing.assert_close([checkpointed, transformed], [*problem.differentiate("r")] * 2)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed(Net, matches):
    problem = Problem(Net)
    energy = problem.compute_energy()
    problem.weights[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(energy, problem.r)


def list_profiled_kernels(compute):
    with torch.profiler.profile() as profile:
        compute()
    return [event.name for event in profile.events() if event.name.startswith("gcomp::point_conv")]


@pytest.mark.parametrize("levels", ["r", "w", "r rw"])
def test_every_convolution_of_every_derivative_runs_on_pairs(Net, matches, monkeypatch, levels):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    names = list_profiled_kernels(lambda: Problem(Net).differentiate(*levels.split()))
    assert names and all("_pairs_" in name for name in names)


def test_pairs_run_under_torch_compile_and_so_do_unpaired_edges(Net, matches, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    problem = Problem(Net)
    compiled = torch.compile(problem.compute_energy, backend="aot_eager", fullgraph=True)
    for r, is_paired in ((problem.r, True), (torch.randn_like(problem.r, requires_grad=True), False)):
        leaves = [r, *problem.weights]
        torch.testing.assert_close(grad(compiled(r), leaves), grad(problem.compute_energy(r), leaves))
        names = list_profiled_kernels(lambda r=r: compiled(r).backward())
        assert len(names) == 4 and all(("_pairs_" in name) == is_paired for name in names)


def match_edges(index, lengths, receivers=NODES):
    return matching._find_pairs(
        lengths, prepare_index(index[0], NODES, ""), prepare_index(index[1], receivers, "")
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("levels", [2, 10**6])
def test_every_edge_meets_its_reverse(dtype, levels):
    index, vectors = draw_paired_edges(200)
    lengths = (vectors.norm(dim=1) * levels).round().to(dtype) / 7
    first, second = match_edges(index, lengths)
    assert sorted(first.tolist() + second.tolist()) == list(range(400))
    assert torch.equal(index[:, first], index[:, second].flip(0))
    assert torch.equal(lengths[first], lengths[second])


def test_there_are_no_pairs_unless_every_edge_has_an_exact_partner():
    index, vectors = draw_paired_edges(20)
    lengths, redirected = vectors.norm(dim=1), index.clone()
    nudged = torch.cat([lengths[:1].nextafter(2 * lengths[:1]), lengths[1:]])
    redirected[1, 0] = (redirected[1, 0] + 1) % NODES
    assert match_edges(index, lengths)
    assert not match_edges(index, nudged) and not match_edges(redirected, lengths)
    assert not match_edges(index[:, 1:], lengths[1:]) and not match_edges(index, lengths, NODES + 1)


@pytest.mark.parametrize("training", [True, False])
def test_a_network_with_a_batch_norm_matches(matches, monkeypatch, training):
    convolution = "point_conv(x, r, mlp(norm(r), 4) |> batch_norm, g)"
    net = create_model("O3", "x: nodes of 2x0e, r: edges of 1o, g: graph", convolution).train(training)
    index, r = draw_paired_edges()
    x, r = torch.randn(NODES, 2).double(), r.requires_grad_()

    def compute():
        (forces,) = grad(net(x, r, index).square().sum(), r, create_graph=True)
        return forces, *grad(forces.square().sum(), r)

    assert_same_with_pairs(compute, matches, monkeypatch)


def test_a_backward_pass_may_start_inside_a_compiled_function(Net, matches, monkeypatch):
    problem, forces = Problem(Net), torch.compile(lambda energy, r: grad(energy, r), backend="eager")
    assert_same_with_pairs(lambda: forces(problem.compute_energy(), problem.r), matches, monkeypatch)


def test_pairs_survive_the_split_of_a_model_with_a_result_from_each_layer(matches, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    problem = Problem(load_package(SPEC.replace("2 * basis", "h")).Net)
    names = list_profiled_kernels(lambda: problem.differentiate("r", "rw"))
    assert len(names) >= 8 and all("_pairs_" in name for name in names)
    assert_same_with_pairs(lambda: problem.differentiate("r", "rw"), matches, monkeypatch)
