"""Allegro. It is a sequence of NequIP's kind, whose features stay on the edges.

The translation follows the host's modules. The passes then move most of its work to the nodes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product
from math import pi, sqrt
from typing import Any, ClassVar

import numpy as np
import torch
from nequip.data import AtomicDataDict as keys
from nequip.nn import with_edge_type_

from gcomp.algebra.expression import Expr, StridedAccess, apply, if_at_most
from gcomp.interop import devices
from gcomp.interop.adapter import Adapter, Random, UnsupportedError, get_class_path, require_class
from gcomp.interop.adapters import nequip
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import RECEIVERS, SENDERS, SPECIES_ROWS, CompiledProgram
from gcomp.interop.modules.convolution import create_graph, draw_check_arguments
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import EDGES, NODES, WEIGHT_SETS, Feature, Translator
from gcomp.interop.operands import Operand
from gcomp.layers.framework.fields import lower_assembly
from gcomp.layers.select import lower_select
from gcomp.lowering.indexed import lower_gather, lower_scatter
from gcomp.lowering.layout import Layout, access_ir_mul
from gcomp.lowering.paths import Instruction, Operands
from gcomp.lowering.tensor_product import ProductOptions, lower_tensor_product
from gcomp.nn.base import parse_feature_type
from gcomp.program.ir import Value
from gcomp.runtime.graph import Graph
from gcomp.runtime.index import prepare_index
from gcomp.support.torch_internals import is_plain_eager
from gcomp.symbolic.types import FeatureType

_NORM = keys.FEATURE_NORM_FACTOR_KEY
_FLOAT32_TOLERANCE = 5e-4
# The host's modules after the span. None reads a feature on edges but the envelope.
_FINAL_MODULES = (
    "nequip.nn.atomwise.PerTypeScaleShift",
    "nequip.nn.embedding._edge.AddRadialCutoffToData",
    "nequip.nn.pair_potential.ZBL",
    "nequip.nn.atomwise.AtomwiseReduce",
)
# The entry of the host's dictionary that says that the caller needs no features
_ENERGIES_ONLY = "gcomp_energies_only"
# The names of the arguments that the adapter computes from the atom types
_CENTERS, _NEIGHBORS, _SPLINE_WEIGHTS, _PAIRS = "centers", "neighbors", "spline_weights", "pairs"


def _create_type(irreps: Any, channel_count: int) -> FeatureType:
    summands = parse_feature_type(irreps).summands
    return FeatureType(tuple(x._replace(multiplicity=channel_count) for x in summands))


def _gather(translator: Translator, x: Value, index_name: str) -> Value:
    return translator.apply(lower_gather(int(x.shape[1])), x, indices=[translator.get_index(index_name)])


def _sum_edges(translator: Translator, norm: Any, x: Value) -> Value:
    require_class(norm, "nequip.nn.norm.AvgNumNeighborsNorm")
    total = translator.apply(lower_scatter(int(x.shape[1])), x, indices=[translator.get_index(RECEIVERS)])
    return translator.scale_feature(Feature(total), translator.read_entry(_NORM, NODES, 1).value).value


def _concatenate(translator: Translator, parts: Sequence[Value]) -> Value:
    bounds = list(accumulate((int(part.shape[1]) for part in parts), initial=0))
    op = lower_assembly("concat", list(map(slice, bounds, bounds[1:])), bounds[-1])
    return translator.apply(op, *parts)


def _translate_bessel_embedding(translator: Translator, module: Any) -> None:
    if len(module) != 2:
        raise UnsupportedError("its two-body embedding is not a Bessel basis and a type embedding")
    basis, types = module
    require_class(basis, "nequip.nn.embedding._edge.BesselEdgeLengthEncoding")
    require_class(types, "allegro.nn._edgeembed.ProductTypeEmbedding")
    nequip.translate_embedding(translator, basis)
    layers = nequip.read_mlp(types.basis_linear)
    x = radial.translate_dense_layers(translator, layers, translator.entries[types.in_field].value)
    ends = [
        _gather(translator, translator.read_entry(name, NODES, int(x.shape[1]) // 2).value, index_name)
        for name, index_name in ((_CENTERS, RECEIVERS), (_NEIGHBORS, SENDERS))
    ]
    x = translator.map_columns("embedding", Expr.__mul__, _concatenate(translator, ends), x)
    translator.entries[types.out_field] = Feature(x)


def _translate_spline_embedding(translator: Translator, module: Any) -> None:
    require_class(spline := module.spline, "allegro.nn.spline.PerClassSpline")

    def compute_basis(x: Expr, lower: Expr, upper: Expr) -> Expr:
        clamped = if_at_most(x, lower, lower, if_at_most(x, upper, x, upper))
        sine = apply("sinpi", spline._const / (2 * pi) * (clamped - lower))
        return (sine * sine) * (sine * sine)

    length = translator.read_entry(module.norm_length_field, EDGES, 1).value
    bounds = (translator.add_weight(spline, name) for name in ("lower", "upper"))
    basis = translator.map_columns("spline", compute_basis, length, *bounds)
    source, target = (parse_feature_type(f"{n}x0e") for n in (spline.num_splines, spline.num_channels))
    weights = translator.read_entry(_SPLINE_WEIGHTS, WEIGHT_SETS, source.dim * target.dim).value
    op = e3nn.lower_linear_paths(source, target, [(0, 0, 1.0)], 0)
    pairs = translator.get_index(SPECIES_ROWS, EDGES, WEIGHT_SETS)
    x = translator.apply(op, basis, weights, indices=[pairs])
    translator.entries[module.scalar_embed_field] = Feature(x)


def _apply_product(
    translator: Translator,
    operands: Operands,
    paths: Sequence[Instruction],
    form: ProductOptions,
    *values: Value,
) -> Value:
    first, mix = lower_tensor_product(operands, paths, form)
    y = translator.apply(first, *values[: len(first.inputs)], name="product")
    return translator.apply(mix, y, values[-1]) if mix else y


def _weight_harmonics(
    translator: Translator, weighter: Any, layer: radial.DenseLayer, x: Value, harmonics: Value, irreps: Any
) -> Value:
    """Return `harmonics` in each channel, times weights that are the last columns of `layer` of `x`."""
    require_class(weighter, "allegro.nn._strided._channels.MakeWeightedChannels")
    channel_count, irrep_count = weighter.multiplicity_out, len(irreps)
    operands = Operands(
        parse_feature_type(f"{x.shape[1]}x0e"), _create_type(irreps, 1), _create_type(irreps, channel_count)
    )
    paths = [
        Instruction(0, n, n, "uvw", True, layer.scale * weighter.alpha, coupling=np.eye(irrep.dim)[None])
        for n, (_, irrep) in enumerate(irreps)
    ]
    loader = partial(_load_channel_weights, layer.module, weighter, irrep_count)
    weight = translator.add_loaded_input(loader, operands.x.dim * channel_count * irrep_count)
    return _apply_product(translator, operands, paths, ProductOptions(True), x, harmonics, weight)


def _load_channel_weights(linear: Any, weighter: Any, irrep_count: int, *_: Any) -> torch.Tensor:
    """From `[row, channel, irrep]` to `[irrep, row, channel]`. All irreps may share one weight."""
    weight = linear.weight[:, -weighter.weight_numel :].unflatten(1, (weighter.multiplicity_out, -1))
    return weight.permute(2, 0, 1).expand(irrep_count, -1, -1).flatten()


def _load_first_columns(linear: Any, count: int, *_: Any) -> torch.Tensor:
    return linear.weight[:, :count].flatten()


def _load_path_weights(contracter: Any, *_: Any) -> torch.Tensor:
    """From `[channel, path]` to `[path, channel]`. All channels may share one weight."""
    return contracter.weights.view(-1, contracter.num_paths).T.expand(-1, contracter.mul).flatten()


def _translate_product(
    translator: Translator, module: Any, x: Value, environment: Value, layout: Layout
) -> tuple[Value, FeatureType]:
    """Translate a `Contracter`. Its paths and coefficients are the nonzero blocks of its buffer."""
    require_class(module, "allegro.nn._strided._contract.Contracter")
    all_irreps = module.irreps_in1, module.irreps_in2, module.irreps_out
    tensor = module.w3j.detach().cpu().double().numpy()
    tensor = tensor if module.num_paths > 1 else tensor[None]
    if module.w3j_is_ij_diagonal:
        tensor = np.einsum("pik,ij->pijk", tensor, np.eye(module.base_dim1))
    paths = []
    for coefficients in np.where(np.abs(tensor) > 1e-12, tensor, 0):
        summands = product(*(enumerate(irreps.slices()) for irreps in all_irreps))
        blocks = {(i, j, k): coefficients[a, b, c] for (i, a), (j, b), (k, c) in summands}
        nonzero = [Instruction(*n, "uuu", True, 1.0, coupling=x) for n, x in blocks.items() if x.any()]
        if len(nonzero) != 1:
            raise UnsupportedError(f"a path of its Contracter couples {len(nonzero)} triples of irreps")
        paths += nonzero
    operands = Operands(*(_create_type(irreps, module.mul) for irreps in all_irreps))
    weight = translator.add_loaded_input(partial(_load_path_weights, module), len(paths) * module.mul)
    values = x, _gather(translator, environment, RECEIVERS), weight
    form = ProductOptions(True, layout, layout, layout)
    return _apply_product(translator, operands, paths, form, *values), operands.out


def _translate_tensor_embedding(translator: Translator, module: Any) -> None:
    vectors = translator.read_entry(keys.EDGE_VECTORS_KEY, EDGES, 3)
    harmonics = e3nn.translate_harmonics(translator, module.sh, vectors)
    (layer,), irreps = nequip.read_mlp(module.env_embed_linear), module.sh.irreps_out
    x = translator.entries[module.scalar_embedding_in_field].value
    tensors = _weight_harmonics(translator, module._edge_weighter, layer, x, harmonics.value, irreps)
    translator.entries |= {
        module.tensor_basis_out_field: harmonics,
        module.tensor_embedding_out_field: Feature(tensors),
    }


def _translate_layers(translator: Translator, module: Any) -> None:
    fields = module.scalar_in_field, module.tensor_basis_in_field, module.tensor_features_in_field
    x, harmonics, tensors = (translator.entries[field].value for field in fields)
    if module.scalar_out_field != module.tensor_features_in_field or set(module._n_scalar_outs) != {1}:
        raise UnsupportedError("its Allegro_Module keeps tensor features, or extracts several scalars")
    scalar_type, scalars = parse_feature_type(f"{module.num_scalar_features}x0e"), []
    networks = [module.first_layer_env_embed_projection, *module.latents]
    translator.get_index(SENDERS)  # The passes recognise edges by their two indices.
    for network, contracter in zip(networks, [*module.tps, None]):
        # The last layer's first columns are new scalars, and the others weight the next environment.
        *hidden_layers, last = nequip.read_mlp(network)
        x = radial.translate_dense_layers(translator, hidden_layers, x)
        source = parse_feature_type(f"{x.shape[1]}x0e")
        loader = partial(_load_first_columns, last.module, scalar_type.dim)
        op = e3nn.lower_linear_paths(source, scalar_type, [(0, 0, last.scale)])
        scalars.append(translator.apply(op, x, translator.add_loaded_input(loader, op.inputs[1].width)))
        if contracter is not None:
            irreps = contracter.irreps_in2
            weighted = _weight_harmonics(translator, module._env_weighter, last, x, harmonics, irreps)
            environment = _sum_edges(translator, module.avg_num_neighbors_norm, weighted)
            tensors, type = _translate_product(translator, contracter, tensors, environment, access_ir_mul)
            invariants = translator.apply(lower_select(type, FeatureType(type.summands[:1])), tensors)
            x = _concatenate(translator, [*scalars, invariants])
    translator.entries[module.scalar_out_field] = Feature(_concatenate(translator, scalars))


def _translate_reduction(translator: Translator, module: Any) -> None:
    if module.reduce != "sum":
        raise UnsupportedError(f"its EdgewiseReduce takes the {module.reduce}")
    total = _sum_edges(translator, module.norm_module, translator.entries[module.field].value)
    energies = translator.map_columns("scale", lambda x: x / sqrt(2), total)
    translator.entries |= {keys.NODE_FEATURES_KEY: Feature(total), module.out_field: Feature(energies)}


class ModelAdapter(nequip.GraphNetworkAdapter):
    """For the `SequentialGraphNetwork` from the normalised lengths to the energy."""

    translations: ClassVar = {
        "nequip.nn._graph_mixin.SequentialGraphNetwork": _translate_bessel_embedding,
        "allegro.nn.scalarembed.TwoBodySplineScalarEmbed": _translate_spline_embedding,
        "nequip.nn.mlp.ScalarMLP": partial(nequip.translate_scalar_mlp, rows=EDGES),
        "allegro.nn.tensorembed.TwoBodySphericalHarmonicTensorEmbed": _translate_tensor_embedding,
        "allegro.nn._allegro.Allegro_Module": _translate_layers,
        "allegro.nn.edgewise.EdgewiseReduce": _translate_reduction,
    }
    variable_attributes = (*nequip.GraphNetworkAdapter.variable_attributes, "lower", "upper")
    exact_reason = "Allegro's networks depend on the environment of each edge"

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        # An embedding of another class runs before the span.
        self.embedding = self.translated[0]
        self.spline = self.embedding.spline if _SPLINE_WEIGHTS in self.program.argument_shapes else None
        self.layers = next(child for child in self.translated if hasattr(child, "latents"))
        self.norm = self.layers.avg_num_neighbors_norm
        # The self-check takes its dtype from the first parameter, which may be float64 in any model.
        if self.get_example().dtype == torch.float32:
            self.tolerance = _FLOAT32_TOLERANCE

    def set_tables(self, translator: Translator, tabulate: bool, create: Any) -> None:
        translator.length = None
        super().set_tables(translator, tabulate, create)
        # The passes fold the layers that compute the host's features on edges into their users.
        outputs = {key: x for key, x in translator.entries.items() if x.value.shape[1] == 1}
        self.energy_program = CompiledProgram(translator, "Allegro", outputs)

    def get_example(self) -> torch.Tensor:
        return self.layers.tps[0].weights

    def list_weights(self) -> list[torch.Tensor]:
        """A spline's weights are float64 in any model, and are cast in each call."""
        return [
            x for x in super().list_weights() if not self.spline or x is not self.spline.class_embed.weight
        ]

    def find_fallback_reason(self, data: Any) -> str | None:
        if keys.EDGE_TYPE_KEY in data:
            return "the caller passed edge types"
        return super().find_fallback_reason(data)

    def get_arguments(self, data: Any) -> dict[str, Any]:
        example, types = self.get_example(), data[keys.ATOM_TYPE_KEY].view(-1)
        arguments = data | self.get_geometry(data, keys.num_nodes(data), example.dtype)
        if not self.spline and _CENTERS not in self.program.argument_shapes:
            return arguments
        edge_types = with_edge_type_(data)[keys.EDGE_TYPE_KEY]
        if not self.spline:
            tables = self.embedding[1]
            return arguments | {
                _CENTERS: tables.center_embed(types),
                _NEIGHBORS: tables.neighbor_embed(types),
            }
        # A model of many elements has far more pairs than one structure.
        type_count = self.embedding.num_types
        present = torch.arange(type_count, device=types.device)
        if is_plain_eager() and devices.is_host_readable(types):
            present = types.unique()
            edge_types = torch.searchsorted(present, edge_types)
        weights = self.spline.class_embed((present[:, None] * type_count + present).flatten())
        weights = weights.unflatten(1, (-1, self.spline.num_splines)).mT.flatten(1).to(example.dtype)
        pairs = prepare_index(edge_types[0] * len(present) + edge_types[1], len(weights), "the edge types")
        return arguments | {_SPLINE_WEIGHTS: weights, _PAIRS: Species(weights, None, pairs)}

    def run_program(self, arguments: Any, graph: Graph, species: Species | None) -> dict[str, torch.Tensor]:
        program = self.energy_program if _ENERGIES_ONLY in arguments else self.program
        return program.run(arguments, graph, arguments.get(_PAIRS))

    def compute_energies(self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: int) -> Any:
        steps = self.list_steps()
        if all(get_class_path(type(x)) in _FINAL_MODULES for x in list(self.module)[self.stop :]):
            steps = [lambda data: data | {_ENERGIES_ONLY: True}, *steps]
        return self.run_on_structure(steps, species, vectors, graph, head)[keys.PER_ATOM_ENERGY_KEY]


def _access_strided(operand: int, type: FeatureType, summand: int) -> list[StridedAccess]:
    """The host's layout is `[channel, component]`, where the components run over all irreps."""
    channel_count, irrep = type.summands[summand]
    start, stride = type.offsets[summand] // channel_count, type.dim // channel_count * (channel_count > 1)
    return [StridedAccess(operand, start + component, stride) for component in range(irrep.dim)]


class ContracterAdapter(Adapter):
    """The product of each edge's features with the environment of its centre."""

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        translator = Translator()
        x = translator.read_entry("x1", EDGES, module.mul * module.base_dim1).value
        environment = translator.read_entry("x2", NODES, module.mul * module.base_dim2).value
        y, _ = _translate_product(translator, module, x, environment, _access_strided)
        self.program = CompiledProgram(translator, "Contracter", {"y": Feature(y)})

    def list_operands(self, x1: Any, x2: Any, idxs: Any) -> list[Operand]:
        module = self.module
        return [
            Operand("x1", x1, (EDGES, module.mul, module.base_dim1)),
            Operand("x2", x2, (NODES, module.mul, module.base_dim2)),
            Operand("idxs", idxs, (EDGES,), is_index=True),
        ]

    def __call__(self, x1: torch.Tensor, x2: torch.Tensor, idxs: torch.Tensor) -> torch.Tensor:
        graph = create_graph(idxs.expand(2, -1), x2.shape[0])
        y = self.program.run({"x1": x1.flatten(1), "x2": x2.flatten(1)}, graph)["y"]
        return y.unflatten(1, (self.module.mul, self.module.base_dim_out))

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        arguments, edge_index = draw_check_arguments(self.program, random)
        return call(*(x.unflatten(1, (self.module.mul, -1)) for x in arguments.values()), edge_index[1])
