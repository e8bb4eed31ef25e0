"""Lifting and group correlation on p4 and p4m, as the sums that define them (Cohen and Welling, 2016).

    lifting       out(g) = sum over pixels x of   f(x) filter(g^-1 x)
    correlation   out(g) = sum over elements h of f(h) filter(g^-1 h)

An element is a pair (t, M) of a shift and a matrix, which takes x to M x + t. Features are
`[batch, field, element, row, column]`, and filters `[element, row, column, in field, out field]`.
An image has one element.
"""

from itertools import product

import numpy as np
import torch

ROTATION, FLIP = np.array([[0, -1], [1, 0]]), np.array([[1, 0], [0, -1]])
P4 = [np.linalg.matrix_power(ROTATION, k) for k in range(4)]
POINT_GROUPS = {"p4": P4, "p4m": P4 + [rotation @ FLIP for rotation in P4]}


def correlate(name, features, filters, stride=1, padding=0, dilation=1):
    matrices = POINT_GROUPS[name]
    batch, _, elements, height, width = features.shape
    size, radius = filters.shape[1], (filters.shape[1] - 1) / 2
    shape = [(length + 2 * padding - dilation * (size - 1) - 1) // stride + 1 for length in (height, width)]
    outputs = []
    for matrix, *position in product(matrices, *map(range, shape)):
        shift = np.array(position) * stride - padding + radius * dilation
        value = features.new_zeros(batch, filters.shape[-1])
        for pixel in product(range(height), range(width)):
            tap = matrix.T @ (pixel - shift) / dilation + radius
            if not all(t == int(t) and 0 <= t < size for t in tap):
                continue
            for element in range(elements):
                relative = _find_index(matrices, matrix.T @ matrices[element]) if elements > 1 else 0
                value = value + features[:, :, element, *pixel] @ filters[relative, *map(int, tap)]
        outputs.append(value)
    return torch.stack(outputs, dim=-1).reshape(batch, filters.shape[-1], len(matrices), *shape)


def _find_index(matrices, element):
    return [matrix.tolist() for matrix in matrices].index(element.tolist())
