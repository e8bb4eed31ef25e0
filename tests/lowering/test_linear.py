import pytest
import torch

from gcomp.lowering.linear import count_linear_weights, is_reachable, lower_linear
from gcomp.symbolic.o3 import Irrep, parse_irreps
from gcomp.symbolic.representations import irreps, regular, trivial, vector
from gcomp.symbolic.types import FeatureType
from tests.lowering.execution import run_rowwise, to_ir_mul, to_mul_ir
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import o3
from tests.symbolic.groups_under_test import GROUPS


def apply_linear(source, target, x, weight):
    return to_mul_ir(run_rowwise(lower_linear(source, target), to_ir_mul(x, source), weight), target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_o3_maps_match_e3nn(backend, device, dtype):
    irreps = ("5x0e + 3x1o + 2x0e + 2e", "2x1o + 17x0e + 2x1e + 1o")
    source, target = map(parse_irreps, irreps)
    oracle = o3.Linear(*irreps, internal_weights=False, shared_weights=True)
    inputs = [torch.randn(3, source.dim, dtype=dtype), torch.randn(oracle.weight_numel, dtype=dtype)]
    assert_matches(lambda x, weight: apply_linear(source, target, x, weight), oracle, inputs, 2, device)


def create_mixed_type(group, fields):
    return FeatureType.of(zip(fields, (regular(group), vector(group), trivial(group))))


@pytest.mark.parametrize("name", ["p4", "p4m"])
def test_finite_maps_commute_with_the_group(backend, device, name):
    group = GROUPS[name]
    source, target = create_mixed_type(group, (2, 3, 1)), create_mixed_type(group, (1, 2, 2))
    x = torch.randn(2, source.dim, dtype=torch.float64, device=device)
    weight = torch.randn(count_linear_weights(source, target), dtype=torch.float64, device=device)

    def get_action(type, g):
        return torch.block_diag(*(x.new_tensor(r.matrices[g]) for n, r in type.summands for _ in range(n)))

    out = apply_linear(source, target, x, weight)
    assert out.abs().min() > 0
    for g in group.generators:
        assert_close(
            apply_linear(source, target, x @ get_action(source, g).T, weight), out @ get_action(target, g).T
        )


def test_finite_maps_keep_unit_variance(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    source, target = (
        create_mixed_type(GROUPS["p4m"], (16, 32, 8)),
        create_mixed_type(GROUPS["p4m"], (64, 64, 64)),
    )
    out = apply_linear(
        source, target, torch.randn(100, source.dim), torch.randn(count_linear_weights(source, target))
    )
    assert [out[:, part].square().mean() for part in target.slices] == pytest.approx([1, 1, 1], rel=0.2)


def test_only_shared_irreps_are_reached():
    group = GROUPS["p4m"]
    assert is_reachable(parse_irreps("0e + 1o"), Irrep(1, -1)) and not is_reachable(
        parse_irreps("0e + 1o"), Irrep(1, 1)
    )
    assert is_reachable(create_mixed_type(group, (1, 0, 0)), irreps(group)[1]) and not is_reachable(
        create_mixed_type(group, (0, 1, 1)), irreps(group)[1]
    )


def test_a_map_that_reaches_nothing_is_zero(backend, device):
    x, weight = torch.ones(2, 3, device=device), torch.ones(0, device=device)
    assert apply_linear(parse_irreps("1o"), parse_irreps("2x0e"), x, weight).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_matrix_that_is_stored_in_panels(monkeypatch, dtype):
    """Neither side is a multiple of a vector, and the panels differ in width."""
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    op = lower_linear(parse_irreps("151x0e"), parse_irreps("205x0e"))
    assert_matches(
        lambda x, weight: run_rowwise(op, x, weight),
        lambda x, weight: x @ weight.view(151, 205) / 151**0.5,
        [torch.randn(53, 151, dtype=dtype), torch.randn(151 * 205, dtype=dtype)],
    )
