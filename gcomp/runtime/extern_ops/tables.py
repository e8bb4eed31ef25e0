"""The fixed knots of a spec's table, and the check of its error."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch

from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.runtime.table_check import check_table_error
from gcomp.support.torch_internals import is_plain_eager


def classify_table_edges(
    paths: Sequence[Sequence[PreparedIndex]], knot_count: int, max_row_count: int
) -> tuple[bool, PreparedIndex]:
    """Return whether knots for each class of edges are no more than the edges and than `max_row_count`, and
    if so the classes. Each of `paths` is a chain of indices from an edge to a species.

    A GPU or a tracer cannot tell which classes occur, so there is then one for each combination of species.
    """
    keys, class_count = torch.zeros_like(paths[0][0].index), prod([path[-1].targets for path in paths])
    if keys.is_cpu and is_plain_eager():
        for path in paths:
            present, keys = _append_key(keys, path).unique(return_inverse=True)
            class_count = len(present)
    elif class_count * knot_count <= max_row_count:
        keys = reduce(_append_key, paths, keys)
    # A traced graph must serve any number of edges, without a guard on it.
    min_edge_count = max(class_count * knot_count, 1) if is_plain_eager() else 1
    if class_count * knot_count > max_row_count or keys.shape[0] < min_edge_count:
        return False, paths[0][0]
    return True, prepare_index(keys, class_count, "the classes of edges")


def _append_key(keys: torch.Tensor, path: Sequence[PreparedIndex]) -> torch.Tensor:
    return keys * path[-1].targets + reduce(lambda rows, step: step.index[rows], path[1:], path[0].index)


def index_knots(classes: PreparedIndex, knot_count: int, stencil: int) -> tuple[Any, ...]:
    """For a table with `knot_count` rows for each class, return an edge of each row's class, the first row
    of each window of the error estimate, and the identity on the rows. Then follow the numbers of stencils,
    rows, windows and rows again."""
    edge_count, row_count = classes.index.shape[0], classes.targets * knot_count
    rows = torch.arange(row_count + 1, device=classes.index.device)
    edges = classes.order[classes.starts[rows[:-1] // knot_count].clamp(max=edge_count - 1)]
    # Window n serves the stencils n and n + 1, so it must stay within the class of those that exist.
    windows = rows[: row_count - stencil]
    first_rows = (windows + 1) // knot_count * knot_count
    windows = windows.clamp(first_rows, first_rows + (knot_count - stencil - 1))
    indices = (
        prepare_index(edges, edge_count, "edges"),
        prepare_index(windows, row_count - stencil, "windows"),
    )
    sizes = row_count - stencil + 1, row_count, row_count - stencil, row_count
    return *indices, PreparedIndex(rows[:-1], rows[:-1], rows), *sizes


def compose_indices(index: PreparedIndex, rows: PreparedIndex) -> PreparedIndex:
    return prepare_index(index.index[rows.index], index.targets, "the knots")


def place_knots(
    lengths: torch.Tensor, knots: int, cutoff: float, stencil: int, classes: PreparedIndex | None = None
) -> tuple[torch.Tensor, torch.Tensor, PreparedIndex]:
    """Return the length at each knot, and each edge's first knot, as a float and as an index.

    At both ends the stencil stays inside `0..cutoff`, where the network is smooth. With `classes`, each
    has knots of its own.
    """
    if lengths.dtype in (torch.float16, torch.bfloat16):
        if not torch.is_autocast_enabled(lengths.device.type):
            raise TypeError(
                f"{lengths.dtype} cannot tell the knots of a table apart; use float32, or autocast"
            )
        lengths = lengths.float()
    samples = torch.linspace(0, cutoff, knots, dtype=lengths.dtype, device=lengths.device)
    # Safely past the cutoff, where the network has the same value without rounding.
    samples[-1:].mul_(2)
    positions = lengths.detach().nan_to_num() * ((knots - 1) / cutoff)
    first = (positions.floor() - (stencil // 2 - 1)).clamp(0, knots - stencil)
    # A power or a logarithm may have no finite gradient at zero, which would reach the weights.
    samples = torch.cat([torch.where((first <= 1).any(), samples[:1], samples[1:2]), samples[1:]])
    rows, class_count = first[:, 0].long(), classes.targets if classes else 1
    rows = rows + classes.index * knots if classes else rows
    index = prepare_index(rows, class_count * knots - stencil + 1, "the knots")
    return samples.repeat(class_count)[:, None], first, index


def check_table(
    squares: torch.Tensor,
    first_knot: PreparedIndex,
    knot_count: int,
    tolerance: float,
    layer: str = "a table",
) -> PreparedIndex:
    """Return `first_knot`, if the estimated error is within `tolerance` at the stencils that it selects."""
    starts = check_table_error(squares, first_knot.starts, knot_count, tolerance, layer)
    return PreparedIndex(first_knot.index, first_knot.order, starts)
