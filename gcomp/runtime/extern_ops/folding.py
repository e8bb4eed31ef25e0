"""What programs need to compute on their weights alone."""

from math import prod

import torch

from gcomp.support.torch_internals import is_plain_eager

# A GPU does about this many times the work of a CPU while it launches a kernel.
_GPU_ROW_FACTOR = 64


def create_identity(reference: torch.Tensor, size: int) -> torch.Tensor:
    return torch.eye(size, dtype=reference.dtype, device=reference.device)


def has_many_rows(reference: torch.Tensor, row_count: int, min_row_count: int) -> bool:
    """False in a traced graph, which must serve any `row_count` without a guard on it."""
    return is_plain_eager() and row_count >= min_row_count * (1 if reference.is_cpu else _GPU_ROW_FACTOR)


def view_weights(weights: torch.Tensor, offset: int, shape: tuple[int, ...]) -> torch.Tensor:
    """The gradient of a slice is a copy, so all `weights` are taken without one."""
    count = prod(shape)
    return (weights if count == weights.shape[0] else weights[offset : offset + count]).view(shape)
