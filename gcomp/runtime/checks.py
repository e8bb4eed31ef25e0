"""Validation of tensor arguments. `name` and `reference_name` are the names that an error shows."""

from typing import Any

import torch

# A string matches any size, and a leading `...` any number of axes.
Shape = tuple[int | str, ...]

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_feature(
    name: str, x: Any, shape: Shape, reference: torch.Tensor, reference_name: str = "x"
) -> None:
    """Require a floating-point tensor of `shape`, with the device and the dtype of `reference`."""
    check_tensor(name, x, reference, reference_name)
    check_shape(name, x, shape)
    check_dtype(name, x, reference, reference_name)


def check_tensor(name: str, x: Any, reference: torch.Tensor, reference_name: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} should be a tensor, got {type(x).__name__}")
    if x.device != reference.device:
        raise ValueError(f"{name} should be on {reference.device}, as {reference_name} is; got {x.device}")


def check_integers(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} should be a tensor of integers, got {type(x).__name__}")
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} should hold integers, got {x.dtype}")


def check_shape(name: str, x: torch.Tensor, shape: Shape) -> None:
    has_batch = isinstance(shape[0], str) and shape[0] == "..."
    trailing = shape[1:] if has_batch else shape
    batch_rank = x.dim() - len(trailing)
    has_rank = batch_rank >= 0 if has_batch else batch_rank == 0
    if not has_rank or any(not isinstance(a, str) and a != b for a, b in zip(trailing, x.shape[batch_rank:])):
        raise ValueError(f"{name} should have the shape [{', '.join(map(str, shape))}], got {list(x.shape)}")


def check_dtype(name: str, x: torch.Tensor, reference: torch.Tensor, reference_name: str) -> None:
    """Under autocast, float32 and the half types may be mixed."""
    if x.dtype != torch.float64 and x.dtype not in _AUTOCAST_DTYPES:
        raise TypeError(f"{name} should hold floating-point numbers, got {x.dtype}")
    if x.dtype != reference.dtype:
        is_autocast = x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
        if not (is_autocast and x.dtype in _AUTOCAST_DTYPES and reference.dtype in _AUTOCAST_DTYPES):
            raise TypeError(f"{name} should be {reference.dtype}, as {reference_name} is; got {x.dtype}")
