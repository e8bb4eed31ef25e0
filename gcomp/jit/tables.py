"""Constant tables that kernels read."""

from collections.abc import Sequence
from functools import partial

import torch

from gcomp.jit.capture import run_outside_capture


def upload_constant(contents: Sequence[object], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that may outlive the call, also if that is being captured."""
    create = partial(torch.tensor, contents, dtype=dtype, device=device)
    return run_outside_capture(create, device) if device.type == "cuda" else create()


class Table:
    """Copied to each device once, so that later calls do not wait for the host."""

    def __init__(self, contents: tuple[float, ...], dtype: torch.dtype) -> None:
        self._contents, self._dtype = contents, dtype
        self._copies: dict[torch.device, torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        if (tensor := self._copies.get(device)) is None:
            tensor = upload_constant(self._contents, self._dtype, device)
            # The first copy stays, since a graph may have captured its address.
            tensor = self._copies.setdefault(device, tensor)
        return tensor
