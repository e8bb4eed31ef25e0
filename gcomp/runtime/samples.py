"""Random arguments for a model."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from gcomp.program.ir import is_call
from gcomp.runtime.graph import Graph
from gcomp.runtime.model import Model
from gcomp.runtime.ports import FeatureSpec, IndexSpec, TensorSpec

_MAX_SIDE_INCREASE = 4096


class SampleSizes(NamedTuple):
    """The sizes of sample inputs. A grid has the smallest valid side that is at least `side`.

    A sequence has `side` tokens.
    """

    batch: int = 64
    side: int = 32
    nodes: int = 3_000
    edges: int = 120_000


def draw_sample_inputs(model: Model, sizes: SampleSizes, dtype: torch.dtype = torch.float32) -> list[Any]:
    """Return random arguments for `model`, on torch's default device. For `reverse`, edges come in pairs."""
    has_pairs, sequences = model._driver.program.find_calls("find_reverse_edges"), find_sequence_inputs(model)
    sizes, ports = sizes._replace(edges=sizes.edges // (2 if has_pairs else 1)), model.inputs.values()
    arguments = [_sample_argument(port, sizes, dtype, port.name in sequences) for port in ports]
    return list(map(_append_reverse_edges, ports, arguments)) if has_pairs else arguments


def find_sequence_inputs(model: Model) -> set[str]:
    """Return the names of the plain arguments that need a token axis after the batch axis, because
    `attention` or `broadcast` compares their batch shape with that of a grid or of per-sample rows."""
    program, sequences, ties = model._driver.program, set[Any](), list[set[Any]]()
    plain = {name for name, port in model.inputs.items() if not getattr(port, "windows", ())}
    for call in program.find_calls("check_same_size"):
        kind, *names = call.arguments[-5:-2]
        has_tokens = (is_call(program.producers.get(x), "get_batch_shape") for x in call.arguments[-2:])
        members = plain.intersection(compress(names, has_tokens) if kind == "batch" else names)
        if kind == "batch" and len(members) == 1:
            sequences |= members
        elif kind in ("batch", "rows"):
            ties.append(members)
    for _ in ties:
        sequences = sequences.union(*(tie for tie in ties if tie & sequences))
    return sequences


def _append_reverse_edges(port: TensorSpec, x: Any) -> Any:
    if isinstance(x, Graph) and x.batch:
        edges = torch.stack([x.senders.index, x.receivers.index])
        return Graph(torch.cat([edges, edges.flip(0)], 1), x.num_nodes, None, x.batch.index, x.num_graphs)
    return torch.cat([x, -x if isinstance(port, FeatureSpec) else x]) if get_domain(port) == "edges" else x


def select_differentiated_inputs(model: Model, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Return the edge features, whose gradients give forces, or all features if there are none."""
    ports = zip(model.inputs.values(), arguments)
    features = [(port, x) for port, x in ports if isinstance(port, FeatureSpec)]
    on_edges = [(port, x) for port, x in features if get_domain(port) == "edges"]
    return [x for _, x in on_edges or features]


def get_domain(port: TensorSpec) -> str:
    return port.text.split()[0]


def _sample_argument(port: TensorSpec, sizes: SampleSizes, dtype: torch.dtype, is_sequence: bool) -> Any:
    row_count = {"nodes": sizes.nodes, "edges": sizes.edges}.get(get_domain(port), sizes.batch)
    rows = (row_count, sizes.side) if is_sequence else (row_count,)
    if isinstance(port, IndexSpec):
        return torch.randint(port.count, rows)
    if not isinstance(port, FeatureSpec):
        edges = torch.randint(sizes.nodes, (2, sizes.edges))
        batch = torch.arange(sizes.nodes) * sizes.batch // sizes.nodes
        return Graph(edges, sizes.nodes, batch=batch, num_graphs=sizes.batch)
    sides = range(sizes.side | port.hexagonal, sizes.side + _MAX_SIDE_INCREASE, 1 + port.hexagonal)
    valid_sides = ((n for n in sides if all(w.fits(n) for w in axis)) for axis in port.windows)
    shape = (next(candidates, sizes.side) for candidates in valid_sides)
    x = torch.randn(*rows, port.width, *(port.shapes[0] if port.shapes else shape), dtype=dtype)
    # Vary the edge lengths, so that some are within any likely cutoff.
    return x * torch.rand(row_count, 1, dtype=dtype) if get_domain(port) == "edges" else x
