"""Each CPU layout of a steerable convolution against the reference interpreter."""

from dataclasses import replace

import pytest
import torch

from gcomp.algebra.operation import decode, encode
from gcomp.lowering.convolution import transpose_convolution
from gcomp.lowering.steerable import lower_steerable_convolution
from gcomp.schedule.cpu.convolution import cost_model
from gcomp.schedule.gauss import split_complex_products
from gcomp.schedule.spectral import build_block_diagonal_form, build_profile_form
from gcomp.symbolic.groups import cyclic, dihedral
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.representations import regular, trivial
from gcomp.symbolic.rings import create_rings
from gcomp.symbolic.steerable import derive_steerable_basis
from tests.schedule.test_cpu_convolution import (
    AVX512,
    add_epilogue,
    assert_matches_reference,  # noqa: F401
    get_sizes,
    list_with_gradients,
)

C8, D8 = cyclic(8), dihedral(8)
FREQUENCIES = tuple(PlanarIrrep("SO2", k) for k in range(3))
DEGREES = (Irrep(0, 1), Irrep(1, -1), Irrep(2, 1))


def create_convolution(group, fields, sources=None, targets=None, size=3, stride=1, groups=1):
    rank = 3 if group in ("O3", "SO3") else 2
    sources = sources or (regular(group),)
    basis = derive_steerable_basis(group, sources, targets or sources, create_rings(rank, size))
    conv = lower_steerable_convolution(basis, *fields, (stride,) * rank, (size // 2,) * rank)
    return replace(conv, groups=groups)


CASES = {
    "complex": lambda: create_convolution(C8, (19, 5), size=5),
    "paired pixels": lambda: create_convolution(D8, (3, 2)),
    "strided": lambda: create_convolution("SO2", (7, 18), FREQUENCIES, size=4, stride=2),
    "lifting": lambda: create_convolution(cyclic(6), (3, 4), (trivial(cyclic(6)),), (regular(cyclic(6)),)),
    "unused modes": lambda: create_convolution("O3", (2, 3), DEGREES[1:], DEGREES[:1]),
    "grouped": lambda: create_convolution(cyclic(3), (6, 4), groups=2),
}


def force_layout(monkeypatch, predicate):
    generate = cost_model._generate_layouts
    monkeypatch.setattr(cost_model, "_generate_layouts", lambda *x: filter(predicate, generate(*x)))


@pytest.mark.parametrize("case", CASES)
def test_projections_match_the_reference(assert_matches_reference, monkeypatch, case):  # noqa: F811
    force_layout(monkeypatch, lambda layout: layout.uses_profiles)
    conv, is_double = CASES[case](), list(CASES).index(case) % 2
    target = ("avx2", torch.float64) if is_double else ("avx512", torch.float32)
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 2, (7, 5, 2))).items():
        assert_matches_reference(operation, sizes, *target)


def test_scattered_projections_match_the_reference(assert_matches_reference, monkeypatch):  # noqa: F811
    force_layout(monkeypatch, lambda layout: layout.uses_profiles and layout.outputs == ("source",))
    conv = add_epilogue(transpose_convolution(create_convolution(C8, (3, 21), stride=2)))
    assert_matches_reference(conv, [2, 3, 4, 5, 7])


@pytest.mark.parametrize("case", ["complex", "strided", "unused modes"])
def test_the_lattice_form_matches_the_reference(assert_matches_reference, monkeypatch, case):  # noqa: F811
    force_layout(monkeypatch, lambda layout: not (layout.uses_profiles or layout.is_dense))
    conv = CASES[case]()
    assert_matches_reference(conv, get_sizes(conv, 2, (7, 5, 2)), "avx2", torch.float64)


def test_depthwise_matches_the_reference(assert_matches_reference):  # noqa: F811
    conv = create_convolution(cyclic(6), (5, 5), groups=5)
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 2, (7, 5))).items():
        assert_matches_reference(operation, sizes)


@pytest.mark.parametrize(
    ("group", "lattice_count", "profile_count"),
    # Dense: 25 taps times 64 and 256. p4 needs 5 of each 16, and p4m 12 of each 64.
    [(C8, 25 * 64 * 5 // 16, 11 * (2 + 3 * 3)), (D8, 25 * 256 * 12 // 64, 11 * (4 + 3 * 8))],
    ids=str,
)
def test_multiplication_counts(group, lattice_count, profile_count):
    conv = create_convolution(group, (32, 32), size=5)
    forms = build_block_diagonal_form(conv, conv.factorization), build_profile_form(conv)
    assert [split_complex_products(form).multiplications for form in forms] == [lattice_count, profile_count]
    assert cost_model.choose_layout(conv, AVX512).form.multiplications == profile_count


def test_profiles_survive_storage():
    conv = CASES["strided"]().adjoint()
    assert decode(encode(conv)) == conv
