"""Radial networks of the length and the pair of species: tables, pairs of edges and classes of edges."""

from functools import cache

import pytest
import torch

from gcomp.program.passes import edge_classes
from gcomp.runtime import extern_ops
from gcomp.runtime.extern_ops import pairs, tables
from gcomp.runtime.extern_ops.edge_classes import classify_edges
from gcomp.support.diagnostics import SpecError
from tests.layers.test_tabulation import compute_max_error, run_force_training
from tests.specs import load_package, load_unfused

SPEC = """
group O3
block agnesi(d, radius, g) {{
    return 1 / (1 + (d / (sender(radius, g) + receiver(radius, g))) ** 0.9)
}}
model Net(z: nodes of index[{count}], r: edges of 1o, g: graph) {{
    d = norm(r)
    radial = {radial}
    return point_conv(embed(z, 2x0e), harmonics(r, 1), radial, g{options})
}}
"""
# As with MACE's Agnesi transform and its non-linear block. The first has no finite derivative at zero.
SYMMETRIC = "mlp(bessel(agnesi(d, 1.5 + tanh(embed(z, 0e)), g), 3, 2.0), 4) * envelope(d, 2.0)"
ORDERED = "mlp(concat(bessel(d, 3, 2.0), sender(embed(z, 2x0e), g), embed(receiver(z, g), 2x0e)), 4)"
BY_INDEX = "mlp(concat(bessel(d, 3, 2.0), embed(sender(z, g), 2x0e)), 4)"
TABLE = ", tabulate=true, knots=64"
with_reference = pytest.mark.parametrize("backend", ["reference"], indirect=True)


@cache
def build_model(radial, options="", count=89):
    package = load_package(SPEC.format(radial=radial, options=options, count=count))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return package.Net().double()


def draw_structure(species, pair_count=150, max_length=2.2):
    """Each edge has a reverse."""
    ends, lengths = torch.randint(len(species), (2, pair_count)), torch.linspace(0.5, max_length, pair_count)
    vectors = torch.nn.functional.normalize(torch.randn(pair_count, 3).double()) * lengths[:, None]
    return (
        torch.tensor(species),
        torch.cat([vectors, -vectors]).requires_grad_(),
        torch.cat([ends, ends.flip(0)], 1),
    )


def record_results(monkeypatch, module, name):
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


@pytest.mark.parametrize("radial", [SYMMETRIC, ORDERED], ids=["symmetric", "ordered"])
@with_reference
def test_a_table_has_rows_only_for_the_pairs_that_occur(backend, radial, monkeypatch):
    checks, inputs = record_results(monkeypatch, tables, "check_table_error"), draw_structure([88, 3, 3, 88])
    actual, expected = (run_force_training(build_model(radial, x), *inputs) for x in (TABLE, ""))
    assert compute_max_error(actual[:2], expected[:2]) < 1e-4 and [len(x) for x in checks] == [4 * 64 - 4]
    assert (
        compute_max_error(
            [torch.cat([x.flatten() for x in actual[2:]])], [torch.cat([x.flatten() for x in expected[2:]])]
        )
        < 1e-4
    )


@with_reference
def test_a_call_with_more_knots_than_edges_is_exact(backend, monkeypatch):
    checks, inputs = record_results(monkeypatch, tables, "check_table_error"), draw_structure(range(89))
    assert (
        compute_max_error(*([build_model(ORDERED, x)(*inputs)] for x in (TABLE, ""))) < 1e-13 and not checks
    )


@with_reference
def test_the_error_is_checked_for_each_pair_at_its_own_lengths(backend):
    model = build_model("bessel(d, 3, 2.0) * sin(d * sender(lookup(z, [1, 90]), g))", TABLE, 2)
    species, vectors, edges = draw_structure([0, 0, 0, 1])
    edges[0] = 0
    model(species, vectors, edges)
    edges[0, 100] = 3
    with pytest.raises(RuntimeError, match="too sharp for knots=64"):
        model(species, vectors, edges)


@pytest.mark.parametrize("backend", ["llvm", "triton"], indirect=True)
def test_compiled_back_ends_match_the_reference(backend, device, monkeypatch):
    model = build_model(ORDERED, ", tabulate=true, knots=7, tolerance=100", 2).to(device)
    inputs = [x.to(device) for x in draw_structure([0, 1, 1], 14)]
    checks = record_results(monkeypatch, tables, "check_table_error")
    actual = model(*inputs), *torch.autograd.grad(model(*inputs).sin().sum(), inputs[1])
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert compute_max_error(actual, run_force_training(model, *inputs)[:2]) < 1e-12 and len(checks) == 3


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 89])
@with_reference
def test_a_compiled_model_has_knots_for_all_pairs_or_is_exact(backend, count):
    model, inputs = build_model(ORDERED, TABLE, count), draw_structure([0, 1, 1])
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
    expected = build_model(ORDERED, TABLE if count == 2 else "", count)(*inputs)
    assert compute_max_error([actual], [expected]) < 1e-13


def test_features_of_the_nodes_cannot_be_tabulated():
    text = SPEC.format(radial="bessel(d, 3, 2.0) * sender(aggregate(d, g), g)", options=TABLE, count=2)
    with pytest.raises(SpecError, match="takes in `aggregate`"):
        load_package(text)


@pytest.mark.parametrize(
    ("radial", "species", "is_paired"),
    [
        (SYMMETRIC, [0, 1, 2], True),
        (ORDERED, [1, 1, 1], True),
        (ORDERED, [0, 1, 2], False),
        (BY_INDEX, [0, 1, 2], False),
    ],
    ids=["symmetric", "one species", "ordered", "by index"],
)
@with_reference
def test_edges_are_paired_if_both_have_equal_contexts(backend, radial, species, is_paired, monkeypatch):
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", 0)
    model, inputs = build_model(radial), draw_structure(species, 6, 1.9)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(model(*inputs).sum(), inputs[1])
    names = [event.name for event in profile.events() if event.name.startswith("gcomp::point_conv")]
    assert names and all(("_pairs_" in name) == is_paired for name in names)
    unfused = load_unfused(SPEC.format(radial=radial, options="", count=89), "Net")().double()
    unfused.load_state_dict(model.state_dict())
    torch.testing.assert_close(
        run_force_training(model, *inputs), run_force_training(unfused, *inputs), rtol=1e-10, atol=1e-10
    )


def test_edges_of_one_length_are_in_one_class_only_with_equal_contexts():
    lengths, contexts = (
        torch.tensor([2.0, 1, 1, 2, 1]),
        torch.tensor([[0.0, 1], [0, 1], [0, 1], [0, 2], [3, 1]]),
    )
    assert classify_edges(lengths[:, None], contexts).index.tolist() == [2, 0, 0, 3, 1]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("radial", [SYMMETRIC, ORDERED], ids=["symmetric", "ordered"])
def test_a_gpu_shares_weights_only_between_equal_contexts(backend, device, radial, monkeypatch):
    monkeypatch.setattr(edge_classes, "MIN_WEIGHT_COUNT", 0)
    model, classes = (
        build_model(radial, count=3).to(device),
        record_results(monkeypatch, extern_ops, "classify_edges"),
    )
    species, vectors, edges = (x.to(device) for x in draw_structure([0, 1, 2], 3, 1.9))
    edges[:] = torch.tensor([[0, 0, 2, 1, 0, 1], [1, 0, 1, 0, 0, 2]])
    actual = model(species, vectors, edges)
    assert len(classes[0].index.unique()) == (3 if radial == SYMMETRIC else 5)
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert compute_max_error([actual], [model(species, vectors, edges)]) < 1e-12
