"""Repeated inference as the replay of a CUDA graph, with the edges padded to a fixed capacity."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from gcomp.atoms.arguments import check_vectors, coerce_graph
from gcomp.atoms.inputs import Potential, coerce_inputs
from gcomp.atoms.prediction import DetailedPrediction, Prediction, predict
from gcomp.runtime.graph import Graph
from gcomp.support.torch_internals import pytree

# Capacities are powers of this. A capture is reused until it is half empty.
_CAPACITY_GROWTH = 2 ** (1 / 8)
_TF32_EPSILON = 2.0**-10

# The arguments of `predict` whose shapes do not depend on the edge count, by name
_Tensors = dict[str, torch.Tensor]
_Results = Prediction | DetailedPrediction


class CudaGraphPredictor:
    """Called as `predict` is, but the results are not differentiable. `cutoff` is the model's.

    On a GPU it captures the call, and replays it for as long as only the values of the tensors and the edge
    count change. Padding edges are longer than `cutoff`, so the model must ignore such edges.
    """

    def __init__(self, cutoff: float) -> None:
        if not 0 < cutoff < math.inf:
            raise ValueError(f"cutoff should be a positive length, got {cutoff}")
        self.cutoff = cutoff
        self._capture: _Capture | None = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """A copy starts with no capture."""
        return CudaGraphPredictor, (self.cutoff,)

    @torch.no_grad()
    def __call__(
        self,
        model: Potential,
        species: torch.Tensor,
        vectors: torch.Tensor,
        graph: Graph | torch.Tensor,
        cell: torch.Tensor | None = None,
        *,
        atom_stresses: bool = False,
        **inputs: Any,
    ) -> Any:
        check_vectors(vectors, "vectors")
        graph = coerce_graph(graph, len(species), len(vectors), vectors)
        run = partial(predict, model, atom_stresses=atom_stresses)
        if not (_can_capture(vectors.device) and graph.num_receivers):
            return run(species, vectors, graph, cell, **inputs)
        # The headroom of two edges for each atom also makes the padding check cover every atom.
        min_capacity = graph.num_edges + 2 * graph.num_receivers
        tensors = {"species": species, **coerce_inputs(model, inputs, vectors, graph)}
        tensors |= {} if cell is None else {"cell": cell}
        key = atom_stresses, _compute_key(model, vectors, graph, tensors)
        if not (self._capture and self._capture.accepts(key, graph.num_edges, 2 * min_capacity)):
            self._capture = None  # Release its memory pool first.
            capacity = math.ceil(_CAPACITY_GROWTH ** math.ceil(math.log(min_capacity, _CAPACITY_GROWTH)))
            self._capture = _Capture(
                key, capacity + capacity % 2, self.cutoff, model, run, vectors, graph, tensors
            )
        return self._capture.replay(vectors, graph, tensors)


def _can_capture(device: torch.device) -> bool:
    """Autocast frees its cached copies of the weights on exit, and a replay would still read them."""
    if device.type != "cuda":
        return False
    return not (torch.is_autocast_enabled("cuda") or torch.cuda.is_current_stream_capturing())


def _compute_key(model: Potential, vectors: torch.Tensor, graph: Graph, tensors: _Tensors) -> Hashable:
    """Return what a capture fixes. It reads the weights in place, so only their addresses matter."""
    arguments = [(name, x.shape, x.dtype, x.device) for name, x in (*tensors.items(), ("", vectors[:0]))]
    state: list[int] = []
    if isinstance(model, torch.nn.Module):
        state += [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        state += [module.training for module in model.modules()]
    precision = torch.backends.cuda.matmul.fp32_precision
    return model, graph.num_receivers, graph.num_graphs, precision, *arguments, *state


class _Capture:
    """A CUDA graph of `predict`, with its static inputs and outputs. It also sorts the edges."""

    def __init__(
        self,
        key: Hashable,
        capacity: int,
        cutoff: float,
        model: Potential,
        run_predict: Callable[..., _Results],
        vectors: torch.Tensor,
        graph: Graph,
        tensors: _Tensors,
    ) -> None:
        self.key, self.capacity, device = key, capacity, vectors.device
        expected = run_predict(vectors=vectors, graph=graph, **tensors)
        self.tensors = {name: x.new_empty(x.shape) for name, x in tensors.items()}
        self.vectors = vectors.new_empty(capacity, 3)
        self.batch = None if graph.batch is None else torch.empty_like(graph.batch.index)
        # Self-loops, distributed over the atoms since one program processes the edges of each.
        # They come in opposite pairs, as `reverse` requires, and are sqrt(3) times as long as the cutoff.
        steps = torch.arange(capacity, device=device)
        self.padding = steps // 2 % graph.num_receivers
        self.padding_vectors = (1 - steps % 2 * 2).to(vectors.dtype)[:, None] * cutoff
        self.edge_index = self.padding.new_empty(2, capacity)
        counts = graph.num_nodes, graph.num_receivers

        def run() -> _Results:
            padded = Graph(self.edge_index, *counts, self.batch, graph.num_graphs, non_blocking=True)
            return run_predict(vectors=self.vectors, graph=padded, **self.tensors)

        self._copy_inputs(vectors, graph, tensors)
        _check_padding(model, run(), expected, cutoff)
        self.cuda_graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        with torch.cuda.graph(self.cuda_graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = run()

    def accepts(self, key: Hashable, min_capacity: int, max_capacity: int) -> bool:
        return key == self.key and min_capacity <= self.capacity <= max_capacity

    def replay(self, vectors: torch.Tensor, graph: Graph, tensors: _Tensors) -> _Results:
        self._copy_inputs(vectors, graph, tensors)
        self.cuda_graph.replay()
        return pytree.tree_map_only(torch.Tensor, torch.clone, self.outputs)

    def _copy_inputs(self, vectors: torch.Tensor, graph: Graph, tensors: _Tensors) -> None:
        edge_count = graph.num_edges
        for name, x in tensors.items():
            self.tensors[name].copy_(x)
        self.vectors[:edge_count] = vectors
        self.vectors[edge_count:] = self.padding_vectors[edge_count:]
        self.edge_index[0, :edge_count] = graph.senders.index
        self.edge_index[1, :edge_count] = graph.receivers.index
        self.edge_index[:, edge_count:] = self.padding[edge_count:]
        if self.batch is not None and graph.batch is not None:
            self.batch.copy_(graph.batch.index)


def _check_padding(model: Potential, actual: _Results, expected: _Results, cutoff: float) -> None:
    """Raise ValueError if padding changes a result by more than the order of summation can."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    dtypes = {tensor.dtype for tensor in (expected.forces, *weights) if tensor.is_floating_point()}
    uses_tf32 = torch.float32 in dtypes and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = math.sqrt(max(_TF32_EPSILON * uses_tf32, *(torch.finfo(dtype).eps for dtype in dtypes)))
    for name, result, reference in zip(actual._fields, actual, expected):
        if result is None or reference is None or not reference.isfinite().all():
            continue
        if not (error := (result - reference).abs().max()) <= tolerance * (1 + reference.abs().max()):
            raise ValueError(
                f"edges longer than cutoff={cutoff} change the model's {name} by {error:.2g}, so a CUDA "
                "graph cannot pad with them; the model must neither count such edges nor give them a weight"
            )
