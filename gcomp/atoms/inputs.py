"""A potential's further inputs, such as a total charge, a spin or an external field."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gcomp.runtime.extern_ops.graphs import index_equal_segments
from gcomp.runtime.graph import Graph
from gcomp.runtime.ports import FeatureSpec, TensorSpec

# From species, edge vectors and the graph to one energy for each atom. It may take further inputs by name.
Potential = Callable[..., torch.Tensor]


def list_input_names(model: Potential) -> list[str]:
    """Return the inputs that `model` requires after species, vectors and graph: its attribute `input_names`,
    or else the further parameters that have no default."""
    if hasattr(model, "input_names"):
        return list(model.input_names)
    if ports := _get_ports(model):
        return list(ports)[3:]
    parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())[3:]
    return [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def bind_inputs(model: Potential, inputs: Mapping[str, Any]) -> Potential:
    """Return `model` as a function of species, vectors and graph. See `coerce_inputs` for the values."""
    if not inputs:
        return model

    def run_model(species: torch.Tensor, vectors: torch.Tensor, graph: Graph) -> torch.Tensor:
        tensors = coerce_inputs(model, inputs, vectors, graph)
        if graph.batch is None:  # `broadcast` takes an input to the atoms through the batch.
            graph = Graph._of(
                graph.senders, graph.receivers, index_equal_segments(vectors, 1, graph.num_receivers)
            )
        return model(species, vectors, graph, **tensors)

    return run_model


def coerce_inputs(
    model: Potential, inputs: Mapping[str, Any], vectors: torch.Tensor, graph: Graph
) -> dict[str, torch.Tensor]:
    """Convert numbers, lists and arrays to tensors on the device of `vectors`, and reals to its dtype.

    A number holds for each structure. For a built model, so does one row of the declared type.
    """
    ports, tensors = _get_ports(model), {}
    structure_count = 1 if graph.batch is None else graph.batch.targets
    for name, value in inputs.items():
        if ports and name not in list(ports)[3:]:
            raise TypeError(f"the model has no input {name!r}; its further inputs are {list(ports)[3:]}")
        x, port = _convert_to_tensor(name, value), ports.get(name)
        is_real = x.is_floating_point() or isinstance(port, FeatureSpec)
        x = x.to(vectors.device, vectors.dtype if is_real else x.dtype, non_blocking=not vectors.is_cpu)
        if port:
            row_counts = {"nodes": graph.num_nodes, "edges": graph.num_edges}
            x = _expand_to_port(x, port, row_counts.get(port.text.split()[0], structure_count))
        tensors[name] = x if x.dim() else x.expand(structure_count)
    return tensors


def _get_ports(model: Potential) -> dict[str, TensorSpec]:
    """The parameters of a built model, or none."""
    ports = getattr(model, "inputs", None)
    return ports if isinstance(ports, dict) and all(isinstance(p, TensorSpec) for p in ports.values()) else {}


def _convert_to_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if (array := np.array(value)).dtype.kind not in "biuf":
        raise TypeError(f"the input {name} should be a number, an array or a tensor; got {value!r}")
    return torch.from_numpy(array)


def _expand_to_port(x: torch.Tensor, port: TensorSpec, row_count: int) -> torch.Tensor:
    row_shape = (port.width,) if isinstance(port, FeatureSpec) else ()
    rows = x[..., None] if row_shape == (1,) and x.dim() < 2 else x
    if tuple(rows.shape) not in (row_shape, (1, *row_shape), (row_count, *row_shape)):
        raise ValueError(
            f"{port.name} is `{port.text}`, so it should have the shape {[row_count, *row_shape]}, "
            f"or be one row of that; got {list(x.shape)}"
        )
    return rows.expand(row_count, *row_shape)
