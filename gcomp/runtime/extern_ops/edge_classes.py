"""Groups edges by length on the device, with static shapes and no synchronization."""

import torch

from gcomp.jit.launcher import get_backend_name
from gcomp.runtime.index import PreparedIndex, define_op

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}

# In torch 2.11, `view(dtype)` has no batching rule.
define_op(
    "copy_bits(Tensor x) -> Tensor",
    lambda x: x.view(_INTEGER_DTYPES[x.element_size()]).clone(),
    fake=lambda x: torch.empty_like(x, dtype=_INTEGER_DTYPES[x.element_size()]),
    vmap_rule=lambda info, axes, x: (torch.ops.gcomp.copy_bits(x), axes[0]),
)


def may_classify_edges(senders: PreparedIndex) -> bool:
    return get_backend_name(senders.index.device) == "triton"


def classify_edges(lengths: torch.Tensor, *contexts: torch.Tensor) -> PreparedIndex:
    """Return an index whose entries are equal only where `lengths` have equal bits, and `contexts` equal
    rows. It has as many segments as edges, and the empty ones come last."""
    bits, order = torch.ops.gcomp.copy_bits(lengths.detach().flatten()).sort(stable=True)
    is_new = bits != torch.cat([bits[:1], bits[:-1]])
    for rows in (context.detach()[order] for context in contexts):
        is_new = torch.cat([is_new[:1], is_new[1:] | (rows[1:] != rows[:-1]).any(1)])
    classes = is_new.cumsum(0)
    starts = torch.searchsorted(classes, torch.arange(classes.shape[0] + 1, device=classes.device))
    return PreparedIndex(classes.scatter(0, order, classes), order, starts)
