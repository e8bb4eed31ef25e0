"""The span of planar steerable filters, from averages of ring harmonics over the group."""

import numpy as np
import torch


def build_rotation(angle, flip=False):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) @ np.diag(
        [1, (-1) ** flip]
    )


def _build_action(kind, count, has_flips, turn, flip):
    """`kind` is a frequency, or `regular`, where r^k m^f has the index `f * count + k`."""
    if kind != "regular":
        return build_rotation(kind * 2 * np.pi * turn / count, flip) if kind else np.ones((1, 1))
    images = [
        (f ^ flip) * count + (turn + (-k if flip else k)) % count
        for f in range(1 + has_flips)
        for k in range(count)
    ]
    return np.eye(len(images))[:, images]


def average_filters(count, has_flips, source, target, size, rings):
    """Return spanning filters, flattened from `[target, source, tap]`. A ring is (radius, sigma, cutoff)."""
    offsets = np.indices((size, size)).reshape(2, -1) - (size - 1) / 2
    total = 0
    for turn, flip in np.ndindex(count, 1 + has_flips):
        row, column = build_rotation(2 * np.pi * turn / count, flip) @ offsets
        distance, angle = np.hypot(row, column), np.arctan2(column, row)
        samples = [
            np.exp(-((distance - radius) ** 2) / (2 * sigma**2))
            * wave(k * angle)
            * ((distance > 0) | (k == 0))
            for radius, sigma, cutoff in rings
            for k in range(cutoff + 1)
            for wave in (np.cos, np.sin)
        ]
        actions = (_build_action(kind, count, has_flips, turn, flip) for kind in (target, source))
        total = total + np.einsum("at,bs,hp->abhtsp", *actions, np.array(samples))
    return total.reshape(np.prod(total.shape[:3]), -1)


def assert_same_span(first, second, tolerance=1e-9):
    """The rows of both arrays span one space. Returns its dimension."""

    def compute_rank(rows):
        values = np.linalg.svd(rows, compute_uv=False)
        return int((values > tolerance * values[0]).sum())

    first, second = (np.reshape(rows, (len(rows), -1)) / np.abs(rows).max() for rows in (first, second))
    ranks = [compute_rank(rows) for rows in (first, second, np.concatenate([first, second]))]
    assert ranks[0] == ranks[1] == ranks[2] > 0, ranks
    return ranks[0]


@torch.no_grad()
def read_basis_filters(model, size, rank=2):
    """Return `[weight, target, source, tap]` for a model of one unpadded `conv` between two single fields."""
    (weight,), (port,) = model.parameters(), model.inputs.values()
    impulses = torch.eye(port.width * size**rank, dtype=weight.dtype).view(-1, port.width, *[size] * rank)
    filters = []
    for coefficients in torch.eye(len(weight)):
        weight.copy_(coefficients.view(weight.shape))
        filters.append(model(impulses).flatten(1).T.unflatten(1, (port.width, -1)))
    return torch.stack(filters).numpy()
