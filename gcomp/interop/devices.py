"""Separates the devices whose values Python may read from those where a read would synchronise."""

import torch


def is_host_readable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
