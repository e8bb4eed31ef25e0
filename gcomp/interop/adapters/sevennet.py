"""SevenNet. Its modules pass one dictionary along, and its `edge_index` has the receivers first."""

from collections.abc import Callable, Sequence
from math import pi
from typing import Any, ClassVar

import torch
from ase.data import chemical_symbols
from sevenn import _keys as keys
from torch import nn

from gcomp.algebra.expression import Expr, if_at_most
from gcomp.interop.adapter import Adapter, Random, UnsupportedError, get_class_path, require_class
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import CompiledProgram
from gcomp.interop.modules.convolution import create_graph, draw_check_arguments, translate_convolution
from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.species import Species, find_species
from gcomp.interop.modules.translator import EDGES, NODES, Feature, Translator
from gcomp.interop.operands import Operand
from gcomp.interop.potential import SequenceAdapter
from gcomp.layers.framework.fields import lower_assembly
from gcomp.nn.base import parse_feature_type
from gcomp.runtime.graph import Graph

_ONE_HOT = "sevenn.nn.node_embedding.OnehotEmbedding"
# `set_is_batch_data` writes this on every child of the model.
_MODE_ATTRIBUTE = "_is_batch_data"


def _translate_embedding(translator: Translator, module: Any) -> None:
    basis, cutoff = module.basis_function, module.cutoff_function
    vectors = translator.read_entry(keys.EDGE_VEC, EDGES, 3)
    require_class(basis, "sevenn.nn.edge_embedding.BesselBasis")
    require_class(cutoff, "sevenn.nn.edge_embedding.PolynomialCutoff", "sevenn.nn.edge_embedding.XPLORCutoff")
    require_class(module.spherical, "sevenn.nn.edge_embedding.SphericalEncoding")

    def embed_length(length: Expr, frequency: Expr) -> Expr:
        bessel = radial.compute_bessel(length, frequency / pi)
        return basis.prefactor * bessel * _compute_envelope(cutoff, length)

    length = translator.length = radial.translate_norm(translator, vectors.value)
    embedding = translator.map_columns("bessel", embed_length, length, translator.add_weight(basis, "coeffs"))
    translator.entries |= {keys.EDGE_LENGTH: Feature(length), keys.EDGE_EMBEDDING: Feature(embedding)}
    translator.entries[keys.EDGE_ATTR] = e3nn.translate_harmonics(translator, module.spherical.sph, vectors)


def _compute_envelope(module: Any, length: Expr) -> Expr:
    """SevenNet masks neither of its envelopes beyond the cutoff."""
    if not hasattr(module, "r_on"):
        return radial.compute_polynomial_envelope(length / module.cutoff_length, module.p, is_masked=False)
    remainder, span = module.r_cut**2 - length * length, module.r_cut**2 - module.r_on**2
    return if_at_most(module.r_on, length, remainder * remainder * (3 * span - 2 * remainder) / span**3, 1)


def _translate_linear(translator: Translator, module: Any) -> None:
    input_type = parse_feature_type(module._irreps_in_wo_modal)
    x = translator.read_entry(module.key_input, NODES, input_type.dim)
    if module.num_modalities > 1:
        modality = translator.read_entry(keys.MODAL_ATTR, NODES, module.num_modalities).value
        width = input_type.dim + module.num_modalities
        op = lower_assembly("concat", [slice(0, input_type.dim), slice(input_type.dim, width)], width)
        x = Feature(translator.apply(op, translator.convert_layout(x, input_type), modality), input_type)
    translator.entries[module.key_output] = e3nn.translate_linear(translator, module.linear, x)


def _translate_convolution(translator: Translator, module: Any) -> None:
    if module.is_parallel:
        raise UnsupportedError("it exchanges ghost atoms, which only an exported model does")
    product, network = module.convolution, radial.read_fully_connected_net(module.weight_nn)
    x = translator.read_entry(module.key_x, NODES, product.irreps_in1.dim)
    harmonics = translator.read_entry(module.key_filter, EDGES, product.irreps_in2.dim)
    basis = translator.read_entry(module.key_weight_input, EDGES, module.weight_nn.hs[0]).value
    # The input of the convolution has fewer columns to divide than its output.
    x = translator.scale_feature(x, translator.add_weight(module, "denominator"), is_divisor=True)
    messages = translate_convolution(translator, product, network, x, harmonics, basis)
    translator.entries[module.key_x] = messages


def _translate_linear_skip(translator: Translator, module: Any) -> None:
    x = translator.read_entry(module.key_x, NODES, module.linear.irreps_in.dim)
    translator.entries[keys.SELF_CONNECTION_TEMP] = e3nn.translate_linear(translator, module.linear, x)


def _translate_species_skip(translator: Translator, module: Any) -> None:
    product = module.fc_tensor_product
    x = translator.read_entry(module.key_x, NODES, product.irreps_in1.dim)
    translator.entries[keys.SELF_CONNECTION_TEMP] = e3nn.translate_species_linear(translator, product, x)


def _translate_skip_sum(translator: Translator, module: Any) -> None:
    skip = translator.entries.pop(keys.SELF_CONNECTION_TEMP)
    translator.entries[module.key_x] = translator.add_features(translator.entries[module.key_x], skip)


def _translate_gate(translator: Translator, module: Any) -> None:
    x = translator.entries[module.key_x]
    translator.entries[module.key_x] = e3nn.translate_gate(translator, module.gate, x)


def _translate_readout(translator: Translator, module: Any) -> None:
    layers, x = radial.read_fully_connected_net(module.fcn), translator.entries[module.key_input].value
    translator.entries[module.key_output] = Feature(radial.translate_dense_layers(translator, layers, x))


class ModelAdapter(SequenceAdapter):
    translations: ClassVar = {
        "sevenn.nn.edge_embedding.EdgeEmbedding": _translate_embedding,
        "sevenn.nn.linear.IrrepsLinear": _translate_linear,
        "sevenn.nn.convolution.IrrepsConvolution": _translate_convolution,
        "sevenn.nn.self_connection.SelfConnectionLinearIntro": _translate_linear_skip,
        "sevenn.nn.self_connection.SelfConnectionIntro": _translate_species_skip,
        "sevenn.nn.self_connection.SelfConnectionOutro": _translate_skip_sum,
        "sevenn.nn.equivariant_gate.EquivariantGate": _translate_gate,
        "sevenn.nn.linear.FCN_e3nn": _translate_readout,
    }
    variable_attributes = (_MODE_ATTRIBUTE, "coeffs")
    edge_index_key, vectors_key, attributes_key = keys.EDGE_IDX, keys.EDGE_VEC, keys.NODE_ATTR

    @classmethod
    def is_hoisted(cls, children: Sequence[nn.Module], index: int) -> bool:
        """The node embedding: the one-hot encodings, and the linear layer after them."""
        return _ONE_HOT in [get_class_path(type(child)) for child in children[max(index - 1, 0) : index + 1]]

    def create_table_builder(self) -> TableBuilder:
        # The second derivative of the XPLOR envelope jumps at `r_on`.
        envelope = next(x.cutoff_function for x in self.translated if hasattr(x, "cutoff_function"))
        cutoff = self.get_cutoff()
        return TableBuilder(cutoff, getattr(envelope, "r_on", 0) or cutoff, has_envelope=False)

    def get_cutoff(self) -> float:
        return float(self.module.cutoff)

    def list_elements(self) -> list[str]:
        indices = self.module.type_map
        return [chemical_symbols[number] for number in sorted(indices, key=indices.get)]

    def list_heads(self) -> list[str]:
        modalities = self.module.modal_map or {}
        return sorted(modalities, key=modalities.__getitem__)

    def get_arguments(self, data: Any) -> dict[str, Any]:
        arguments, x = {key: data[key] for key in self.program.argument_shapes}, data[keys.NODE_FEATURE]
        if self.program.attribute_count:
            arguments[keys.NODE_ATTR] = data[keys.NODE_ATTR].to(x.dtype)
        if keys.MODAL_ATTR in arguments:
            rows = torch.atleast_2d(data[keys.MODAL_ATTR]).to(x.dtype)
            is_batch = getattr(self.hoisted[-1], _MODE_ATTRIBUTE)
            arguments[keys.MODAL_ATTR] = rows[data[keys.BATCH]] if is_batch else rows.expand(x.shape[0], -1)
        return arguments

    def get_species(self, data: Any, attributes: torch.Tensor) -> Species:
        return find_species(attributes, data[keys.ATOM_TYPE])

    def reshape_outputs(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {key: x.squeeze(1) if key == keys.EDGE_LENGTH else x for key, x in outputs.items()}

    def create_data(self, species: torch.Tensor, vectors: torch.Tensor, head: int) -> dict[str, Any]:
        batch = {keys.BATCH: torch.zeros_like(species), keys.MODAL_TYPE: species.new_full((1,), head)}
        return {keys.NODE_FEATURE: species} | batch

    def run_steps(self, steps: Sequence[Any], data: Any) -> Any:
        """SevenNet's one-hot encodings are float32, whatever the dtype of its weights."""
        for step in steps:
            data = step(data)
            if get_class_path(type(step)) == _ONE_HOT:
                for key in filter(None, (step.key_output, step.key_additional_output)):
                    data[key] = data[key].to(data[keys.EDGE_VEC].dtype)
        return data

    def compute_energies(self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: int) -> Any:
        # Shorten longer edges to the cutoff, where the unmasked envelope is zero.
        squared_lengths = vectors.square().sum(1, keepdim=True) / self.get_cutoff() ** 2
        vectors, steps = vectors * squared_lengths.clamp(min=1).rsqrt(), self.list_steps()
        last = [getattr(step, "key_output", None) for step in steps].index(keys.ATOMIC_ENERGY)
        return self.run_on_structure(steps[: last + 1], species, vectors, graph, head)[keys.ATOMIC_ENERGY]


class ConvolutionAdapter(Adapter):
    variable_attributes = (_MODE_ATTRIBUTE,)

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        _translate_convolution(translator := Translator(), module)
        self.program = CompiledProgram(translator, type(module).__name__, translator.entries)

    def list_operands(self, data: Any) -> list[Operand]:
        return self.program.list_operands(data, data[self.module.key_edge_idx])

    def __call__(self, data: Any) -> Any:
        key = self.module.key_x
        graph = create_graph(data[self.module.key_edge_idx], data[key].shape[0], has_receivers_first=True)
        data[key] = self.program.run(data, graph)[key]
        return data

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        data, edge_index = draw_check_arguments(self.program, random)
        return call(data | {self.module.key_edge_idx: edge_index})[self.module.key_x]
