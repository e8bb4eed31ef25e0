"""Checks and sorts an index array, once, for all the kernels that gather or scatter through it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from gcomp.jit.launcher import Runner
from gcomp.runtime.torch_bridge.batching import LIBRARY, run_each_sample
from gcomp.support import torch_internals
from gcomp.support.torch_internals import has_default_dispatch_keys, requires_dispatcher


class PreparedIndex(NamedTuple):
    """Rows `order[starts[n]:starts[n + 1]]` are those whose `index` is n, in their original order."""

    index: torch.Tensor  # type: ignore[assignment]
    order: torch.Tensor
    starts: torch.Tensor

    @property
    def targets(self) -> int:
        return self.starts.shape[0] - 1


def check_index_range(index: torch.Tensor, targets: int, name: str, wait: bool = False) -> torch.Tensor:
    """Return an int64 copy in `0..targets-1`. On a GPU an error is a device assertion, unless `wait`."""
    if requires_dispatcher() or not has_default_dispatch_keys(index):
        return torch.ops.gcomp.checked_index(index, targets, name, wait)
    return _check_range(index, targets, name, wait)


def prepare_index(index: torch.Tensor, targets: int, name: str, wait: bool = False) -> PreparedIndex:
    if not requires_dispatcher() and has_default_dispatch_keys(index) and _can_counting_sort(index, targets):
        *prepared, error_count = _run_counting_sort(index, targets)
        if not error_count.item():
            return PreparedIndex(*prepared)
    index = check_index_range(index, targets, name, wait)
    return PreparedIndex(index, *torch.ops.gcomp.sorted_index(index, targets))


def _can_counting_sort(index: torch.Tensor, targets: int) -> bool:
    return index.is_cpu and index.dim() == 1 and targets > 0


def _run_counting_sort(index: torch.Tensor, targets: int) -> Sequence[torch.Tensor]:
    return _compile_counting_sort()([index.long().contiguous()], [index.shape[0], targets])


@cache
def _compile_counting_sort() -> Runner:
    """Many times faster than torch's sort."""
    # Imported lazily, so that a process with no index on a CPU does not load that back end.
    from gcomp.jit.llvm_runner import compile_module
    from gcomp.schedule.cpu.sorting import build_counting_sort

    return compile_module("index", "counting sort", torch.float32, lambda _: build_counting_sort("index"))


def sort_index(index: torch.Tensor, targets: int) -> tuple[torch.Tensor, torch.Tensor]:
    if _can_counting_sort(index, targets):
        _, order, starts, _ = _run_counting_sort(index, targets)
        return order, starts
    ordered, positions = torch.sort(index, stable=True)
    return positions, torch.searchsorted(ordered, torch.arange(targets + 1, device=index.device))


def _check_range(index: torch.Tensor, targets: int, name: str, wait: bool) -> torch.Tensor:
    copy = index.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    if copy.numel() == 0:
        return copy
    low, high = torch.aminmax(copy)
    if not (wait or copy.is_cpu):
        is_in_range = (low >= 0) & (high < targets)
        torch_internals.assert_async(is_in_range, f"{name} holds an index that is out of range")
    elif low.item() < 0 or high.item() >= targets:
        position = int(((copy < 0) | (copy >= targets)).flatten().nonzero()[0])
        raise IndexError(
            f"{name} holds {int(copy.flatten()[position])} at position {position}, "
            f"but must be at least 0 and below {targets}"
        )
    return copy


def define_op(schema: str, function: Callable, fake: Callable, vmap_rule: Callable) -> None:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gcomp::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"gcomp::{name}", vmap_rule, lib=LIBRARY)


# Ops, so that the check and the sort survive tracing.
define_op(
    "checked_index(Tensor index, SymInt targets, str name, bool wait) -> Tensor",
    _check_range,
    fake=lambda index, *_: index.new_empty(index.shape, dtype=torch.int64),
    vmap_rule=lambda info, axes, *args: (check_index_range(*args), axes[0]),
)
define_op(
    "sorted_index(Tensor index, SymInt targets) -> (Tensor, Tensor)",
    sort_index,
    fake=lambda index, targets: (torch.empty_like(index), index.new_empty(targets + 1)),
    vmap_rule=lambda info, axes, *args: (
        run_each_sample(torch.ops.gcomp.sorted_index, info.batch_size, axes, args),
        (0, 0),
    ),
)
