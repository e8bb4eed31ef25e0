"""Between the owned nodes of a domain and all its nodes."""

import torch

from gcomp.runtime.domain import Domain, GhostExchange, active, append_zero_rows
from gcomp.runtime.index import PreparedIndex, prepare_index


def has_domain() -> bool:
    return active.domain is not None


def get_domain(has_pairs: bool) -> tuple[Domain, int]:
    """Return the active domain and its count of owned nodes."""
    assert active.domain
    active.domain.has_pairs |= has_pairs
    return active.domain, active.domain.owned_count


def select_owned_rows(domain: Domain, x: torch.Tensor) -> torch.Tensor:
    return x[: domain.owned_count]


def restrict_index(domain: Domain, index: PreparedIndex) -> PreparedIndex:
    return prepare_index(index.index[: domain.owned_count], index.targets, "the owned nodes")


def pad_ghost_rows(domain: Domain, x: torch.Tensor) -> torch.Tensor:
    return append_zero_rows(domain, x)


def exchange_ghost_rows(domain: Domain, x: torch.Tensor, is_sent: bool) -> torch.Tensor:
    """Unless `x` `is_sent`, only receivers read it."""
    return GhostExchange.apply(domain, x) if is_sent or domain.is_symmetric else append_zero_rows(domain, x)
