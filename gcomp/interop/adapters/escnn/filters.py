"""Finds a convolution whose filters span those of a host's module, and the map between their weights.

Three spaces of filters are tried: the steerable basis of the whole group, all maps between equal irreps for a
single tap, and all filters that are equivariant under the subgroup that keeps the grid.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from escnn.group import o2_group, o3_group
from scipy import sparse
from scipy.linalg import block_diag
from scipy.sparse.linalg import splu

from gcomp.algebra.convolution import BasisVector, Convolution, PatternEntry, Profiles
from gcomp.interop.adapter import UnsupportedError
from gcomp.lowering.convolution import lower_convolution
from gcomp.lowering.linear_forms import create_block
from gcomp.lowering.steerable import lower_steerable_convolution
from gcomp.symbolic.groups import MAX_SIZE, FiniteGroup, GroupError, as_matrix, cyclic, dihedral
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep, compute_frequency_matrices
from gcomp.symbolic.representations import FiniteRepresentation
from gcomp.symbolic.rings import DECIMALS, Rings
from gcomp.symbolic.roots import round_to_roots
from gcomp.symbolic.steerable import SteerableGroup, derive_steerable_basis
from gcomp.symbolic.stencils import IntTuple
from gcomp.symbolic.types import Representation, Summand

# Relative to the largest entry of the host's basis, which is in float32
_MAX_RESIDUAL = 3e-6
# The lattice subgroup's pattern lists every entry of the filter between two fields.
_MAX_LATTICE_ENTRIES = 2**18
# Makes the normal equations regular where sampled filters are linearly dependent.
_RIDGE = 1e-12


class Window(NamedTuple):
    size: IntTuple
    stride: IntTuple
    padding: IntTuple
    dilation: IntTuple


class Fields(NamedTuple):
    """`count` fields of the direct sum of the host's `representations`."""

    count: int  # type: ignore[assignment]
    representations: list[Any]


def find_convolution(
    module: Any, window: Window, source: Fields, target: Fields, basis: np.ndarray
) -> tuple[Convolution, np.ndarray, str]:
    """`basis` is the host's `[weight, target, source, tap]`. Returns the convolution, the matrix from the
    host's weights to its weights, and the name of the group under which it is block diagonal."""
    for conv, tap_order, group in _generate_candidates(module, window, source, target, basis):
        matrix, residual = fit_weights(conv.entries, conv.profiles, basis[..., tap_order])
        if residual <= _MAX_RESIDUAL * np.abs(basis).max():
            return conv, matrix, group
    raise UnsupportedError("its basis is not equivariant")


def _generate_candidates(
    module: Any, window: Window, source: Fields, target: Fields, basis: np.ndarray
) -> Iterator[tuple[Convolution, np.ndarray, str]]:
    """Each comes with the host's index of each of its taps."""
    space, taps = module.space, np.arange(prod(window.size))
    with suppress(GroupError):
        yield from _generate_steerable(module, window, source, target)
    if len(taps) == 1:
        yield _lower_single_tap(window, source, target), taps, str(space.fibergroup)
    if (entry_count := basis[0].size) > _MAX_LATTICE_ENTRIES:
        raise UnsupportedError(
            f"a filter between two fields has {entry_count} entries; the limit is {_MAX_LATTICE_ENTRIES}"
        )
    if space.dimensionality:
        group, elements = _find_lattice_subgroup(space)
        first, second = (
            Summand(x.count, _convert_matrices(group, x.representations, elements)) for x in (source, target)
        )
        yield lower_convolution(group, first, second, *window), taps, f"a subgroup of order {group.order}"


def fit_weights(
    entries: Sequence[PatternEntry], tap_profiles: Profiles | None, basis: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the least-squares weights of each filter of `basis`, and the largest error."""
    count, target_dim, source_dim, tap_count = basis.shape
    profiles = np.array(tap_profiles.values) if tap_profiles else np.eye(tap_count)
    tap, source, target, weight, coefficient = map(np.array, zip(*entries))
    weight_count = weight.max() + 1
    positions = weight, (target * source_dim + source) * len(profiles) + tap
    pattern = sparse.csr_array(
        (coefficient, positions), (weight_count, target_dim * source_dim * len(profiles))
    )
    metric = sparse.kron(sparse.identity(target_dim * source_dim), sparse.csr_array(profiles @ profiles.T))
    gram = pattern @ metric @ pattern.T + _RIDGE * sparse.identity(weight_count)
    matrix = splu(sparse.csc_matrix(gram)).solve(pattern @ (basis @ profiles.T).reshape(count, -1).T)
    fitted = (pattern.T @ matrix).T.reshape(*basis.shape[:3], -1) @ profiles
    return matrix, np.abs(fitted - basis).max()


def find_element(space: Any, matrix: np.ndarray) -> Any:
    """Return the host's element that acts on the axes of a tensor as `matrix`, or None."""
    # The host's x runs along the last axis, and its y and z against the axes before.
    axes = np.diag([1.0] + [-1.0] * (len(matrix) - 1))[::-1]
    matrix, is_reflection = axes.T @ matrix @ axes, int(np.linalg.det(matrix) < 0)
    if elements := space.fibergroup.elements:
        return next((g for g in elements if np.allclose(space.basespace_action(g), matrix, atol=1e-6)), None)
    group, reflection = (o2_group(), np.diag([1, -1])) if len(matrix) == 2 else (o3_group(), -np.eye(3))
    rotation = matrix @ reflection if is_reflection else matrix
    return space._restriction(group.element((is_reflection, rotation), "MAT"))


@cache
def _find_lattice_subgroup(space: Any) -> tuple[FiniteGroup, list[Any]]:
    """Return the subgroup that maps the grid to itself, and the host's element for each of its own."""
    rank, elements = space.dimensionality, {}
    for order, signs in product(permutations(range(rank)), product((1, -1), repeat=rank)):
        matrix = np.eye(rank, dtype=np.int64)[list(order)] * signs
        if (element := find_element(space, matrix)) is not None:
            elements[as_matrix(matrix)] = element
    generators = list(elements)[:1]
    for candidate in elements:
        if candidate not in FiniteGroup.from_matrices("lattice", generators).elements:
            generators.append(candidate)
    group = FiniteGroup.from_matrices(f"the lattice subgroup of {space.name}", generators)
    return group, [elements[matrix] for matrix in group.elements]


def _convert_matrices(
    group: FiniteGroup, summands: Sequence[Any], elements: Sequence[Any]
) -> FiniteRepresentation:
    matrices = np.stack([block_diag(*(summand(element) for summand in summands)) for element in elements])
    return FiniteRepresentation(group, summands[0].name, round_to_roots(matrices))


def _generate_steerable(
    module: Any, window: Window, source: Fields, target: Fields
) -> Iterator[tuple[Convolution, np.ndarray, str]]:
    rank, sides = module.space.dimensionality, (source.representations, target.representations)
    if not (rank and (group := _find_steerable_group(module.space))):
        return
    frequencies = dict.fromkeys(module._rings, -1)
    for block in module.basisexpansion.children():
        for info in block.get_basis_info():
            frequencies[info["radius"]] = max(frequencies[info["radius"]], abs(info["irrep:frequency"]))
    rings = Rings(
        rank,
        window.size[0],
        window.dilation[0],
        tuple(module._rings),
        tuple(module._sigma),
        tuple(frequencies.values()),
    )
    summands = (
        tuple(x for host in side for x in _convert_summand(module.space, group, host)) for side in sides
    )
    if (
        not (basis := derive_steerable_basis(group, *summands, rings)).pattern
        or len(set(window.dilation)) > 1
    ):
        return
    conv = lower_steerable_convolution(basis, source.count, target.count, window.stride, window.padding)
    order = np.arange(len(conv.taps)).reshape(window.size)
    # The host's irreps of O(3) are gcomp's if the axes are its y, z and x.
    order = (order[::-1, ::-1].transpose(1, 0, 2) if rank == 3 else order).ravel()
    yield replace(conv, taps=tuple(conv.taps[n] for n in order)), order, str(module.space.fibergroup)


def _find_steerable_group(space: Any) -> SteerableGroup | None:
    if space.dimensionality == 3:
        return {"SO(3)": "SO3", "O(3)": "O3"}.get(space.fibergroup.name)
    reflection, rotation_count = space._sg_id
    if rotation_count < 0:
        return "SO2" if reflection is None else "O2"
    # gcomp's reflection is the left-right flip.
    if rotation_count > MAX_SIZE or (
        reflection is not None and find_element(space, np.diag([1, -1])) is None
    ):
        return None
    return cyclic(rotation_count) if reflection is None else dihedral(rotation_count)


@cache
def _list_planar_elements(space: Any, group: FiniteGroup) -> list[Any]:
    return [find_element(space, matrix) for matrix in compute_frequency_matrices(group, 1)]


def _convert_summand(space: Any, group: SteerableGroup, host: Any) -> list[Representation]:
    """A representation of a continuous group is taken to be in the basis of its irreps."""
    if isinstance(group, FiniteGroup):
        return [_convert_matrices(group, [host], _list_planar_elements(space, group))]
    labels = [(0, *label)[-2:] for label in host.irreps]
    if group in ("SO3", "O3"):
        return [Irrep(degree, (-1) ** is_odd) for is_odd, degree in labels]
    return [PlanarIrrep(group, k, -1 if is_odd and not k else 1) for is_odd, k in labels]


def _lower_single_tap(window: Window, source: Fields, target: Fields) -> Convolution:
    """Each weight is one block of the map between the host's own bases of irreps."""
    irreps: dict[Any, int] = {}
    modes = [_list_modes(side.representations, irreps) for side in (source, target)]
    entries, numbers = [], dict[tuple[int, ...], int]()
    for left, right in product(*modes):
        if (left.product, left.row) == (right.product, right.row):
            weight = numbers.setdefault((left.product, left.slot, right.slot), len(numbers))
            outer = np.outer(left.vector, right.vector)
            entries += [
                PatternEntry(0, i, j, weight, float(outer[i, j])) for i, j in np.argwhere(outer).tolist()
            ]
    block = create_block(entries, modes, (source.count, target.count))
    taps = (tuple(-pad for pad in window.padding),)
    return replace(block, name="conv", taps=taps, stride=window.stride, divisor=(1,) * len(window.stride))


def _list_modes(summands: Sequence[Any], irreps: dict[Any, int]) -> tuple[BasisVector, ...]:
    """`irreps` numbers the host's irreps. A map mixes the rows of one that is not of real type."""
    rows, counts, modes = (
        block_diag(*(summand.change_of_basis_inv for summand in summands)),
        Counter[int](),
        [],
    )
    for irrep in (summand.group.irrep(*label) for summand in summands for label in summand.irreps):
        copy, rows, index = rows[: irrep.size], rows[irrep.size :], irreps.setdefault(irrep.id, len(irreps))
        copy = (copy / np.abs(copy).max()).round(DECIMALS - 2) + 0.0
        for slot in [copy] if irrep.type == "R" else copy[:, None]:
            modes += [BasisVector(index, n, counts[index], tuple(row)) for n, row in enumerate(slot.tolist())]
            counts[index] += 1
    return tuple(modes)
