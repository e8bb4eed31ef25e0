"""Matches the channels of a host's field type to those of a spec's type.

Both are split into blocks of components that the group does not mix, such as irreps and orbits. Each block of
the spec takes the first unused block of the host with an equivalent action.
"""

from typing import Any

import numpy as np
from escnn import gspaces
from scipy import sparse
from scipy.linalg import null_space, polar
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from gcomp.interop.adapters.escnn.filters import find_element
from gcomp.layers.framework.values import Feature
from gcomp.symbolic.o3 import Irrep, wigner_d
from gcomp.symbolic.planar import build_planar_matrix, compute_frequency_matrices, is_polygon_group


class MismatchError(ValueError):
    """A layer of the spec cannot compute what a module of the host does."""


def match_channels(feature: Feature, host_type: Any, is_ir_mul: bool = True) -> sparse.csr_array:
    """Return the orthogonal matrix from the host's channels to the spec's. `host_type` is a `FieldType`, or
    the channel count of a torch module, which has the layout of the spec's arguments."""
    type, is_plain = feature.type, isinstance(host_type, int)
    if (width := host_type if is_plain else host_type.size) != type.dim:
        raise MismatchError(f"`{type}` has {type.dim} channels, and the module has {width}")
    # For each summand, its `[field, component]` channels
    channels = [
        offset
        + (np.arange(n * rep.dim).reshape(-1, n).T if is_ir_mul else np.arange(n * rep.dim).reshape(n, -1))
        for offset, (n, rep) in zip(type.offsets, type.summands)
    ]
    if is_plain:
        return sparse.csr_array((np.ones(width), (np.concatenate(channels, axis=None), np.arange(width))))
    actions, elements = _list_actions(feature, host_type.gspace)
    host_blocks = {
        rep: _split_action(np.stack([*map(rep, elements)])) for rep in set(host_type.representations)
    }
    unused = [
        ((rep.name, number), start + indices)
        for rep, start in zip(host_type.representations, host_type.fields_start.tolist())
        for number, (indices, _) in enumerate(host_blocks[rep])
    ]
    matrix = sparse.lil_array((width, width))
    for summand, action, fields in zip(type.summands, actions, channels):
        blocks = [
            (
                indices,
                {
                    (rep.name, n): _find_intertwiner(block, x)
                    for rep, parts in host_blocks.items()
                    for n, (_, x) in enumerate(parts)
                },
            )
            for indices, block in _split_action(action)
        ]
        for field in fields:
            for indices, maps in blocks:
                position = next((n for n, (key, _) in enumerate(unused) if maps[key] is not None), None)
                if position is None:
                    raise MismatchError(f"the module's type {host_type} has no fields for `{summand}`")
                key, columns = unused.pop(position)
                matrix[np.ix_(field[indices], columns)] = maps[key]
    return matrix.tocsr()


def _list_actions(feature: Feature, space: Any) -> tuple[list[np.ndarray], list[Any]]:
    """Return each summand's matrices for elements that generate a dense subgroup, and the host's elements."""
    group, representations = feature.group, list[Any](rep for _, rep in feature.type.summands)
    if finite := group.finite:
        if not (finite.rank or is_polygon_group(finite)):
            raise MismatchError(f"the elements of {finite} have no known counterparts in escnn")
        selection = list(finite.generators)
        matrices = (finite.matrices if finite.rank else compute_frequency_matrices(finite, 1))[selection]
        actions = [rep.matrices[selection] for rep in representations]
    else:
        rotations = (
            [build_planar_matrix(1.0)] if group.is_planar else Rotation.from_rotvec(np.eye(3)).as_matrix()
        )
        reflection = np.diag([1.0, -1.0]) if group.is_planar else -np.eye(3)
        matrices = np.array([*rotations, reflection] if group.name in ("O2", "O3") else rotations)
        actions = [
            np.stack([wigner_d(rep, g) if isinstance(rep, Irrep) else rep.get_matrix(g) for g in matrices])
            for rep in representations
        ]
    space = space if space.dimensionality else _add_base_space(space.fibergroup)
    elements = [
        find_element(space, g) if space and len(g) == space.dimensionality else None for g in matrices
    ]
    if any(element is None for element in elements):
        raise MismatchError(f"the module's group does not contain {group.name}")
    return actions, elements


def _add_base_space(group: Any) -> Any:
    """Return the plane or the space on which `group` acts by default, or None."""
    count = getattr(group, "rotation_order", -1)
    match type(group).__name__:
        case "CyclicGroup" | "SO2":
            return gspaces.rot2dOnR2(count)
        case "DihedralGroup" | "O2":
            return gspaces.flipRot2dOnR2(count)
    factory = {"SO3": gspaces.rot3dOnR3, "O3": gspaces.flipRot3dOnR3, "Octahedral": gspaces.octaOnR3}
    return factory.get(type(group).__name__, lambda: None)()


def _split_action(action: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the components and the `[element, row, column]` matrices of each block."""
    count, labels = connected_components(np.abs(action).sum(axis=0) > 1e-6)
    blocks = (np.flatnonzero(labels == label) for label in range(count))
    return [(indices, action[:, indices[:, None], indices]) for indices in blocks]


def _find_intertwiner(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """Return an orthogonal Q with `ours @ Q = Q @ theirs`. Between permutations it is a permutation."""
    if ours.shape != theirs.shape:
        return None
    identity = np.eye(ours.shape[1])
    if np.isin(ours, (0, 1)).all():
        candidates = [_extend_bijection(ours, theirs, first) for first in range(len(identity))]
    else:
        equations = np.concatenate(
            [np.kron(a, identity) - np.kron(identity, b.T) for a, b in zip(ours, theirs)]
        )
        solutions = null_space(equations, 1e-6).T.reshape(-1, *identity.shape)
        candidates = [identity, *(polar(solution)[0] for solution in solutions)]
    return next((q for q in candidates if np.allclose(ours @ q, q @ theirs, atol=1e-6)), None)


def _extend_bijection(ours: np.ndarray, theirs: np.ndarray, first: int) -> np.ndarray:
    """Map the host's component 0 to `first`, and its images under the generators likewise."""
    pairs, matrix = [(first, 0)], np.zeros(theirs.shape[1:])
    for row, column in pairs:
        if not matrix[:, column].any():
            matrix[row, column] = 1
            pairs += [(a[:, row].argmax(), b[:, column].argmax()) for a, b in zip(ours, theirs)]
    return matrix
