"""A graph whose edges are checked and sorted once, for every layer and every derivative."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch

from gcomp.runtime.checks import check_integers
from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.runtime.refills import check_not_refilled, record_refill
from gcomp.support.torch_internals import pytree


class Graph:
    """The edges from `edge_index[0]` to `edge_index[1]`, in any order. It keeps its own copy of them.

    Senders are below `num_nodes`, and receivers below `num_receivers`, which by default is the same.
    `batch` holds the index of each receiver's graph, for pooling; `num_graphs` defaults to its largest
    entry plus one. With `non_blocking`, the host does not wait for a GPU to check the indices: one that is
    out of range fails a device-side assertion instead of raising `IndexError`.
    """

    senders: PreparedIndex
    receivers: PreparedIndex
    batch: PreparedIndex | None

    def __init__(
        self,
        edge_index: torch.Tensor,
        num_nodes: int,
        num_receivers: int | None = None,
        batch: torch.Tensor | None = None,
        num_graphs: int | None = None,
        *,
        non_blocking: bool = False,
    ) -> None:
        num_nodes = _validate_count(num_nodes, "num_nodes")
        receivers = num_nodes if num_receivers is None else _validate_count(num_receivers, "num_receivers")
        wait = not non_blocking
        self.senders, self.receivers = _prepare_edges(edge_index, num_nodes, receivers, "edge_index", wait)
        if batch is None and num_graphs is not None:
            raise ValueError("num_graphs needs a batch, which says which graph each node belongs to")
        if non_blocking and batch is not None and num_graphs is None:
            raise ValueError("non_blocking=True needs num_graphs, because reading it from batch would block")
        self.batch = None if batch is None else self._prepare_batch(batch, num_graphs, wait)

    @classmethod
    def _of(
        cls, senders: PreparedIndex, receivers: PreparedIndex, batch: PreparedIndex | None = None
    ) -> Graph:
        graph = cls.__new__(cls)
        graph.senders, graph.receivers, graph.batch = senders, receivers, batch
        return graph

    def _prepare_batch(self, batch: torch.Tensor, num_graphs: int | None, wait: bool) -> PreparedIndex:
        check_integers("batch", batch)
        if batch.shape != (self.num_receivers,) or batch.device != self.device:
            raise ValueError(
                f"batch should have the shape [{self.num_receivers}], one entry a receiving node, on "
                f"{self.device}; got {list(batch.shape)} on {batch.device}"
            )
        if num_graphs is None:
            num_graphs = max(int(batch.long().max()), 0) + 1 if batch.numel() else 0
        return prepare_index(batch, _validate_count(num_graphs, "num_graphs"), "batch", wait)

    @property
    def num_nodes(self) -> int:
        return self.senders.targets

    @property
    def num_receivers(self) -> int:
        return self.receivers.targets

    @property
    def num_edges(self) -> int:
        return self.senders.index.shape[0]

    @property
    def num_graphs(self) -> int | None:
        return None if self.batch is None else self.batch.targets

    @property
    def device(self) -> torch.device:
        return self.senders.index.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Graph:
        # Through `torch.device`, so that a dtype is rejected: the indices stay int64.
        device = torch.device(device)
        return _unflatten([tensor.to(device, non_blocking=non_blocking) for tensor in self._tensors()])

    def refill(
        self, edge_index: torch.Tensor, batch: torch.Tensor | None = None, *, non_blocking: bool = False
    ) -> None:
        """Replaces the edges, and the batch if one is given, in the same memory: as CUDA graphs need.

        `num_edges` stays. Fewer edges are followed by padding, whose features the caller must make
        harmless: a vector longer than the cutoff, or weights of zero. `non_blocking` is as in the
        constructor. A backward pass whose forward pass came before the refill raises a `RuntimeError`.
        """
        _check_edge_index(edge_index, "edge_index")
        padding_count = self.num_edges - edge_index.shape[1]
        if padding_count < 0:
            raise ValueError(f"the graph has room for {self.num_edges} edges, got {edge_index.shape[1]}")
        if batch is not None and self.batch is None:
            raise ValueError("the graph was made without a batch, so it has no room for one")
        # Spread over the nodes, since one thread or program handles all the edges of a node.
        steps = torch.arange(padding_count, device=self.device)
        padding = torch.stack([steps % self.num_nodes, steps % self.num_receivers])
        # An asynchronous copy to the host would be read before it is complete.
        is_copy_async = non_blocking and self.device.type != "cpu"
        padded = torch.cat([edge_index.to(self.device, torch.int64, is_copy_async), padding], dim=1)
        refilled = Graph(padded, self.num_nodes, self.num_receivers, non_blocking=non_blocking)
        if batch is not None:
            check_integers("batch", batch)
            batch = batch.to(self.device, non_blocking=is_copy_async)
            refilled.batch = self._prepare_batch(batch, self.num_graphs, wait=not non_blocking)
        for old, new in zip(self._tensors(), refilled._tensors()):
            old.copy_(new)
        record_refill(self.senders.index)

    def _tensors(self) -> list[torch.Tensor]:
        return [*self.senders, *self.receivers, *(self.batch or ())]

    def __repr__(self) -> str:
        return (
            f"Graph(num_edges={self.num_edges}, num_nodes={self.num_nodes}, "
            f"num_receivers={self.num_receivers}, num_graphs={self.num_graphs})"
        )


def as_graph(
    value: Graph | torch.Tensor,
    num_nodes: int | None,
    num_edges: int | None,
    name: str,
    device: torch.device | None = None,
) -> Graph:
    """Return the argument `name` as a graph with these counts and this device. None matches any.

    A bare tensor is checked and sorted here, without waiting for a GPU.
    """
    if isinstance(value, Graph):
        graph = value
        check_not_refilled(graph.senders.index, name)
    else:
        _check_edge_index(value, name)
        if num_nodes is None:
            raise TypeError(f"{name} should be a gcomp.Graph, since no argument gives the number of nodes")
        graph = Graph._of(*_prepare_edges(value, num_nodes, num_nodes, name, wait=False))
    counts = ("nodes", num_nodes, graph.num_nodes), ("edges", num_edges, graph.num_edges)
    for noun, expected, actual in counts:
        if expected is not None and actual != expected:
            raise ValueError(f"{name} should have {expected} {noun}, one a row of features; got {actual}")
    if device is not None and graph.device != device:
        raise ValueError(f"{name} should be on {device}, as the features are; got {graph.device}")
    return graph


def _validate_count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") and not isinstance(value, torch.SymInt):
        raise TypeError(f"{name} should be an integer, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} should be 0 or more, got {value}")
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)  # type: ignore[return-value]


def _check_edge_index(value: Any, name: str) -> None:
    check_integers(name, value)
    if value.dim() != 2 or value.shape[0] != 2:
        raise ValueError(f"{name} should have the shape [2, edges], senders first; got {list(value.shape)}")


def _prepare_edges(
    edge_index: torch.Tensor, senders: int, receivers: int, name: str, wait: bool
) -> tuple[PreparedIndex, PreparedIndex]:
    _check_edge_index(edge_index, name)
    prepared_senders = prepare_index(edge_index[0], senders, f"{name}[0]", wait)
    return prepared_senders, prepare_index(edge_index[1], receivers, f"{name}[1]", wait)


def _flatten_with_keys(graph: Graph) -> tuple[list[Any], None]:
    return [(pytree.SequenceKey(n), tensor) for n, tensor in enumerate(graph._tensors())], None


def _unflatten(tensors: Iterable[torch.Tensor], context: None = None) -> Graph:
    flat, size = list(tensors), len(PreparedIndex._fields)
    return Graph._of(*(PreparedIndex(*flat[start : start + size]) for start in range(0, len(flat), size)))


# They hold only tensors, and kernels trust none of those.
torch.serialization.add_safe_globals([Graph, PreparedIndex])
pytree.register_pytree_node(
    Graph,
    lambda graph: (graph._tensors(), None),
    _unflatten,
    serialized_type_name="gcomp.Graph",
    flatten_with_keys_fn=_flatten_with_keys,
)
