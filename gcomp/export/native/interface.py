"""A model as a function of plain tensors, whose variable extents have names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gcomp.algebra.sampling import get_axis_names
from gcomp.atoms import predict
from gcomp.atoms.inputs import list_input_names
from gcomp.runtime.graph import Graph
from gcomp.runtime.model import Model
from gcomp.runtime.ports import FeatureSpec, IndexSpec
from gcomp.runtime.samples import SampleSizes, draw_sample_inputs, find_sequence_inputs, get_domain

_SIZES = SampleSizes(batch=5, side=32, nodes=23, edges=94)
_ROW_NAMES = {"nodes": "node_count", "edges": "edge_count"}


class Argument(NamedTuple):
    """`size_names` has an entry for each leading axis of `example`, None if its extent is constant. An
    argument without a `name` only carries a size."""

    name: str | None
    description: str
    example: torch.Tensor
    size_names: Sequence[str | None]


class Interface(NamedTuple):
    """`outputs` has the description of each result of `function`, by name."""

    function: Callable[..., Sequence[torch.Tensor]]
    arguments: list[Argument]
    outputs: dict[str, str]
    dtype: torch.dtype
    elements: Sequence[str] = ()
    cutoff: float | None = None


def create_interface(model: torch.nn.Module) -> Interface:
    """Any module that is not built from a spec is taken for a potential."""
    dtype = next(model.parameters(), torch.empty(0)).dtype
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"to_native needs a model in float32 or float64, got {dtype}")
    if not isinstance(model, Model) and (names := list_input_names(model)):
        raise ValueError(
            f"the potential needs {', '.join(names)}; export a module that supplies those inputs"
        )
    if not isinstance(model, Model):
        return _create_potential_interface(model, dtype, [])
    arguments = _list_arguments(model, dtype)
    return (
        _create_potential_interface(model, dtype, arguments)
        if _is_potential(model)
        else _create_model_interface(model, dtype, arguments)
    )


def _is_potential(model: Model) -> bool:
    ports, (result, *others) = list(model.inputs.values()), model.outputs
    if [*map(get_domain, ports[:3])] != ["nodes", "edges", "graph"] or others:
        return False
    is_energy = get_domain(result) == "nodes" and result.width == 1
    return is_energy and isinstance(ports[0], IndexSpec) and ports[1].text in ("edges of 1o", "edges of 1e")


def _list_arguments(model: Model, dtype: torch.dtype) -> list[list[Argument]]:
    """Return the arguments that stand for each input of `model`."""
    groups = []
    pools = bool(model._driver.program.find_calls("prepare_batch"))
    for port, x in zip(model.inputs.values(), draw_sample_inputs(model, _SIZES, dtype)):
        if isinstance(x, Graph):
            groups.append(_list_graph_arguments(x, f"{port.name}_", "node_count", pools))
            continue
        size_names: list[str | None] = [_ROW_NAMES.get(get_domain(port), "batch_size")]
        size_names += ["token_count"] * (port.name in find_sequence_inputs(model))
        if isinstance(port, FeatureSpec) and port.windows:
            size_names += [None, *(f"{port.name}_{axis}" for axis in get_axis_names(len(port.windows)))]
        groups.append([Argument(f"input_{port.name}", port.text, x, size_names)])
    return groups


def _list_graph_arguments(graph: Graph, prefix: str, node_size: str, has_batch: bool) -> list[Argument]:
    arguments = [
        Argument(
            f"{prefix}senders", "the node at which each edge starts", graph.senders.index, ["edge_count"]
        ),
        Argument(f"{prefix}receivers", "the node at which it ends", graph.receivers.index, ["edge_count"]),
        Argument(None, "", torch.empty(graph.num_nodes), [node_size]),
    ]
    if has_batch and graph.batch:
        arguments.append(Argument(f"{prefix}batch", "the graph of each node", graph.batch.index, [node_size]))
        arguments.append(Argument(None, "", torch.empty(graph.batch.targets), ["batch_size"]))
    return arguments


def _create_graph(senders: Any, receivers: Any, nodes: Any, batch: Any = None, graphs: Any = None) -> Graph:
    graph_count = None if graphs is None else graphs.shape[0]
    return Graph(torch.stack([senders, receivers]), nodes.shape[0], None, batch, graph_count)


def _create_model_interface(model: Model, dtype: torch.dtype, groups: list[list[Argument]]) -> Interface:
    def run_model(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        remaining = iter(tensors)
        parts = [[next(remaining) for _ in group] for group in groups]
        results = model(*(_create_graph(*part) if part[1:] else part[0] for part in parts))
        return results if isinstance(results, tuple) else (results,)

    outputs = {f"output_{number}": port.text for number, port in enumerate(model.outputs)}
    return Interface(run_model, [argument for group in groups for argument in group], outputs, dtype)


def _create_potential_interface(model: Any, dtype: torch.dtype, groups: list[list[Argument]]) -> Interface:
    """The further inputs of a built model hold for one structure."""
    further = [
        argument._replace(example=argument.example[:1], size_names=[None])
        if argument.size_names[0] == "batch_size"
        else argument
        for (argument,) in groups[3:]
    ]

    def compute_forces(species: Any, vectors: Any, *tensors: Any) -> Sequence[torch.Tensor]:
        inputs = {str(argument.name).removeprefix("input_"): x for argument, x in zip(further, tensors[3:])}
        # In a unit cell the stress is the derivative in the strain.
        result = predict(model, species, vectors, _create_graph(*tensors[:3]), torch.eye(3), **inputs)
        return result.energy, result.atom_energies, result.forces, -result.stress

    graph = Graph(torch.zeros(2, _SIZES.edges, dtype=torch.int64), _SIZES.nodes)
    vectors = torch.ones(_SIZES.edges, 3, dtype=dtype)
    arguments = [
        Argument(
            "species", "the index of each atom's element", torch.zeros(_SIZES.nodes).long(), ["node_count"]
        ),
        Argument("vectors", "the sender's position minus the receiver's", vectors, ["edge_count"]),
        *_list_graph_arguments(graph, "", "node_count", False),
        *further,
    ]
    outputs = {
        "energy": "the sum of atom_energies",
        "atom_energies": "the energy of each atom",
        "forces": "minus the derivative of energy in the positions",
        "virial": "minus the derivative of energy in a symmetric strain",
    }
    settings = getattr(model, "elements", ()), getattr(model, "cutoff", None)
    return Interface(compute_forces, arguments, outputs, dtype, *(settings if all(settings) else ()))
