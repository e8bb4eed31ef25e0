"""Access to a model's state, casts, and the functions that the IR itself defines."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from gcomp.support.torch_internals import get_module_attribute, requires_dispatcher


def get_attribute(model: torch.nn.Module, *path: str) -> Any:
    # Tracers follow only `getattr`.
    return reduce(getattr, path, model) if requires_dispatcher() else get_module_attribute(model, path)


def is_training(model: torch.nn.Module) -> bool:
    return model.training


def is_half_precision(x: torch.Tensor) -> bool:
    return x.dtype.itemsize < 4


def upcast_to_float32(x: torch.Tensor) -> torch.Tensor:
    return x.float()


def cast_like(x: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    return x.to(reference.dtype)


def add(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return first + second


def add_in_place(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return first.add_(second)


def stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.detach()


def create_zeros(x: torch.Tensor, row_count: int, width: int) -> torch.Tensor:
    """They depend on `x` in form, so that its gradient is zero and not missing."""
    return x.new_zeros(row_count, width) + x[:0].sum()


def create_ones(reference: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return reference.new_ones(shape)


def multiply_by_zero(x: torch.Tensor) -> torch.Tensor:
    return x * 0


def fill_column(reference: torch.Tensor, row_count: int, factors: Sequence[int]) -> torch.Tensor:
    """Return a column whose entries are the product of `factors`."""
    return reference.new_full((row_count, 1), reduce(lambda a, b: a * b, factors))


def draw_dropout_factors(reference: torch.Tensor, row_count: int, width: int, p: float) -> torch.Tensor:
    return F.dropout(reference.new_ones(()).expand(row_count, width), p)


def draw_sample_factors(reference: torch.Tensor, shape: Sequence[int], p: float) -> torch.Tensor:
    """Return a column for rows with the leading `shape`, with one dropout factor for each first index."""
    factors = F.dropout(reference.new_ones([*shape[:1], *[1] * len(shape[1:])]), p)
    return factors.expand(shape).reshape(-1, 1).contiguous()
