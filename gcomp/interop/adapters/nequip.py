"""NequIP. Its modules pass one dictionary along, and its `edge_index` has the receivers first."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import pi
from operator import itemgetter
from typing import Any, ClassVar

import torch
from nequip.data import AtomicDataDict as keys
from torch import nn

from gcomp.algebra.expression import Expr
from gcomp.interop.adapter import (
    Adapter,
    ChildEntry,
    Random,
    UnsupportedError,
    get_class_path,
    iterate_descendants,
    require_class,
)
from gcomp.interop.adapters.e3nn import TensorProductAdapter
from gcomp.interop.intermediates import guard_intermediate
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import CompiledProgram, compile_node_function
from gcomp.interop.modules.convolution import (
    CHECK_NODE_COUNT,
    create_graph,
    draw_check_arguments,
    translate_convolution,
)
from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.species import Species, find_embedded_species, find_species
from gcomp.interop.modules.translator import EDGES, NODES, Feature, Translator
from gcomp.interop.operands import Operand
from gcomp.interop.potential import SequenceAdapter
from gcomp.nn.base import parse_feature_type
from gcomp.runtime.graph import Graph
from gcomp.support.torch_internals import get_children

_FEATURES, _ATTRIBUTES, _NORM = keys.NODE_FEATURES_KEY, keys.NODE_ATTRS_KEY, keys.FEATURE_NORM_FACTOR_KEY
_TYPE_EMBEDDING = "nequip.nn.embedding.node.NodeTypeEmbed"


def read_mlp(function: Any) -> list[radial.DenseLayer]:
    require_class(function, "nequip.nn.mlp.ScalarMLPFunction")
    if get_class_path(type(function.mlp)) == "nequip.nn.mlp.DeepLinearMLP":
        weights, identity = function.mlp.weights, e3nn.read_activation(None)
        scale = float(function.mlp.alpha) ** (1 / len(weights))
        parts = (radial.ComputedWeight(itemgetter(n), weights) for n in range(len(weights)))
        return [radial.DenseLayer(part, scale, identity) for part in parts]
    require_class(function.mlp, "torch.nn.modules.container.Sequential")
    modules: list[Any] = [*function.mlp, None]
    layers = []
    for linear, activation in zip(modules[::2], modules[1::2], strict=True):
        require_class(linear, "nequip.nn.mlp.ScalarLinearLayer")
        if linear.bias is not None:
            raise UnsupportedError("it holds a ScalarLinearLayer with a bias")
        layers.append(radial.DenseLayer(linear, float(linear.alpha), e3nn.read_activation(activation)))
    return layers


def _translate_harmonics(translator: Translator, module: Any) -> None:
    vectors = translator.read_entry(keys.EDGE_VECTORS_KEY, EDGES, 3)
    translator.entries[module.out_field] = e3nn.translate_harmonics(translator, module.sh, vectors)


def translate_embedding(translator: Translator, module: Any) -> None:
    """The argument is the length over the cutoff, so one table serves all pairs of species."""
    require_class(module.cutoff, "nequip.nn.embedding.cutoffs.PolynomialCutoff")

    def embed_length(length: Expr, frequency: Expr, envelope: Expr) -> Expr:
        return radial.compute_bessel(length, frequency) * envelope / pi

    length = translator.length = translator.read_entry(keys.NORM_LENGTH_KEY, EDGES, 1).value
    compute_envelope = partial(radial.compute_polynomial_envelope, power=module.cutoff.p)
    envelope = translator.map_columns("envelope", compute_envelope, length)
    frequencies = translator.add_weight(module, "bessel_weights")
    basis = translator.map_columns("bessel", embed_length, length, frequencies, envelope)
    translator.entries |= {
        keys.EDGE_CUTOFF_KEY: Feature(envelope),
        module.edge_invariant_field: Feature(basis),
    }


def _translate_factor(translator: Translator, module: Any) -> None:
    if not isinstance(module.factor, int | float):
        raise UnsupportedError(f"the factor of its ApplyFactor is a {type(module.factor).__name__}")
    x = translator.entries[module.in_field]
    scaled = translator.map_columns("factor", lambda value: module.factor * value, x.value)
    translator.entries[module.out_field] = x._replace(value=scaled)


def _translate_messages(translator: Translator, block: Any, x: Feature) -> Feature:
    """Translate the convolution of an `InteractionBlock`, and the linear layer after it."""
    require_class(block.tp_scatter, "nequip.nn._tp_scatter_base.TensorProductScatter")
    require_class(block.avg_num_neighbors_norm, "nequip.nn.norm.AvgNumNeighborsNorm")
    product, network = block.tp_scatter.tp, read_mlp(block.edge_mlp)
    harmonics = translator.read_entry(keys.EDGE_ATTRS_KEY, EDGES, product.irreps_in2.dim)
    basis = translator.read_entry(keys.EDGE_EMBEDDING_KEY, EDGES, block.edge_mlp.dims[0]).value
    messages = translate_convolution(translator, product, network, x, harmonics, basis)
    return e3nn.translate_linear(translator, block.linear_2, messages)


def _translate_layer(translator: Translator, module: Any) -> None:
    require_class(block := module.conv, "nequip.nn.interaction_block.InteractionBlock")
    require_class(block.ghost_exchange, "nequip.nn._ghost_exchange_base.NoOpGhostExchangeModule")
    x = translator.read_entry(_FEATURES, NODES, block.linear_1.irreps_in.dim)
    norm = translator.read_entry(_NORM, NODES, 1).value
    y = translator.scale_feature(e3nn.translate_linear(translator, block.linear_1, x), norm)
    y = _translate_messages(translator, block, y)
    if block.sc is not None:
        y = translator.add_features(y, e3nn.translate_species_linear(translator, block.sc, x))
    y = e3nn.translate_gate(translator, module.equivariant_nonlin, y)
    translator.entries[_FEATURES] = translator.add_features(y, x) if module.resnet else y


def translate_scalar_mlp(translator: Translator, module: Any, rows: str = NODES) -> None:
    layers, x = (
        read_mlp(module.mlp_module),
        translator.read_entry(module.field, rows, module.mlp_module.dims[0]),
    )
    translator.entries[module.out_field] = Feature(radial.translate_dense_layers(translator, layers, x.value))


def _add_edge_geometry(data: Any) -> Any:
    """For one periodic structure. The host's broadcasts and sums over three columns are slow."""
    if keys.CELL_KEY in data and not any(key in data for key in (keys.EDGE_VECTORS_KEY, keys.BATCH_KEY)):
        positions, cell = data[keys.POSITIONS_KEY], data[keys.CELL_KEY].view(3, 3)
        receivers, senders = (
            positions.index_select(0, index) for index in data[keys.EDGE_INDEX_KEY].unbind()
        )
        if positions.dtype == cell.dtype == (shifts := data[keys.EDGE_CELL_SHIFT_KEY]).dtype:
            data[keys.EDGE_VECTORS_KEY] = senders - receivers + shifts @ cell
    if keys.EDGE_VECTORS_KEY in data and keys.EDGE_LENGTH_KEY not in data:
        data[keys.EDGE_LENGTH_KEY] = torch.linalg.vector_norm(
            data[keys.EDGE_VECTORS_KEY], dim=1, keepdim=True
        )
    return data


class GraphNetworkAdapter(SequenceAdapter):
    """For a `SequentialGraphNetwork`, of NequIP or of Allegro."""

    variable_attributes: tuple[str, ...] = ("bessel_weights", "norm_const", "_rmax_recip")
    edge_index_key, vectors_key, attributes_key = keys.EDGE_INDEX_KEY, keys.EDGE_VECTORS_KEY, _ATTRIBUTES
    # The first `AvgNumNeighborsNorm`. It stores its factors in the dictionary, and all later ones use those.
    norm: Any

    @classmethod
    def is_hoisted(cls, children: Sequence[nn.Module], index: int) -> bool:
        """It computes the edge vectors and their lengths, in float64."""
        return get_class_path(type(children[index])) == "nequip.nn.embedding._edge.EdgeLengthNormalizer"

    @classmethod
    def list_covered_modules(cls, module: nn.Module) -> list[ChildEntry]:
        """`list_steps` does a part of the normaliser's work, also if that lies before the span."""
        names, children = list(get_children(module)), list(module.children())
        early = [names[n] for n in range(cls.find_span(module)[0]) if cls.is_hoisted(children, n)]
        return [*super().list_covered_modules(module), *iterate_descendants(module, early)]

    def list_steps(self) -> list[Any]:
        steps = super().list_steps()
        position = next((n for n in range(len(steps)) if self.is_hoisted(steps, n)), None)
        return steps if position is None else [*steps[:position], _add_edge_geometry, *steps[position:]]

    def create_table_builder(self) -> TableBuilder:
        return TableBuilder(1.0, 1.0, has_envelope=True)

    def get_cutoff(self) -> float:
        return next(1 / float(x._rmax_recip.min()) for x in self.module if hasattr(x, "_rmax_recip"))

    def list_elements(self) -> list[str]:
        return next(list(child.type_names) for child in self.module if hasattr(child, "type_names"))

    def get_geometry(self, data: Any, node_count: int, dtype: torch.dtype) -> dict[str, Any]:
        """Return the edge vectors, the normalised lengths and the factors of sums over edges."""
        if _NORM not in data or data[_NORM].shape[0] != node_count:
            factors, types = self.norm.norm_const, data[keys.ATOM_TYPE_KEY].view(-1)
            data[_NORM] = factors.expand(node_count, -1) if self.norm.norm_shortcut else factors[types]
        geometry = {key: data[key].to(dtype) for key in (keys.EDGE_VECTORS_KEY, keys.NORM_LENGTH_KEY)}
        return geometry | {_NORM: data[_NORM]}

    def get_lengths(self, arguments: Mapping[str, Any]) -> torch.Tensor:
        return arguments[keys.NORM_LENGTH_KEY]

    def create_data(self, species: torch.Tensor, vectors: torch.Tensor, head: int) -> dict[str, Any]:
        positions = vectors.new_zeros(species.shape[0], 3)
        return {keys.ATOM_TYPE_KEY: species, keys.POSITIONS_KEY: positions}

    def compute_energies(self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: int) -> Any:
        data = self.run_on_structure(self.list_steps(), species, vectors, graph, head)
        return data[keys.PER_ATOM_ENERGY_KEY]


class ModelAdapter(GraphNetworkAdapter):
    """From the edge vectors to the energy."""

    translations: ClassVar = {
        "nequip.nn.embedding._edge.SphericalHarmonicEdgeAttrs": _translate_harmonics,
        "nequip.nn.embedding._edge.BesselEdgeLengthEncoding": translate_embedding,
        "nequip.nn.misc.ApplyFactor": _translate_factor,
        "nequip.nn.convnetlayer.ConvNetLayer": _translate_layer,
        "nequip.nn.mlp.ScalarMLP": translate_scalar_mlp,
    }

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.type_embeddings = [getattr(module, x).embed_module for x in self._find_type_embedding(module)]
        self.norm = next(x.conv.avg_num_neighbors_norm for x in self.translated if hasattr(x, "conv"))

    @classmethod
    def _find_type_embedding(cls, module: Any) -> list[str]:
        """Return the name of the child before the span, if it embeds the atom types and nothing else."""
        children = list(get_children(module).items())[: cls.find_span(module)[0]][-1:]
        embeddings = [(name, x) for name, x in children if get_class_path(type(x)) == _TYPE_EMBEDDING]
        return [name for name, x in embeddings if not x.do_categorical_graph_field_embed]

    @classmethod
    def list_covered_modules(cls, module: nn.Module) -> list[ChildEntry]:
        embedding = iterate_descendants(module, cls._find_type_embedding(module))
        return [*super().list_covered_modules(module), *embedding]

    def get_species(self, data: Any, attributes: torch.Tensor) -> Species:
        if not self.type_embeddings:
            return find_species(attributes)
        data[_ATTRIBUTES] = guard_intermediate(attributes)
        return find_embedded_species(attributes, data[keys.ATOM_TYPE_KEY], self.type_embeddings[0].weight)

    def find_fallback_reason(self, data: Any) -> str | None:
        if keys.LMP_MLIAP_DATA_KEY in data:
            return "LAMMPS exchanges ghost atoms between its layers"
        return super().find_fallback_reason(data)

    def get_arguments(self, data: Any) -> dict[str, Any]:
        geometry = self.get_geometry(data, data[_FEATURES].shape[0], data[_FEATURES].dtype)
        return {key: data[key] for key in (*self.program.argument_shapes, _ATTRIBUTES)} | geometry


class InteractionAdapter(Adapter):
    """The host's norm, which scales whole rows, and its ghost exchange run between two programs."""

    variable_attributes = ("norm_const",)

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        width, hidden_type = module.linear_1.irreps_in.dim, parse_feature_type(module.linear_1.irreps_out)
        self.linear = compile_node_function(e3nn.translate_linear, module.linear_1, width, keeps_layout=True)
        translator = Translator()
        x = Feature(translator.read_entry(_FEATURES, NODES, hidden_type.dim).value, hidden_type)
        messages = _translate_messages(translator, module, x)
        self.convolution = CompiledProgram(translator, "messages", {"y": messages})
        if module.sc is not None:
            require_class(module.sc, *e3nn.PRODUCTS)
        self.skip = None if module.sc is None else TensorProductAdapter(module.sc, tabulate)

    def list_operands(self, data: Any) -> list[Operand]:
        operands = [
            *self.convolution.list_operands(data, data[keys.EDGE_INDEX_KEY]),
            Operand("norm_const", self.module.avg_num_neighbors_norm.norm_const, (..., 1)),
        ]
        if self.skip:
            width = self.skip.product.irreps_in2.dim
            operands.append(Operand(_ATTRIBUTES, data[_ATTRIBUTES], ("rows", width)))
        return operands

    def __call__(self, data: Any) -> Any:
        module, features = self.module, data[_FEATURES]
        has_ghosts = keys.LMP_MLIAP_DATA_KEY in data
        local_count = module._get_mliap_num_local(data) if has_ghosts else keys.num_nodes(data)

        def select_local(rows: torch.Tensor) -> torch.Tensor:
            return rows[:local_count] if has_ghosts or rows.shape[0] != local_count else rows

        x = features if module.is_first_layer else select_local(features)
        data[_FEATURES] = self.linear.run({"x": x})["y"]
        data = module.avg_num_neighbors_norm(data)
        if not module.is_first_layer:
            data = module.ghost_exchange(data, ghost_included=False)
        graph = create_graph(data[keys.EDGE_INDEX_KEY], data[_FEATURES].shape[0], has_receivers_first=True)
        x = select_local(self.convolution.run(data, graph)["y"])
        x = x + self.skip(select_local(features), select_local(data[_ATTRIBUTES])) if self.skip else x
        data[_FEATURES] = x
        return data

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        data, edge_index = draw_check_arguments(self.convolution, random)
        data[_ATTRIBUTES] = random(CHECK_NODE_COUNT, self.module.irreps_in[_ATTRIBUTES].dim)
        data[keys.POSITIONS_KEY] = data[_FEATURES].new_zeros(CHECK_NODE_COUNT, 3)
        data[keys.ATOM_TYPE_KEY] = edge_index.new_zeros(CHECK_NODE_COUNT)
        return call(data | {keys.EDGE_INDEX_KEY: edge_index})[_FEATURES]
