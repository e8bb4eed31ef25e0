"""One domain of a decomposed graph. While it is active, every model exchanges the rows of its ghosts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch


class Transport(Protocol):
    """Both methods change `rows`, `[nodes, width]`, in place. All domains call them in the same order."""

    def fill_ghost_rows(self, rows: torch.Tensor) -> None:
        """Copy each ghost's row from its owner."""

    def accumulate_ghost_rows(self, rows: torch.Tensor) -> None:
        """Add each ghost's row to its owner's."""


class Domain:
    """The first `owned_count` of the nodes are owned, and have all their incoming edges. If the graph
    `is_symmetric`, it also has the reverse of each edge from a ghost; otherwise no ghost is a receiver."""

    def __init__(
        self, owned_count: int, node_count: int, is_symmetric: bool, transport: Transport | None
    ) -> None:
        self.owned_count, self.node_count = owned_count, node_count
        self.is_symmetric, self.transport = is_symmetric, transport
        # Set by a model that can compute once for an edge and its reverse
        self.has_pairs = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Without ghosts and without other domains, models run as they are."""
        is_whole = self.transport is None and self.owned_count == self.node_count
        previous, active.domain = active.domain, None if is_whole else self
        try:
            yield
        finally:
            active.domain = previous


class _ActiveDomain(threading.local):
    domain: Domain | None = None


active = _ActiveDomain()


def append_zero_rows(domain: Domain, owned_rows: torch.Tensor) -> torch.Tensor:
    ghost_rows = owned_rows.new_zeros(domain.node_count - domain.owned_count, *owned_rows.shape[1:])
    return torch.cat([owned_rows, ghost_rows])


class GhostExchange(torch.autograd.Function):
    """From the owned rows to all rows."""

    @staticmethod
    def forward(ctx: Any, domain: Domain, owned_rows: torch.Tensor) -> torch.Tensor:
        ctx.domain, rows = domain, append_zero_rows(domain, owned_rows)
        assert domain.transport, "the domain has no transport for its ghosts"
        domain.transport.fill_ghost_rows(rows)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        rows = gradient.clone(memory_format=torch.contiguous_format)
        ctx.domain.transport.accumulate_ghost_rows(rows)
        return None, rows[: ctx.domain.owned_count]
