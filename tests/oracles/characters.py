"""The dimension of the space of equivariant filters, from characters."""

from itertools import product

import numpy as np

ROTATION_90, FLIP = [[0, -1], [1, 0]], [[1, 0], [0, -1]]
ROTATION_60, AXIAL_FLIP = np.array([[0, -1], [1, 1]]), [[1, 0], [-1, -1]]
ABOUT_DEPTH, ABOUT_ROW = [[1, 0, 0], [0, 0, -1], [0, 1, 0]], [[0, 0, 1], [0, 1, 0], [-1, 0, 0]]
GENERATORS = {
    "p1": [np.eye(2)],
    "p2": [-np.eye(2)],
    "pm": [FLIP],
    "pmm": [FLIP, -np.eye(2)],
    "p4": [ROTATION_90],
    "p4m": [ROTATION_90, FLIP],
    "p3": [ROTATION_60 @ ROTATION_60],
    "p6": [ROTATION_60],
    "p6m": [ROTATION_60, AXIAL_FLIP],
    "p432": [ABOUT_DEPTH, ABOUT_ROW],
    "pm3m": [ABOUT_DEPTH, ABOUT_ROW, -np.eye(3)],
    "matrices([[-1]])": [[[-1]]],
    "matrices([[0, 1], [1, 0]])": [[[0, 1], [1, 0]]],
    "matrices([[0, -1], [-1, 0]], [[-1, -1], [1, 0]])": [[[0, -1], [-1, 0]], ROTATION_60 @ ROTATION_60],
    "matrices([[0, 0, 1], [1, 0, 0], [0, 1, 0]])": [[[0, 0, 1], [1, 0, 0], [0, 1, 0]]],
}


def generate_closure(generators):
    elements = [np.eye(len(generators[0]), dtype=int)]
    for element in elements:
        for generator in generators:
            if not _contains(elements, new := element @ np.array(generator, int)):
                elements.append(new)
    return elements


def _contains(matrices, matrix):
    return bool((np.array(matrices) == matrix).all(axis=(1, 2)).any())


def compute_quotient_character(group, subgroup):
    """The cosets that each element fixes."""
    inverses = [np.rint(np.linalg.inv(x)) for x in group]
    fixed_counts = [sum(_contains(subgroup, y @ g @ x) for x, y in zip(group, inverses)) for g in group]
    return np.array(fixed_counts) / len(subgroup)


def list_box_offsets(size, hexagonal):
    offsets = product(*(np.arange(side) - (side - 1) / 2 for side in size))
    return [offset for offset in offsets if not hexagonal or abs(sum(offset)) <= size[0] // 2]


def compute_filter_dimension(group, offsets, source, target):
    """`source` and `target` are characters. Offsets that the group does not keep need regular outputs."""
    if not all(tuple(g @ offset) in offsets for g in group for offset in offsets):
        return round(len(offsets) * source[0] * target[0] / len(group))
    fixed = [sum(tuple(g @ offset) == offset for offset in offsets) for g in group]
    return round(np.mean(fixed * source * target))
