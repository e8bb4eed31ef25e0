"""Embeds a separately defined group into another, and names the subgroup that a set of elements generates."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import numpy as np

from gcomp.symbolic.groups import (
    LATTICE_GROUPS,
    POINT_GROUPS,
    FiniteGroup,
    Generators,
    GroupError,
    Matrix,
    as_matrix,
    build_permutation_matrix,
    create_polygon_group,
    dihedral,
    generate_group,
    lattice_group,
)
from gcomp.symbolic.planar import is_polygon_group, list_planar_elements


@cache
def subgroup(group: FiniteGroup, written: FiniteGroup) -> FiniteGroup:
    """Embed `written` in `group`: return it with matrices of the size of the group's."""
    written.require_listed()
    for matrices in _list_embeddings(group, written):
        # A group that is not listed holds every permutation.
        if not group.is_listed or all(matrix in group.index_by_matrix for matrix in matrices):
            return generate_group(Generators(written.name, group.rank, matrices))
    return embed_planar_subgroup(group, written)


def as_polygon_group(written: FiniteGroup) -> FiniteGroup:
    """Return C(n) or D(n) for the name of a planar lattice group, and any other group as it is."""
    return create_polygon_group(*POINT_GROUPS[written.name]) if written.name in POINT_GROUPS else written


@cache
def embed_planar_subgroup(group: FiniteGroup, written: FiniteGroup) -> FiniteGroup:
    """Embed C(n) or D(n) by the angles of its elements. In a lattice it takes the lattice group's name."""
    polygon = as_polygon_group(written) if is_polygon_group(group) else written
    if is_polygon_group(polygon) and (is_polygon_group(group) or group.rank == 2):
        # The lattice's own left-right flip is the reflection of angle 0.
        hexagonal = lattice_group("p6m") if group.is_oblique else None
        angles = list_planar_elements(dihedral(6) if hexagonal else group)
        by_angle = {(angle % 1, flip): m for (angle, flip), m in zip(angles, (hexagonal or group).elements)}
        matrices = [by_angle.get(list_planar_elements(polygon)[index], ()) for index in polygon.generators]
        if all(matrix in group.index_by_matrix for matrix in matrices):
            embedded = generate_group(Generators(polygon.name, group.rank, tuple(matrices)))
            named = (g for g in map(lattice_group, POINT_GROUPS) if g.elements == embedded.elements)
            return next(named, embedded) if group.rank else embedded
    if is_polygon_group(written) and group.rank == 3:
        for name in (name for name, key in POINT_GROUPS.items() if create_polygon_group(*key) == written):
            return subgroup(group, lattice_group(name))
    raise GroupError(f"{written} is no subgroup of {group}")


def _list_embeddings(group: FiniteGroup, written: FiniteGroup) -> Iterator[tuple[Matrix, ...]]:
    """Yield the candidate images of the generators of `written` in `group`."""
    size, written_size = len(group.elements[0]), len(written.elements[0])
    generators = written.matrices[list(written.generators)]
    if written.order == 1:
        yield (group.elements[0],)
    if written_size > size or bool(written.rank) != bool(group.rank):
        return
    # On the last axes of a lattice, or on the first points.
    block = slice(size - written_size, size) if group.rank else slice(written_size)
    padded = np.tile(np.eye(size, dtype=np.int64), (len(generators), 1, 1))
    padded[:, block, block] = generators
    yield tuple(map(as_matrix, padded))
    if not group.rank and size % written_size == 0:
        larger = [m for images in generators.argmax(axis=1) for m in _embed_in_polygon(images, size)[:1]]
        if len(larger) == len(generators):
            yield tuple(larger)


def _embed_in_polygon(images: np.ndarray, corner_count: int) -> list[Matrix]:
    """Return the matrices of the polygon's rotations or reflections `images`, on `corner_count` corners."""
    size, shift = len(images), images[0] * corner_count // len(images)
    signs = [sign for sign in (1, -1) if ((sign * np.arange(size) + images[0]) % size == images).all()]
    permutations = ((sign * np.arange(corner_count) + shift) % corner_count for sign in signs)
    return [build_permutation_matrix(permutation.tolist()) for permutation in permutations]


def generate_subgroup(group: FiniteGroup, indices: Collection[int]) -> FiniteGroup:
    """The subgroup that these elements generate, under a name that a spec could write."""
    generators: list[Matrix] = []
    generated: Collection[Matrix] = group.elements[:1]
    for matrix in (group.elements[index] for index in sorted(indices)):
        if matrix not in generated:
            generators.append(matrix)
            generated = generate_group(Generators("", group.rank, tuple(generators))).index_by_matrix
    for name in LATTICE_GROUPS if group.rank else ():
        for matrices in _list_embeddings(group, lattice_group(name)):
            named = generate_group(Generators(name, group.rank, matrices))
            if set(named.elements) == set(generated):
                return named
    generators = generators or [group.elements[0]]
    if group.rank:
        name = format_call("matrices", np.array(generators).tolist())
        return generate_group(Generators(name, group.rank, tuple(generators)))
    images = np.array(generators).argmax(axis=1).tolist()
    return FiniteGroup.from_permutations(format_call("permutations", images), images)


def format_call(function: str, generators: Sequence[object]) -> str:
    return f"{function}({', '.join(map(str, generators))})"


def list_cosets(group: FiniteGroup, part: FiniteGroup) -> np.ndarray:
    """Return the cosets g H as sorted rows of element indices, ordered by their first elements."""
    members = [group.index_by_matrix[matrix] for matrix in part.elements]
    return np.unique(np.sort(group.products[:, members], axis=1), axis=0)
