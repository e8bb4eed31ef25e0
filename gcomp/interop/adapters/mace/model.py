"""A whole MACE model as one program."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from ase.data import chemical_symbols

from gcomp.interop.adapter import ChildEntry, Random, iterate_descendants
from gcomp.interop.adapters.mace import blocks, edges, lora
from gcomp.interop.adapters.mace.blocks import HEAD_MASK
from gcomp.interop.adapters.mace.edges import EDGE_MASK
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import CompiledProgram
from gcomp.interop.modules.contraction import CONTRACTION_TOLERANCE
from gcomp.interop.modules.convolution import create_graph
from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.species import find_species
from gcomp.interop.modules.translator import EDGES, NODES, Translator
from gcomp.interop.operands import Operand
from gcomp.interop.potential import GRAPH_KEY, ModuleView, PotentialAdapter
from gcomp.runtime.graph import Graph


class ModelAdapter(PotentialAdapter):
    """The program includes the embeddings and the readouts only if those have translations. The pair
    repulsion is a program of its own, since the host uses its result before the first interaction."""

    tolerance = CONTRACTION_TOLERANCE
    variable_attributes = (
        "avg_num_neighbors",
        "bessel_weights",
        "gaussian_weights",
        *lora.VARIABLE_ATTRIBUTES,
    )
    wrapper_paths = lora.WRAPPERS

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        translator, features = Translator(), []
        if blocks.has_translated_node_embedding(module):
            x = blocks.translate_node_embedding(translator, module.node_embedding)
        else:
            x = translator.read_entry("node_feats", NODES, module.interactions[0].linear_up.irreps_in.dim)
        edge_features = self._translate_edges(translator)
        for block, product in zip(module.interactions, module.products, strict=True):
            hidden = lora.translate_linear(translator, block.linear_up, x)
            messages = blocks.translate_messages(translator, block, hidden, edge_features)
            is_residual = blocks.is_residual(block)
            skip = blocks.translate_skip(translator, block, x if is_residual else messages)
            x = blocks.translate_product(translator, product, messages if is_residual else skip)
            x = translator.add_features(x, skip) if is_residual and product.use_sc else x
            features.append(x)
        outputs = {f"features_{n}": x for n, x in enumerate(features)}
        self.readout_count = len(module.readouts) if blocks.has_translated_readouts(module) else 0
        for n in range(self.readout_count):
            x = features[-1 if self.readout_count == 1 else n]
            outputs[f"readout_{n}"] = blocks.translate_readout(translator, module.readouts[n], x)
        self.program = CompiledProgram(translator, type(module).__name__, outputs)
        has_repulsion = edges.has_translated_repulsion(module)
        self.repulsion = edges.compile_repulsion(module.pair_repulsion_fn) if has_repulsion else None
        cutoff = float(module.radial_embedding.cutoff_fn.r_max)
        self.set_tables(translator, tabulate, lambda: TableBuilder(cutoff, cutoff, has_envelope=True))

    def _translate_edges(self, translator: Translator) -> edges.EdgeFeatures:
        model, vectors = self.module, translator.read_entry(self.vectors_key, EDGES, 3)
        harmonics = e3nn.translate_harmonics(translator, model.spherical_harmonics, vectors)
        if reason := edges.describe_untranslated_embedding(model.radial_embedding):
            self.exact_reason, has_envelope = (
                reason,
                not getattr(model.radial_embedding, "apply_cutoff", True),
            )
            basis, envelope = edges.read_edge_features(translator, model.interactions[0], has_envelope)
        else:
            translator.length = radial.translate_norm(translator, vectors.value)
            basis, envelope = edges.translate_embedding(translator, model, translator.length)
        if envelope or not any(map(blocks.is_nonlinear, model.interactions)):
            return edges.EdgeFeatures(harmonics, basis, envelope)
        # A network with biases is not zero where its basis is.
        mask = translator.read_entry(EDGE_MASK, EDGES, 1).value
        return edges.EdgeFeatures(translator.scale_feature(harmonics, mask), basis, None, mask)

    @classmethod
    def list_covered_modules(cls, module: Any) -> list[ChildEntry]:
        optional = {
            "node_embedding": blocks.has_translated_node_embedding(module),
            "radial_embedding": not edges.describe_untranslated_embedding(module.radial_embedding),
            "pair_repulsion_fn": edges.has_translated_repulsion(module),
            "readouts": blocks.has_translated_readouts(module),
        }
        names = ["spherical_harmonics", "interactions", "products", *filter(optional.get, optional)]
        return list(iterate_descendants(module, names))

    def get_cutoff(self) -> float:
        return float(self.module.r_max)

    def list_elements(self) -> list[str]:
        return [chemical_symbols[number] for number in self.module.atomic_numbers.tolist()]

    def list_heads(self) -> list[str]:
        return list(getattr(self.module, "heads", ()))

    def list_input_names(self) -> list[str]:
        return list(getattr(self.module, "embedding_specs", ()))

    def list_operands(self, data: Any, *args: Any, **kwargs: Any) -> list[Operand]:
        if "lammps_class" in data:
            return []
        return [
            Operand("positions", data["positions"], (NODES, 3)),
            Operand("shifts", data["shifts"], (EDGES, 3)),
            Operand("node_attrs", data["node_attrs"], (NODES, self.program.attribute_count)),
            Operand("edge_index", data["edge_index"], (2, EDGES), is_index=True),
        ]

    def find_fallback_reason(self, data: Any, *args: Any, **kwargs: Any) -> str | None:
        return "LAMMPS exchanges ghost atoms between its layers" if "lammps_class" in data else None

    def run_program(self, arguments: Any, graph: Graph, species: Any) -> dict[str, torch.Tensor]:
        is_ordered = any(map(blocks.is_nonlinear, self.module.interactions))
        has_classes = is_ordered or hasattr(self.module.radial_embedding, "distance_transform")
        if self.tables is None or not has_classes or torch.compiler.is_dynamo_compiling():
            return super().run_program(arguments, graph, species)
        classify = partial(edges.classify_edges, graph, species, is_ordered)
        return self.program.run(
            arguments, graph, species, (self.tables, self.get_lengths(arguments), classify)
        )

    def __call__(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self._create_view(data), data, *args, **kwargs)

    def _embed_nodes(self, node_attrs: torch.Tensor) -> torch.Tensor:
        """The host adds a joint embedding in place, which torch forbids once it has optimised the layer's
        TorchScript."""
        features = self.module.node_embedding(node_attrs)
        return features.clone() if self.list_input_names() else features

    def _create_view(self, data: Any) -> ModuleView:
        """The first interaction runs the program, and each product and readout returns one of its outputs."""
        model, shapes, node_attrs = self.module, self.program.argument_shapes, data["node_attrs"]
        graph = (
            data[GRAPH_KEY] if GRAPH_KEY in data else create_graph(data["edge_index"], node_attrs.shape[0])
        )
        outputs, masks = dict[str, torch.Tensor](), {EDGE_MASK: data.get(EDGE_MASK)}
        if masks[EDGE_MASK] is None and (self.repulsion or EDGE_MASK in shapes):
            masks[EDGE_MASK] = node_attrs.new_ones(graph.num_edges, 1)
        if HEAD_MASK in shapes:
            heads = data["head"][data["batch"]] if "head" in data else torch.zeros_like(data["batch"])
            masks[HEAD_MASK] = edges.encode_one_hot(heads, int(shapes[HEAD_MASK][1]), node_attrs.dtype)

        def run_layers(edge_attrs: Any, **arguments: Any) -> Any:
            arguments |= masks | {self.vectors_key: edge_attrs}
            outputs.update(self.run_program(arguments, graph, find_species(node_attrs)))
            return None, None

        def run_repulsion(lengths: torch.Tensor, *_: Any) -> torch.Tensor:
            numbers = model.atomic_numbers[node_attrs.argmax(1)]
            atoms = edges.describe_atoms(model.pair_repulsion_fn, numbers, lengths.dtype)
            return self.repulsion.run(masks | {"lengths": lengths, "atoms": atoms}, graph)["energy"][:, 0]  # type: ignore[union-attr]

        def skip_module(*args: Any, **kwargs: Any) -> tuple[None, None]:
            return None, None

        def create_getters(name: str, count: int) -> list[Callable[..., torch.Tensor]]:
            return [lambda *args, n=n, **kwargs: outputs[f"{name}_{n}"] for n in range(count)]

        layer_count = len(model.interactions)
        attributes: dict[str, Any] = {
            "node_embedding": self._embed_nodes if "node_feats" in shapes else skip_module,
            "spherical_harmonics": lambda vectors: vectors,
            "interactions": [run_layers] + [skip_module] * (layer_count - 1),
            "products": create_getters("features", layer_count),
            "readouts": create_getters("readout", self.readout_count) or model.readouts,
        }
        if "edge_feats" not in shapes:
            attributes["radial_embedding"] = skip_module
        if self.repulsion:
            attributes["pair_repulsion_fn"] = run_repulsion
        return ModuleView(model, **attributes)

    def _create_data(self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: int) -> Any:
        """MACE's vectors point to the receivers. With all positions at zero, they are the shifts."""
        return {
            "positions": vectors.new_zeros(species.shape[0], 3),
            "shifts": -vectors,
            "node_attrs": edges.encode_one_hot(species, self.program.attribute_count, vectors.dtype),
            "edge_index": torch.stack([graph.senders.index, graph.receivers.index]),
            "cell": vectors.new_zeros(3, 3),
            "charges": vectors.new_zeros(species.shape[0]),
            "batch": torch.zeros_like(species),
            "ptr": torch.arange(2, device=species.device) * species.shape[0],
            "head": species.new_full((1,), head),
            GRAPH_KEY: graph,
        }

    def compute_energies(
        self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: int, **inputs: Any
    ) -> Any:
        model, data = self.module, self._create_data(species, vectors, graph, head)
        if self.repulsion or EDGE_MASK in self.program.argument_shapes:
            lengths = torch.linalg.vector_norm(vectors.detach(), dim=1, keepdim=True)
            data[EDGE_MASK] = (lengths < model.r_max).to(vectors.dtype)
        if not inputs:
            return self(data, compute_force=False)["node_energy"]
        # The host leaves the embedding's readout out of the nodes' energies, so it is evaluated here.
        batch, graph_count = graph.batch.index if graph.batch else data["batch"], graph.num_graphs or 1
        for name, spec in model.embedding_specs.items():
            shape = (graph_count,) if spec["per"] == "graph" else (len(species), spec.get("in_dim", 1))
            value = torch.as_tensor(inputs[name], dtype=vectors.dtype, device=vectors.device)
            if value.numel() != prod(shape):
                raise ValueError(f"{name} should have the shape {list(shape)}; got {list(value.shape)}")
            data[name] = value.reshape(shape)
        embedding = model.joint_embedding(batch, data)
        view = ModuleView(self._create_view(data), joint_embedding=lambda *_: embedding)
        energies = type(model).forward(view, data, compute_force=False)["node_energy"]
        if not hasattr(model, "embedding_readout"):
            return energies
        return (
            energies + model.embedding_readout(model.node_embedding(data["node_attrs"]) + embedding)[:, head]
        )

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        data = self._create_data(*self.draw_structure(random))
        for name, spec in getattr(self.module, "embedding_specs", {}).items():
            shape = (1,) if spec["per"] == "graph" else (len(data["batch"]), spec.get("in_dim", 1))
            data[name] = data["positions"].new_full(shape, -spec.get("offset", 0))
        if call is not self:
            call = partial(
                type(self.module).forward, ModuleView(self.module, node_embedding=self._embed_nodes)
            )
        return call(data, compute_force=False)
