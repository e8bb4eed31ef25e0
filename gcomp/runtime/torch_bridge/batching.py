"""The library of gcomp's ops, and how they run under `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp

LIBRARY = torch.library.Library("gcomp", "FRAGMENT")

Axes = Sequence[int | None]
Tensors = Sequence[torch.Tensor]


def run_batched(
    operation: Operation,
    run: Callable[..., Tensors],
    batch_size: int,
    axes: Axes,
    tensors: Tensors,
    sizes: list[int],
) -> Tensors:
    """Return the outputs of `run(tensors, sizes)`, which computes `operation`, with the batch first."""
    shapes = operation.shapes(sizes)[len(operation.inputs) :]
    if not (isinstance(operation, RowwiseOp) and _can_merge_samples(operation, axes)):
        outputs = run_each_sample(lambda *own: run(list(own), sizes), batch_size, axes, tensors)
        return outputs or [tensors[0].new_zeros(0, *shape) for shape in shapes]
    rows = [
        x if spec.access == "shared" else _move_batch_first(x, axis, batch_size).flatten(0, 1)
        for x, axis, spec in zip(tensors, axes, operation.inputs)
    ]
    return [x.reshape(batch_size, *shape) for x, shape in zip(run(rows, [batch_size * sizes[0]]), shapes)]


def run_each_sample(
    function: Callable[..., Tensors], batch_size: int, axes: Axes, arguments: Sequence[Any]
) -> Tensors:
    def select_sample(number: int) -> list[Any]:
        return [x.select(axis, number) if isinstance(axis, int) else x for x, axis in zip(arguments, axes)]

    return tuple(map(torch.stack, zip(*(function(*select_sample(number)) for number in range(batch_size)))))


def _can_merge_samples(op: RowwiseOp, axes: Axes) -> bool:
    """Whether the samples can simply be more rows."""
    has_shared_samples = any(spec.access != "row" and axis is not None for spec, axis in zip(op.inputs, axes))
    return not op.index_count and not has_shared_samples and all(spec.access == "row" for spec in op.outputs)


def _move_batch_first(x: torch.Tensor, axis: int | None, batch_size: int) -> torch.Tensor:
    return x.expand(batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
