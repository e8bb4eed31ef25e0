"""Functions of prepared indices."""

import torch
import torch.nn.functional as F

from gcomp.runtime.index import PreparedIndex, check_index_range


def pool_segment_maxima(x: torch.Tensor, index: PreparedIndex) -> torch.Tensor:
    """An empty segment gets zeros."""
    return torch.where(index.starts.diff()[:, None] > 0, _reduce_maxima(x, index), 0)


def find_largest_logits(
    receivers: PreparedIndex, logits: torch.Tensor, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the logarithm of each node's largest term. A softmax does not depend on it."""
    logits = logits.detach()
    if weight is not None:
        # The reciprocal of a subnormal weight would overflow.
        normal = weight.detach().clamp(min=torch.finfo(weight.dtype).tiny)
        logits = torch.where(weight > 0, logits + normal.log(), -torch.inf)
    return _reduce_maxima(logits, receivers)


def _reduce_maxima(x: torch.Tensor, index: PreparedIndex) -> torch.Tensor:
    # The gradient would count a start of zero among the maxima that tie.
    lowest = x.new_full((index.targets, x.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, index.index[:, None].expand_as(x), x, "amax")


def count_segment_rows(reference: torch.Tensor, index: PreparedIndex) -> torch.Tensor:
    """Return a column with the length of each segment, but at least one."""
    return index.starts.diff().clamp(min=1)[:, None].to(reference.dtype)


def index_equal_segments(reference: torch.Tensor, segment_count: int, length: int) -> PreparedIndex:
    order = torch.arange(segment_count * length, device=reference.device)
    numbers = torch.arange(segment_count + 1, device=reference.device)
    return PreparedIndex(numbers[:-1, None].expand(-1, length).flatten(), order, numbers * length)


def embed(index: torch.Tensor, name: str, weight: torch.Tensor) -> torch.Tensor:
    return F.embedding(check_index_range(index, weight.shape[0], name), weight)


def gather_index(index: torch.Tensor, rows: PreparedIndex) -> torch.Tensor:
    return index.index_select(0, rows.index)
