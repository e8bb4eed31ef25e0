"""Weights that a node's attributes mix. If those are one-hot, they select the weights instead."""

from typing import Any, NamedTuple

import torch

from gcomp.interop import devices
from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.support.torch_internals import is_plain_eager

# Up to these numbers of attributes, one matrix product for each is faster than a matrix for each node. The
# second is larger because mixing must also compute and store those matrices.
MAX_SELECTED_MATMULS, MAX_MIXED_MATMULS = 4, 8


class Species(NamedTuple):
    """`rows` maps each node to its set of weights. If `attributes` are one-hot, there is a set for each
    species in `present`. Otherwise `present` is None, and there is a set for each row of `attributes`.

    With `embeddings`, the host's attributes are the product of the one-hot `attributes` with those.
    """

    attributes: torch.Tensor
    present: torch.Tensor | None
    rows: PreparedIndex
    embeddings: torch.Tensor | None = None

    @property
    def matmul_count(self) -> int:
        """The number of attributes that get a matrix product each, or 0 if each node reads its matrix."""
        if self.present is None:
            return count_mixed_matmuls(self.attributes.shape[1])
        return len(self.present) if len(self.present) <= MAX_SELECTED_MATMULS else 0

    def select_present(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        if self.present is None or len(self.present) == tensor.shape[axis]:
            return tensor
        return tensor.index_select(axis, self.present)

    def compute_present_weights(self, weight: torch.Tensor, axis: int) -> torch.Tensor:
        """Replace the attributes' `axis` of `weight` by an axis over the species in `present`."""
        if self.embeddings is None:
            return self.select_present(weight, axis)
        # A batch of products reads `weight` once, where `tensordot` would first transpose it.
        blocks = weight.reshape(weight.shape[:axis].numel(), weight.shape[axis], -1)
        products = torch.bmm(self.embeddings.expand(len(blocks), -1, -1), blocks)
        return products.view(*weight.shape[:axis], len(self.embeddings), *weight.shape[axis + 1 :])

    def compute_weight_sets(self, weight: torch.Tensor, axis: int) -> torch.Tensor:
        """Replace the attributes' `axis` of `weight` by a leading axis over the sets."""
        if self.present is None:
            return torch.tensordot(self.attributes, weight, ([1], [axis]))
        return self.compute_present_weights(weight, axis).movedim(axis, 0)


def count_mixed_matmuls(attribute_count: int) -> int:
    return attribute_count if attribute_count <= MAX_MIXED_MATMULS else 0


def find_one_hot_species(attributes: torch.Tensor) -> Species | None:
    """Return None unless `attributes` are one-hot, need no gradient, and are readable in this call."""
    is_readable = is_plain_eager() and devices.is_host_readable(attributes)
    if attributes.requires_grad or not is_readable or not len(attributes):
        return None
    indices = attributes.argmax(1, keepdim=True)
    if not torch.equal(attributes, torch.zeros_like(attributes).scatter_(1, indices, 1)):
        return None
    present, rows = indices[:, 0].unique(return_inverse=True)
    return Species(attributes, present, prepare_index(rows, len(present), "the species"))


def find_species(attributes: torch.Tensor, types: Any = None, table: Any = None) -> Species:
    """`types`, if given, holds the row of `table` that equals each row of `attributes`. By default `table` is
    the identity."""
    if species := find_one_hot_species(attributes):
        return species
    if types is not None and not count_mixed_matmuls(width := attributes.shape[1]):
        table = torch.eye(width, dtype=attributes.dtype, device=attributes.device) if table is None else table
        if not is_plain_eager() or len(table) < len(attributes):
            return Species(table, None, prepare_index(types.view(-1), table.shape[0], "the species"))
    steps = torch.arange(attributes.shape[0] + 1, device=attributes.device)
    return Species(attributes, None, PreparedIndex(steps[:-1], steps[:-1], steps))


def find_embedded_species(attributes: torch.Tensor, types: torch.Tensor, table: torch.Tensor) -> Species:
    """As `find_species`. If `types` are readable, only the rows of `table` that occur mix the weights."""
    if not (is_plain_eager() and devices.is_host_readable(types) and len(types)):
        return find_species(attributes, types, table)
    present, rows = types.view(-1).unique(return_inverse=True)
    one_hot = torch.eye(len(present), dtype=table.dtype, device=table.device)[rows]
    prepared = prepare_index(rows, len(present), "the species")
    return Species(one_hot, present, prepared, table[present])


def create_check_attributes(node_count: int, count: int, example: torch.Tensor) -> torch.Tensor:
    """Return one-hot attributes that alternate between the first and the last of `count` species."""
    return torch.eye(count).to(example)[[-(node % 2) for node in range(node_count)]]
