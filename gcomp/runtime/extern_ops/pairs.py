"""Finds each edge's reverse. Callers may pass any graph and any vectors, so every pair is verified."""

from typing import Any

import numpy as np
import torch

from gcomp.jit.launcher import get_backend_name
from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.support.torch_internals import has_saved_tensor_hooks, is_plain_eager

# With fewer edges, matching them costs more than pairs save.
MIN_EDGES_PER_THREAD = 1024


def may_pair_edges(senders: PreparedIndex, receivers: PreparedIndex, *sources: Any) -> bool:
    """A traced graph must serve any sizes, so it leaves their test to `match_edges`. Each of `sources`, a
    tensor or an index, must be equal on all nodes."""
    if not senders.index.is_cpu or has_saved_tensor_hooks():
        return False
    if not is_plain_eager():
        return True
    tensors = (x.index if isinstance(x, PreparedIndex) else x for x in sources)
    return _is_worth_matching(senders, receivers) and all(torch.equal(x[1:], x[:-1]) for x in tensors)


def _is_worth_matching(senders: PreparedIndex, receivers: PreparedIndex) -> bool:
    edge_count = senders.index.shape[0]
    is_large = edge_count >= MIN_EDGES_PER_THREAD * torch.get_num_threads()
    is_symmetric = senders.targets == receivers.targets and edge_count % 2 == 0
    return is_large and is_symmetric and get_backend_name(senders.index.device) != "triton"


def count_pairs(edge_count: int) -> int:
    return edge_count // 2


def mark_length(lengths: torch.Tensor, *annotations: Any) -> torch.Tensor:
    return lengths


def match_edges(
    lengths: torch.Tensor, senders: PreparedIndex, receivers: PreparedIndex, pair_count: int
) -> tuple[Any, ...]:
    """Return whether each edge has a reverse with the very same length, and for each pair the sender and the
    receiver of its first edge, that edge, and its reverse. Without pairs, those indices hold zeros."""
    segment_counts = senders.targets, receivers.targets, lengths.shape[0], lengths.shape[0]
    is_candidate = is_plain_eager() and lengths.is_cpu and _is_worth_matching(senders, receivers)
    if not (is_candidate and (edges := _find_pairs(lengths, senders, receivers))):
        shapes = [(pair_count, pair_count, count + 1) for count in segment_counts]
        indices = [PreparedIndex(*map(senders.index.new_zeros, shape)) for shape in shapes]
        return senders.index.new_zeros((), dtype=torch.bool), *indices
    rows = [end.index.index_select(0, edges[0]) for end in (senders, receivers)] + edges
    indices = [prepare_index(index, count, "pairs") for index, count in zip(rows, segment_counts)]
    return senders.index.new_ones((), dtype=torch.bool), *indices


def match_contexts(
    is_paired: torch.Tensor, first: PreparedIndex, second: PreparedIndex, *contexts: torch.Tensor
) -> torch.Tensor:
    """Return `is_paired`, and false unless the edges of each pair have equal rows in all `contexts`."""
    is_equal = is_plain_eager() and is_paired.is_cpu and bool(is_paired)
    for context in contexts:
        is_equal = is_equal and torch.equal(*(context.index_select(0, x.index) for x in (first, second)))
    return is_paired.new_full((), is_equal)


def _find_pairs(
    lengths: torch.Tensor, senders: PreparedIndex, receivers: PreparedIndex
) -> list[torch.Tensor]:
    node_count, sent, received = senders.targets, senders.index.numpy(), receivers.index.numpy()
    if node_count != receivers.targets or lengths.element_size() < 4:
        return []
    bits = lengths.detach().flatten().numpy().view(f"i{lengths.element_size()}")
    # The key has the two nodes, and then as many of the length's last bits as fit. It only proposes the
    # pairs.
    length_bits = max(63 - 2 * node_count.bit_length(), 0)
    ends = np.minimum(sent, received) * node_count + np.maximum(sent, received)
    order = np.argsort(ends << length_bits | bits & np.int64(2**length_bits - 1), kind="stable")
    direction = (sent - received)[order]
    loops = order[direction == 0]
    first = np.concatenate([order[direction < 0], loops[::2]])
    second = np.concatenate([order[direction > 0], loops[1::2]])
    columns = (sent, received), (received, sent), (bits, bits)
    is_paired = all(np.array_equal(a[first], b[second]) for a, b in columns)
    return [torch.from_numpy(first), torch.from_numpy(second)] if is_paired else []
