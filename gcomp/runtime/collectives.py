"""Sums over the processes of a distributed run."""

from typing import Any

import torch
import torch.distributed as dist


def has_peers(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def all_reduce(x: torch.Tensor, group: Any) -> torch.Tensor:
    """It has derivatives of any order, which all processes must take together."""
    return _AllReduce.apply(x, group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return all_reduce(grad_output, ctx.group), None
