"""The Clebsch-Gordan coefficients of any three representations of one group."""

from functools import cache
from typing import cast

import numpy as np

from gcomp.symbolic.groups import cyclic, dihedral, make_read_only
from gcomp.symbolic.o3 import Irrep, clebsch_gordan
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.representations import (
    FiniteRepresentation,
    as_finite,
    create_representation,
    get_planar_spec,
)
from gcomp.symbolic.sharing import count_invariants, expand_sharing_pattern
from gcomp.symbolic.types import Representation


@cache
def count_couplings(x: Representation, y: Representation, out: Representation) -> int:
    """Return the dimension of the space of invariant `[x, y, out]` tensors, without deriving a basis."""
    if isinstance(x, Irrep) and isinstance(y, Irrep):
        return int(out in x * y)
    finite = convert_to_finite(x, y, out)
    return count_invariants(*finite) if finite else 0


@cache
def derive_couplings(x: Representation, y: Representation, out: Representation) -> tuple[np.ndarray, ...]:
    """An orthonormal basis of the invariant `[x, y, out]` tensors.

    For a finite group these are the filters from x to `out`, with the components of y as taps.
    """
    if isinstance(x, Irrep) and isinstance(y, Irrep):
        return (clebsch_gordan(x.degree, y.degree, out.dim // 2),) if out in x * y else ()
    if not (finite := convert_to_finite(y, x, out)):
        return ()
    filters = expand_sharing_pattern(*finite)
    tensors = np.ascontiguousarray(filters.transpose(0, 2, 3, 1))
    return tuple(make_read_only(tensor / np.linalg.norm(tensor)) for tensor in tensors)


def convert_to_finite(*factors: Representation) -> list[FiniteRepresentation]:
    """Return representations of one finite group whose product has the same invariants as that of `factors`.

    For SO2 and O2 it is a polygon's group, with more corners than the sum of the frequencies. In an edge
    frame `0e` and `0o` have frequency 0, and higher degrees couple to nothing: the list is then empty.
    """
    planar = [factor for factor in factors if isinstance(factor, PlanarIrrep)]
    if not planar:
        return list(map(as_finite, factors))
    scalars = [factor for factor in factors if isinstance(factor, Irrep)]
    if any(scalar.degree for scalar in scalars):
        return []
    name, corner_count = planar[0].group, max(3, 1 + sum(irrep.frequency for irrep in planar))
    polygon = cyclic(corner_count) if name == "SO2" else dihedral(corner_count)
    irreps = (
        PlanarIrrep(name, 0, f.parity) if isinstance(f, Irrep) else cast(PlanarIrrep, f) for f in factors
    )
    return [create_representation(polygon, get_planar_spec(irrep)) for irrep in irreps]
