"""Functions of wide rows, for which torch's kernels are as fast as generated ones."""

import torch


def softmax_rows(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)
