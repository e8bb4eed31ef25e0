"""The bound on GPU workspaces, and the radial weights that a forward pass saves for its backward pass."""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from gcomp.support.forking import create_fork_safe_lock
from gcomp.support.limits import WORKSPACE_BYTES

_LIMIT_VARIABLE = "GCOMP_WORKSPACE_BYTES"


class ProjectionKey(NamedTuple):
    """Identifies a saved product by its operands' indices among the saved tensors, and by its layout."""

    rows: int
    matrix: int
    layout: str


class _Projection(NamedTuple):
    rows: torch.Tensor
    matrix: torch.Tensor
    layout: str
    product: torch.Tensor


class _Scope(threading.local):
    """`available` holds what a backward pass has restored, and `collected` what a forward pass will save."""

    available: Sequence[_Projection] = ()
    collected: list[_Projection] | None = None


_scope = _Scope()
# The storage of each saved product, while an autograd graph holds it.
_saved_storages: list[weakref.ref[torch.UntypedStorage]] = []
_lock = create_fork_safe_lock()


def get_workspace_limit() -> int:
    """Return the maximum bytes for one call's workspaces, and for all saved weights on a device."""
    text = os.environ.get(_LIMIT_VARIABLE) or str(WORKSPACE_BYTES)
    if not text.isdecimal():
        raise ValueError(f"{_LIMIT_VARIABLE} must be a number of bytes, such as 1073741824; got {text!r}")
    return int(text)


def reuse_projection(
    workspace: torch.Tensor, rows: torch.Tensor, matrix: torch.Tensor, layout: str
) -> tuple[torch.Tensor, int]:
    """Called by launchers. Return the saved product of `rows` and `matrix` and 1, or else `workspace` and 0.

    The launcher then fills `workspace`. The same kernels read either, so the results have the same bits.
    """
    for saved in _scope.available:
        if saved.layout == layout and _is_alias(saved.rows, rows) and _is_alias(saved.matrix, matrix):
            if _scope.collected is not None:
                _scope.collected.append(saved)
            return saved.product, 1
    if _scope.collected is not None and len(workspace) == len(rows) and _reserve_saved_bytes(workspace):
        _scope.collected.append(_Projection(rows, matrix, layout, workspace))
    return workspace, 0


@contextmanager
def collect_projections(is_enabled: bool = True) -> Iterator[list[_Projection]]:
    """Yield a list that receives the products which launchers compute in one chunk, up to the limit.

    Disable it around launches whose results are discarded, and whose workspaces may be incorrect.
    """
    collected: list[_Projection] = []
    outer, _scope.collected = _scope.collected, collected if is_enabled else None
    try:
        yield collected
    finally:
        _scope.collected = outer


def select_projections(
    collected: Sequence[_Projection], saved_tensors: Sequence[torch.Tensor]
) -> dict[ProjectionKey, torch.Tensor]:
    """Keep the products whose operands are saved. Autograd's version check on those then covers them."""
    selected = {}
    for *operands, layout, product in collected:
        positions = [next((n for n, t in enumerate(saved_tensors) if _is_alias(t, x)), -1) for x in operands]
        if min(positions) >= 0:
            selected[ProjectionKey(positions[0], positions[1], layout)] = product
    return selected


@contextmanager
def restore_projections(
    keys: Sequence[ProjectionKey], saved_tensors: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Make products available to launchers: they are the last of `saved_tensors`, one for each key."""
    outer, products = _scope.available, saved_tensors[len(saved_tensors) - len(keys) :]
    _scope.available = [
        _Projection(saved_tensors[key.rows], saved_tensors[key.matrix], key.layout, product)
        for key, product in zip(keys, products)
    ]
    del saved_tensors, products
    try:
        yield
    finally:
        _scope.available = outer


def _is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape and first.is_contiguous()


def _reserve_saved_bytes(product: torch.Tensor) -> bool:
    """Count `product` among the saved ones if it fits the limit together with them."""
    with _lock:
        alive = [storage for reference in _saved_storages if (storage := reference()) is not None]
        used_bytes = sum(storage.nbytes() for storage in alive if storage.device == product.device)
        fits = used_bytes + product.nbytes <= get_workspace_limit()
        _saved_storages[:] = map(weakref.ref, alive + [product.untyped_storage()] * fits)
    return fits
