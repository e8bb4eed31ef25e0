"""Runs an operation in the reference interpreter."""

from collections.abc import Sequence

import torch

from gcomp.algebra.operation import Operation
from gcomp.algebra.reference import interpret
from gcomp.jit.launcher import Runner


def get_variant(dtype: torch.dtype, device: torch.device) -> None:
    """One variant serves every dtype and device."""


def prepare(operation: Operation, digest: str, variant: None) -> Runner:
    input_count = len(operation.inputs)

    def run(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        # Copy: storage that is shared with numpy cannot be resized, which FSDP requires.
        inputs = [tensor.to(torch.float64, copy=True).numpy(force=True) for tensor in tensors[:input_count]]
        indices = [tensor.numpy(force=True) for tensor in tensors[input_count::3]]
        outputs = interpret(operation, inputs, indices, sizes)
        return [tensors[0].new_tensor(array).contiguous() for array in outputs]

    return run
