"""`symmetric_contraction`, and `linear` with weights for each species."""

import pytest
import torch

from bench.bases import build_dense_bases
from bench.reference_models import copy_weights, list_weights, mace
from gcomp import SpecError, load
from tests.oracles.compare import (
    assert_close,
    assert_matches,
    assert_matches_differences,
    compute_derivatives,
)
from tests.oracles.e3nn_graph import o3, use_float64
from tests.specs import (
    EXAMPLES,
    assert_equivariant,
    build_program,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    list_operations,
)

SPECIES = torch.tensor([2, 0, 2, 2])


def bind_weight(module, *others):
    """The module as a function of its first argument and its one weight."""
    ((name, _),) = module.named_parameters()
    return lambda x, weight: torch.func.functional_call(module, {name: weight.view_as(_)}, (x, *others))


@pytest.mark.parametrize("per", ["", ", per=s"])
def test_a_contraction_matches_dense_products(backend, device, per):
    source, target = "3x0e + 3x1o", "3x1o + 3x0e"
    ours = create_model(
        "O3", f"x: nodes of {source}, s: nodes of index[3]", f"symmetric_contraction(x, {target}, 3{per})"
    )
    with use_float64():
        reference_model = mace.SymmetricContraction(
            o3.Irreps(source), o3.Irreps(target), 3, 3 if per else 1, build_dense_bases
        )
    assert_matches(
        bind_weight(ours.to(device), SPECIES.to(device)),
        bind_weight(reference_model, SPECIES if per else 0 * SPECIES),
        [draw_normal(4, 12), draw_normal(reference_model.weight.numel())],
        2,
        device,
    )


@pytest.mark.parametrize(
    ("group", "source", "target", "order"),
    [
        ("O3", "2x0e + 2x1o + 2x2e", "2x0e + 2x1o + 2x2e", 4),
        ("O3", "1e + 0o + 2o + 1e", "0o + 1o", 3),
        ("SO3", "2x1o + 2x2e", "2x2o + 2x0e", 2),
    ],
)
def test_a_contraction_is_equivariant(monkeypatch, group, source, target, order):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    module = create_model(group, f"x: {source}", f"symmetric_contraction(x, {target}, {order})")
    assert_equivariant(module, draw_normal(3, module.inputs["x"].width))


def test_a_contraction_starts_at_unit_variance():
    module = create_model("O3", "x: 256 * (0e + 1o + 2e)", "symmetric_contraction(x, 256 * (0e + 1o), 3)")
    for part in module(draw_normal(400, 256 * 9)).split([256, 768], 1):
        assert part.square().mean().item() == pytest.approx(1, abs=0.1)


def test_third_derivatives_of_a_contraction_match_finite_differences():
    module = create_model(
        "O3", "x: nodes of 0e + 1o, s: nodes of index[3]", "symmetric_contraction(x, 1o, 4, per=s)"
    )
    assert_matches_differences(bind_weight(module, SPECIES), [draw_normal(4, 4), *module.parameters()], 3)


@pytest.mark.parametrize(
    ("group", "source", "target"),
    [("O3", "11x0e + 3x1o + 0e", "2x1o + 0e + 1o"), ("p4", "2 * regular + vector", "3 * vector + trivial")],
)
def test_each_species_has_a_linear_layer_of_its_own(backend, device, group, source, target):
    ours = create_model(group, f"x: nodes of {source}, s: nodes of index[3]", f"linear(x, {target}, per=s)")
    plain = bind_weight(create_model(group, f"x: nodes of {source}", f"linear(x, {target})"))
    (weight,) = ours.parameters()
    inputs = [draw_normal(4, ours.inputs["x"].width), weight.detach().clone()]

    def row_by_row(x, weight):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GCOMP_BACKEND", "reference")
            matrices = torch.stack(
                [plain(torch.eye(x.shape[1]).double(), unit) for unit in torch.eye(weight.shape[1]).double()]
            )
        return torch.einsum("ni,nw,wio->no", x, weight[SPECIES], matrices)

    assert_matches(bind_weight(ours.to(device), SPECIES.to(device)), row_by_row, inputs, 1, device)


def test_the_kernel_is_the_same_for_any_number_of_species():
    first, second = (
        list_operations(
            format_spec("O3", f"x: nodes of 16x0e + 16x1o, s: nodes of index[{n}]", "linear(x, per=s)")
        )
        for n in (2, 89)
    )
    assert first == second


def test_the_species_are_sorted_once():
    assert len(build_program((EXAMPLES / "mace.geq").read_text("utf-8")).find_calls("prepare_index")) == 1


@pytest.mark.parametrize(
    ("species", "error", "message"),
    [
        ([0, 3], IndexError, "s holds 3 at position 1"),
        ([-1, 0], IndexError, "s holds -1 at position 0"),
        ([0], ValueError, "the same number of nodes"),
    ],
)
def test_invalid_species_are_reported(species, error, message):
    module = create_model("O3", "x: nodes of 2x0e, s: nodes of index[3]", "linear(x, per=s)")
    with pytest.raises(error, match=message):
        module(draw_normal(2, 2), torch.tensor(species))


@pytest.mark.parametrize(
    ("parameters", "result", "message"),
    [
        ("x: 4x0e + 2x1o", "symmetric_contraction(x, 4x0e, 2)", "`2x1o` should have 4 channels"),
        ("x: 4x0e + 4x1o", "symmetric_contraction(x, 0e, 2)", "`0e` should have 4 channels"),
        ("x: 0e + 1o", "symmetric_contraction(x, 1e, 3)", "(?s)to `1e` is zero.*did you mean `1o`"),
        ("x: 0e + 1o", "symmetric_contraction(x, 0e, 5)", "from 1 to 4"),
        ("x: 20000x0e, s: index[2]", "linear(x, 0e, per=s)", "at most 16,384 products"),
        ("x: 15o + 16e", "symmetric_contraction(x, 0e, 4)", "at most 250,000"),
        (
            "x: nodes of 0e, s: edges of index[2]",
            "linear(x, per=s)",
            "an index for each row of `nodes of 0e`",
        ),
    ],
)
def test_an_invalid_spec_is_rejected(parameters, result, message):
    with pytest.raises(SpecError, match=message):
        check_model(format_spec("O3", parameters, result))


def test_unreached_outputs_are_zero_on_request():
    out = create_model("O3", "x: 1o", "symmetric_contraction(x, 1e + 0e, 2, unreached=zero)")(
        draw_normal(2, 3)
    )
    assert not out[:, :3].any() and out[:, 3].all()


@pytest.fixture
def small_mace(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    return load(EXAMPLES / "mace.geq", channels=4, neighbors=3).MACE().double()


def test_mace_trains_on_forces_as_the_reference_does(small_mace):
    with use_float64():
        reference_model = mace.MACE(build_dense_bases, channels=4, neighbors=3)
    copy_weights(small_mace, reference_model)
    species, vectors, edges = (
        SPECIES % 2 + torch.tensor([1, 0, 0, 1]),
        draw_normal(12, 3),
        torch.randint(4, (2, 12)),
    )

    def step(module):
        energy = module(species, vectors.requires_grad_(), edges)
        (gradients,) = torch.autograd.grad(energy.sum(), vectors, create_graph=True)
        return (
            energy,
            gradients,
            *torch.autograd.grad(energy.sum() + gradients.square().sum(), list_weights(module)),
        )

    for actual, expected in zip(step(small_mace), step(reference_model), strict=True):
        assert_close(actual.view_as(expected), expected)


def test_padding_edges_add_exactly_nothing_to_mace(small_mace):
    vectors, edges = draw_normal(6, 3), torch.randint(4, (2, 8))
    padding = 6.0 * torch.tensor([[1.0, 0, 0], [1, 2, 3]], dtype=torch.float64)
    padded, plain = (
        compute_derivatives(
            lambda r, n=n: small_mace(SPECIES // 2, torch.cat([r, padding])[:n], edges[:, :n]), [vectors], 3
        )
        for n in (8, 6)
    )
    for a, b in zip(padded, plain):
        assert_close(a[0], b[0])
    rounds = compute_derivatives(
        lambda r: small_mace(SPECIES // 2, torch.cat([vectors, r]), edges), [padding], 3
    )
    assert not any(tensors[0].any() for tensors in rounds[1:])


@pytest.mark.parametrize("count", [0, 5], ids=["no edges", "the last atom is alone"])
def test_mace_gives_every_atom_a_row_and_every_weight_a_gradient(small_mace, count):
    positions, edges = draw_normal(4, 3).requires_grad_(), torch.randint(3, (2, count))
    energy = small_mace(SPECIES // 2, positions[edges[0]] - positions[edges[1]], edges)
    energy.sum().backward()
    assert energy.shape == (4, 1) and not positions.grad[3].any() and positions.grad.isfinite().all()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in small_mace.parameters())
