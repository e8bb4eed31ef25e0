"""The compiler's derivations as dense arrays, for the public symbolic API."""

from collections import Counter
from typing import Any

import numpy as np

from gcomp.symbolic.couplings import convert_to_finite, derive_couplings
from gcomp.symbolic.groups import FiniteGroup, GroupError
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.representations import FiniteRepresentation, irreps, trivial
from gcomp.symbolic.roots import compute_exact_root, find_signed_square
from gcomp.symbolic.sharing import count_invariants, expand_sharing_pattern
from gcomp.symbolic.stencils import create_box_stencil, create_tap_representation
from gcomp.symbolic.types import FeatureType, Representation


def decompose(*factors: Representation) -> FeatureType:
    """The irreps in a representation, or in the tensor product of several."""
    if _are_o3_irreps(factors):
        counts = Counter([Irrep(0, 1)])
        for factor in (f for f in factors if isinstance(f, Irrep)):
            counts = sum(
                (Counter(dict.fromkeys(irrep * factor, n)) for irrep, n in counts.items()), Counter()
            )
        return FeatureType.of((counts[irrep], irrep) for irrep in sorted(counts))
    if planar := _list_planar_irreps(factors):
        name, frequencies = planar[0].group, range(1, 1 + sum(irrep.frequency for irrep in planar))
        candidates = [PlanarIrrep(name, 0), *[PlanarIrrep(name, 0, -1)] * (name == "O2")]
        candidates += [PlanarIrrep(name, k) for k in frequencies]
        return FeatureType.of(
            (count_invariants(*convert_to_finite(*factors, r)) // r.commutant_dim, r) for r in candidates
        )
    group, finite = _require_one_finite_group(*factors)
    return FeatureType.of((count_invariants(*finite, r) // r.commutant_dim, r) for r in irreps(group))


def coupling_basis(x: Representation, y: Representation, out: Representation) -> np.ndarray:
    """An orthonormal basis of the equivariant bilinear maps, as `[path, x, y, out]`."""
    if not (_are_o3_irreps((x, y, out)) or _list_planar_irreps((x, y, out))):
        _require_one_finite_group(x, y, out)
    return np.array(derive_couplings(x, y, out)).reshape(-1, x.dim, y.dim, out.dim)


def linear_basis(source: FiniteRepresentation, target: FiniteRepresentation) -> np.ndarray:
    """The matrices that the weights of `linear` multiply, as `[weight, target, source]`."""
    group, _ = _require_one_finite_group(source, target)
    return expand_sharing_pattern(trivial(group), source, target)[..., 0]


def filter_basis(source: FiniteRepresentation, target: FiniteRepresentation, kernel: int) -> np.ndarray:
    """The filters that the weights of `conv` multiply, as `[weight, target, source, *kernel]`."""
    group, _ = _require_one_finite_group(source, target)
    if not group.rank:
        raise GroupError(f"{group} acts on no grid: use `linear_basis`")
    if kernel < 1 or (group.is_oblique and kernel % 2 == 0):
        raise GroupError(f"{group} has no kernel of side {kernel}")
    stencil = create_box_stencil(group, (kernel,) * group.rank, group.is_oblique)
    by_tap = expand_sharing_pattern(create_tap_representation(group, stencil), source, target)
    filters = np.zeros((*by_tap.shape[:3], *stencil.size))
    positions = np.ravel_multi_index(tuple(zip(*stencil.taps)), stencil.size)
    filters.reshape(*by_tap.shape[:3], np.prod(stencil.size))[..., positions] = by_tap
    return filters


def exact_array(array: np.ndarray) -> Any:
    """Convert to a sympy array. Each entry must be, up to rounding, the square root of a simple fraction."""
    import sympy

    squares = {value: find_signed_square(value) for value in np.unique(array).tolist()}
    exact = {value: compute_exact_root(square) for value, square in squares.items() if square is not None}
    if unrecognised := squares.keys() - exact.keys():
        raise ValueError(f"{min(unrecognised)} is the root of no simple fraction")
    return sympy.Array([exact[value] for value in array.flat], array.shape)


def _are_o3_irreps(factors: tuple[Representation, ...]) -> bool:
    return all(isinstance(factor, Irrep) for factor in factors)


def _list_planar_irreps(factors: tuple[Representation, ...]) -> list[PlanarIrrep]:
    """Return `factors` if all are irreps of SO2, or all of O2, and otherwise an empty list."""
    planar = [factor for factor in factors if isinstance(factor, PlanarIrrep)]
    return planar if len(planar) == len(factors) and len({irrep.group for irrep in planar}) == 1 else []


def _require_one_finite_group(*factors: Representation) -> tuple[FiniteGroup, list[FiniteRepresentation]]:
    finite = [factor for factor in factors if isinstance(factor, FiniteRepresentation)]
    if len(finite) < len(factors) or len({factor.group for factor in finite}) != 1:
        raise GroupError(f"expected representations of one finite group, got {', '.join(map(str, factors))}")
    return finite[0].group, finite
