"""The parts of `batch_norm` that depend on its module: its mode, its process group, its running
statistics."""

from typing import Any

import torch

from gcomp.runtime.collectives import all_reduce, has_peers


def uses_batch_statistics(layer: Any) -> bool:
    """`torch.func.replace_all_batch_norm_modules_` removes the running statistics."""
    return layer.training or layer.running_var is None


def is_synchronized(layer: Any) -> bool:
    return layer.is_synchronized and layer.training and has_peers(layer.process_group)


def count_batch_rows(reference: torch.Tensor, row_count: int, min_row_count: int) -> torch.Tensor:
    return _check_row_count(reference.new_full((1,), row_count), row_count, min_row_count)


def reduce_totals(
    layer: Any, totals: torch.Tensor, row_count: int, min_row_count: int
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return `totals` and `row_count` summed over the processes, and an integer that is zero if that sum
    is."""
    local = torch.cat([totals, totals.new_full((1,), row_count)])
    totals, count = all_reduce(local, layer.process_group).split([totals.shape[0], 1])
    row_count = int(count) if row_count < min_row_count else row_count
    return totals, _check_row_count(count, row_count, min_row_count), row_count


def _check_row_count(count: torch.Tensor, row_count: int, min_row_count: int) -> torch.Tensor:
    if row_count == 0:
        return count + 2  # so that count / (count - 1) and its gradient are finite
    if row_count < min_row_count:
        raise ValueError("batch_norm needs more than one value of each field in training, got one")
    return count


def reduce_moments(layer: Any, moments: torch.Tensor) -> torch.Tensor:
    return all_reduce(moments, layer.process_group)


def get_running_statistic(layer: Any, name: str) -> torch.Tensor:
    """In float32 at least. A gradient needs its present value, which the next training step changes."""
    statistic = getattr(layer, name)
    return statistic.to(torch.promote_types(statistic.dtype, torch.float32), copy=torch.is_grad_enabled())


def update_running_statistics(layer: Any, statistics: torch.Tensor, row_count: int) -> None:
    if not (layer.training and layer.track_running_stats) or row_count == 0:
        return
    momentum, means, variances = layer.momentum, layer.running_mean, layer.running_var
    if momentum is None:
        layer.batches_averaged += 1
        momentum = 1 / layer.batches_averaged
    parts = statistics.detach().to(variances.dtype).split_with_sizes([means.shape[0], variances.shape[0]])
    means.lerp_(parts[0], momentum)
    variances.lerp_(parts[1], momentum)
