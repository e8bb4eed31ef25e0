"""Detects a `Graph.refill` between a checkpointed forward pass and its recomputation.

Autograd checks the version of a saved index. Checkpointing saves none: it calls the model again during the
backward pass, which would differentiate the new edges.
"""

import threading
from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from gcomp.support import torch_internals


class _Refill(NamedTuple):
    """`sequence_number` is that of the next autograd node of the thread that refilled."""

    thread_id: int
    sequence_number: int


_last_refills = WeakTensorKeyDictionary()


def record_refill(index: torch.Tensor) -> None:
    if torch_internals.get_current_node() is None:
        _last_refills[index] = _Refill(threading.get_ident(), torch_internals.get_next_sequence_number())
    else:  # The refill is itself part of a recomputation.
        _last_refills.pop(index, None)


def check_not_refilled(index: torch.Tensor, name: str) -> None:
    """Raises if the running backward node is older than the last refill of `index`."""
    if torch.compiler.is_compiling() or not _last_refills or (refill := _last_refills.get(index)) is None:
        return
    node = torch_internals.get_current_node()
    if node is not None and torch_internals.get_sequence_number(node) < refill.sequence_number:
        raise RuntimeError(
            f"{name} was refilled between a checkpointed forward pass and its backward pass; "
            "call refill after the backward pass, or use a second gcomp.Graph"
        )
    is_recomputation = node is not None and torch.is_grad_enabled()
    if not is_recomputation and threading.get_ident() != refill.thread_id:
        # Each thread numbers its own nodes, so those of this forward pass cannot be compared.
        _last_refills.pop(index, None)
