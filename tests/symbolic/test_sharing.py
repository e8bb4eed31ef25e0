from itertools import product

import numpy as np
import pytest

from gcomp.symbolic.representations import irreps, regular, trivial, vector
from gcomp.symbolic.sharing import count_invariants, derive_sharing_pattern
from gcomp.symbolic.stencils import create_box_stencil, create_tap_representation
from tests.symbolic.groups_under_test import GROUPS


@pytest.mark.parametrize(
    ("name", "size"),
    [("p1", 2), ("pm", 3), ("p4", 2), ("p4", 3), ("p4m", 3), ("p4m", 4), ("p23", 2), ("D5", 1), ("Q8", 1)],
)
def test_a_pattern_is_an_orthogonal_basis_of_the_equivariant_filters(name, size):
    group = GROUPS[name]
    taps = (
        create_tap_representation(group, create_box_stencil(group, (size,) * group.rank))
        if group.rank
        else trivial(group)
    )
    for source, target in product([regular(group), vector(group), *irreps(group)], repeat=2):
        pattern = derive_sharing_pattern(taps, source, target)
        assert len(pattern) == count_invariants(taps, source, target)
        filters = np.zeros((len(pattern), taps.dim, source.dim, target.dim))
        for weight, entries in enumerate(pattern):
            for *position, coefficient in entries:
                filters[weight, *position] = coefficient
        for g in group.generators:
            actions = (taps.matrices[g], source.matrices[g], target.matrices[g])
            transformed = np.einsum("ai,bj,ck,wijk->wabc", *actions, filters, optimize=True)
            assert np.allclose(transformed, filters, rtol=0, atol=1e-12)
        gram = np.einsum("vijk,wijk->vw", filters, filters)
        assert np.allclose(gram, np.diag(np.diag(gram)), rtol=0, atol=1e-12) and (np.diag(gram) >= 1).all()


def test_scalar_filters_share_corners_sides_and_centre():
    group = GROUPS["p4m"]
    pattern = derive_sharing_pattern(
        create_tap_representation(group, create_box_stencil(group, (3, 3))), trivial(group), trivial(group)
    )
    assert [[entry.tap for entry in entries] for entries in pattern] == [[0, 2, 6, 8], [1, 3, 5, 7], [4]]


def test_the_maps_between_p4_vectors_are_pinned():
    group = GROUPS["p4"]
    assert derive_sharing_pattern(trivial(group), vector(group), vector(group)) == (
        ((0, 0, 0, 1), (0, 1, 1, 1)),
        ((0, 1, 0, 1), (0, 0, 1, -1)),
    )


def test_a_non_invariant_stencil_gains_its_rotated_taps():
    assert not create_box_stencil(GROUPS["pmm"], (3, 1)).rotates_with_group
    assert create_box_stencil(GROUPS["p4"], (3, 1)).taps == ((0, 1), (1, 1), (2, 1), (1, 0), (1, 2))
