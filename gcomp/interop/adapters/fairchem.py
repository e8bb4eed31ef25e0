"""fairchem's eSEN and UMA backbones. The host embeds the charge, spin and dataset, routes to its experts and
builds the graph. One program computes the node embedding, from which the host's heads take the results."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from ase.data import chemical_symbols
from fairchem.core.common import gp_utils
from torch import nn

from gcomp.interop.adapter import (
    ChildEntry,
    Random,
    UnsupportedError,
    get_class_path,
    iterate_descendants,
)
from gcomp.interop.modules.compiled import CompiledProgram
from gcomp.interop.modules.convolution import create_graph
from gcomp.interop.modules.esen import EXPERTS, PACKAGE, BackboneTranslator
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import NODES, Feature
from gcomp.interop.operands import Operand
from gcomp.interop.potential import ModuleView, PotentialAdapter
from gcomp.runtime.graph import Graph
from gcomp.runtime.index import prepare_index

_EMBEDDINGS = ("sphere_embedding", "source_embedding", "target_embedding")
_TRANSLATED = (*_EMBEDDINGS, "distance_expansion", "envelope", "edge_degree_embedding", "blocks", "norm")
_BALANCED_RANGES = tuple(f"{name}_channel_{end}" for name in ("charge", "spin") for end in ("start", "end"))
_CONSTANTS = ("cutoff", "num_layers", "lmax", "mmax", *_BALANCED_RANGES)
_ENERGY_HEADS = [f"{PACKAGE}.escn_md.{name}_Head" for name in ("MLP_EFS", "MLP_Energy", "Linear_Energy")]
_HEAD_WRAPPERS = [f"{PACKAGE}.escn_moe.DatasetSpecific{name}Wrapper" for name in ("MoE", "SingleHead")]


class _Data(dict[str, Any]):
    """Stands for an `AtomicData`, whose `get` takes `default` by keyword."""

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, default)


class _Readout(NamedTuple):
    """`expert` is the dataset's, if `head` has one for each. `task`, if any, scales and shifts the energy."""

    dataset: str | None
    head: Any
    expert: int | None
    task: Any


class BackboneAdapter(PotentialAdapter):
    variable_attributes = ("offset", "activation_checkpoint_chunk_size")
    exact_reason = "the radial networks of eSEN are not tabulated"

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        if get_class_path(type(module.backend)) != f"{PACKAGE}.nn.execution_backends.ExecutionBackend":
            raise UnsupportedError(
                "its backend computes with copies of the weights; use execution_mode='general'"
            )
        translator = BackboneTranslator(module)
        output = Feature(translator.translate_backbone(module))
        self.program = CompiledProgram(translator, type(module).__name__, {"node_embedding": output})
        self.constants = [getattr(module, name) for name in _CONSTANTS]
        self.has_experts = any(get_class_path(type(x)) == EXPERTS for x in module.blocks.modules())
        self.set_tables(translator, tabulate, NotImplemented)

    @classmethod
    def list_covered_modules(cls, module: nn.Module) -> list[ChildEntry]:
        return list(iterate_descendants(module, _TRANSLATED))

    def list_operands(self, data_dict: Any) -> list[Operand]:
        return [Operand("pos", data_dict["pos"], (NODES, 3))]

    def find_fallback_reason(self, data_dict: Any) -> str | None:
        if gp_utils.initialized():
            return "graph parallelism exchanges atoms between its layers"
        changed = (
            name for name, value in zip(_CONSTANTS, self.constants) if getattr(self.module, name) != value
        )
        return next((f"{name} was changed after it was translated" for name in changed), None)

    def __call__(self, data_dict: Any) -> dict[str, torch.Tensor]:
        module, data, config = self.module, data_dict, self.module.regress_config
        with torch.enable_grad() if config.forces and not config.direct_forces else nullcontext():
            data["atomic_numbers_full"] = data["atomic_numbers"] = data["atomic_numbers"].long()
            data["batch_full"] = batch = data["batch"]
            systems = module.csd_embedding(data["charge"], data["spin"], data.get("dataset", default=None))
            module.set_MOLE_coefficients(data["atomic_numbers"], batch, systems)
            experts = copy(module.global_mole_tensors) if self.has_experts else None
            for name, is_required in (("pos", config.forces or config.stress), ("cell", config.stress)):
                if is_required and not config.direct_forces and not data[name].requires_grad:
                    data[name].requires_grad_(True)
            edges = module._generate_graph(data)
            module.set_MOLE_sizes(systems.shape[0], batch, edges["edge_index"])
            module.log_MOLE_stats()
            graph = create_graph(edges["edge_index"], batch.shape[0])
            embedding = self._compute_embedding(data, systems, experts, edges["edge_distance_vec"], graph)
            return {"node_embedding": embedding, "batch": batch}

    def _compute_embedding(
        self, data: Any, systems: torch.Tensor, experts: Any, vectors: torch.Tensor, graph: Graph
    ) -> torch.Tensor:
        """`systems` has the embedding of each system, and `experts` the coefficients of its experts."""
        module, numbers, batch = self.module, data["atomic_numbers"], data["batch"]
        features, source, target = (getattr(module, name)(numbers) for name in _EMBEDDINGS)
        system, padding = systems[batch], (0, (module.sph_feature_size - 1) * module.sphere_channels)
        rows = {"features": F.pad(features + system, padding), "system": F.pad(system, padding)}
        rows |= {"source": source, "target": target}
        if "balance" in self.program.argument_shapes:
            counts, charge, spin = (data[name].to(vectors.dtype) for name in ("natoms", "charge", "spin"))
            rows["balance"] = torch.stack([1 / counts, charge, spin - 1], dim=1)[batch]
        coefficients = experts.expert_mixing_coefficients if experts else systems

        def run_program(rows: Any, vectors: Any, graph: Graph, coefficients: Any, batch: Any) -> torch.Tensor:
            sets = Species(coefficients, None, prepare_index(batch, coefficients.shape[0], "batch"))
            output = self.program.run(rows | {"vectors": vectors}, graph, sets)["node_embedding"]
            return output.unflatten(1, (-1, module.sphere_channels))

        if not experts or systems.shape[0] == 1:
            return run_program(rows, vectors, graph, coefficients, batch)
        # Each system has its own merged weights, and so its own call.
        edge_index, outputs = torch.stack([graph.senders.index, graph.receivers.index]), []
        node_order, edge_systems = batch.argsort(stable=True), batch[edge_index[1]]
        node_counts, edge_counts = (
            x.bincount(minlength=len(systems)).tolist() for x in (batch, edge_systems)
        )
        edge_order, positions = edge_systems.argsort(stable=True), node_order.argsort()
        parts = [x[node_order].split(node_counts) for x in rows.values()]
        edge_parts = (
            vectors[edge_order].split(edge_counts),
            positions[edge_index[:, edge_order]].split(edge_counts, 1),
        )
        start = 0
        for count, system_coefficients, system_vectors, index, *values in zip(
            node_counts, coefficients.split(1), *edge_parts, *parts
        ):
            arguments = dict(zip(rows, values)), system_vectors, create_graph(index - start, count)
            outputs.append(run_program(*arguments, system_coefficients, batch.new_zeros(count)))
            start += count
        return torch.cat(outputs)[positions]

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        """`self.module` is a clone, but shares its routing state with the original."""
        module = self.module.eval()
        module.otf_graph, experts = False, copy(getattr(module, "global_mole_tensors", None))
        for child in module.modules():
            if "global_mole_tensors" in vars(child):
                child.global_mole_tensors = experts
        species, vectors, graph, _ = self.draw_structure(random)
        count, one = graph.num_nodes, species.new_ones(1)
        data = _Data(atomic_numbers=species, batch=0 * species, natoms=count * one, charge=one, spin=2 * one)
        data |= {
            "dataset": self.list_heads()[:1],
            "edge_index": torch.stack([graph.senders.index, graph.receivers.index]),
        }
        data |= {
            "pos": vectors.new_zeros(count, 3),
            "cell": torch.eye(3).to(vectors)[None],
            "cell_offsets": vectors,
        }
        return call(data)["node_embedding"]

    def get_cutoff(self) -> float:
        return float(self.module.cutoff)

    def list_elements(self) -> list[str]:
        """A species is an atomic number."""
        return chemical_symbols[: self.module.max_num_elements]

    def list_heads(self) -> list[str]:
        return list(self.module.dataset_mapping) if self.module.use_dataset_embedding else []

    def list_input_names(self) -> list[str]:
        return ["charge", "spin"]

    def select_head(self, host: Any, index: int) -> _Readout:
        host = next((module for module in host.modules() if hasattr(module, "output_heads")), host)
        dataset, readouts = [*self.list_heads(), None][index], []
        tasks = [
            task
            for task in (getattr(host, "_tasks", None) or {}).values()
            if task.property == "energy" and (dataset is None or dataset in task.datasets)
        ]
        for head in getattr(host, "output_heads", {}).values():
            expert = None
            if get_class_path(type(head)) in _HEAD_WRAPPERS:
                if dataset not in head.dataset_names or head.merged_on_dataset not in (None, dataset):
                    continue
                head, expert = head.head, getattr(head, "dataset_name_to_exp", {}).get(dataset)
            if get_class_path(type(head)) in _ENERGY_HEADS:
                readouts.append(_Readout(dataset, head, expert, tasks[0] if tasks else None))
        if len(readouts) != 1 or len(tasks) > 1 or readouts[0].head.reduce != "sum":
            raise UnsupportedError(
                f"it needs one head that sums the atoms' energies, and at most one energy task; it has "
                f"{len(readouts)} energy heads and {len(tasks)} tasks for the dataset {dataset!r}"
            )
        return readouts[0]

    def compute_energies(
        self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: _Readout, **inputs: Any
    ) -> Any:
        if reason := self.find_fallback_reason(None):
            raise RuntimeError(f"the converted potential cannot run: {reason}")
        module, count = self.module, graph.num_graphs or 1
        batch = graph.batch.index if graph.batch else torch.zeros_like(species)
        counts = graph.batch.starts.diff() if graph.batch else species.new_full((1,), species.shape[0])
        data = {name: _coerce_system_input(name, x, count, vectors) for name, x in inputs.items()}
        data |= {"atomic_numbers": species, "batch": batch, "natoms": counts}
        # Experts that the host has merged serve only one composition, charge, spin and dataset.
        module.on_predict_check(SimpleNamespace(**data, dataset=[head.dataset] * count))
        systems = module.csd_embedding(data["charge"], data["spin"], [head.dataset] * count)
        experts = copy(module.global_mole_tensors) if self.has_experts else None
        type(module).set_MOLE_coefficients(
            ModuleView(module, global_mole_tensors=experts), species, batch, systems
        )
        x = self._compute_embedding(data, systems, experts, vectors, graph)[:, 0]
        block = head.head.energy_block
        layers: Any = block if isinstance(block, nn.Sequential) else [block]
        for layer in layers:
            has_experts = get_class_path(type(layer)) == EXPERTS
            x = F.linear(x, layer.weights[head.expert], layer.bias) if has_experts else layer(x)
        if head.task is None:
            return x
        normalizer, references = head.task.normalizer, head.task.element_references
        energies = x[:, 0] * normalizer.rmsd.to(x) + normalizer.mean.to(x) / counts[batch]
        return (
            energies if references is None else energies + references.element_references.to(x.device)[species]
        )


def _coerce_system_input(name: str, value: Any, count: int, vectors: torch.Tensor) -> torch.Tensor:
    """Return a copy with an entry for each of `count` systems, since the host's embedding may write to it."""
    tensor = torch.as_tensor(value).to(vectors).flatten()
    if tensor.shape[0] not in (1, count):
        raise ValueError(
            f"{name} should be one number, or one for each of {count} systems; got {tensor.shape[0]}"
        )
    return tensor.expand(count).clone()
