"""Translates a host's gather, last radial layer, tensor product and sum over edges into one kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from gcomp.algebra.expression import Expr
from gcomp.interop.adapter import Random, UnsupportedError, require_class
from gcomp.interop.modules.compiled import RECEIVERS, SENDERS, TABLE_FLAG, CompiledProgram
from gcomp.interop.modules.e3nn import PRODUCTS, read_operands, read_paths
from gcomp.interop.modules.radial import DenseLayer, translate_dense_layers
from gcomp.interop.modules.translator import EDGES, NODES, Feature, Translator
from gcomp.layers.framework.fields import access_field, enumerate_summands
from gcomp.lowering.coupling import POINT_CONV_OUTPUT, WeightedPath, lower_weighted_paths
from gcomp.lowering.layout import access_ir_mul, access_mul_ir
from gcomp.program.ir import Value
from gcomp.runtime.graph import Graph, as_graph
from gcomp.symbolic.types import FeatureType

CHECK_NODE_COUNT, CHECK_EDGE_COUNT = 5, 40
_NONSMOOTH_ACTIVATIONS = {"relu", "leaky_relu", "elu", "abs"}


def translate_convolution(
    translator: Translator,
    product: Any,
    network: Sequence[DenseLayer],
    x: Feature,
    harmonics: Feature,
    basis: Value,
    envelope: Value | None = None,
    target: FeatureType | None = None,
) -> Feature:
    """`network` maps `basis` to the weights of `product`, which `envelope` multiplies. The result has the
    layout of `target`, by default with equal neighbouring summands merged."""
    require_class(product, *PRODUCTS)
    if product.shared_weights or not all(
        path.connection_mode == "uvu" and path.has_weight and path.path_shape[1] == 1
        for path in product.instructions
    ):
        raise UnsupportedError("its product does not have one weight for each edge, path and channel")
    *hidden_layers, last = network
    if last.activation.name != "identity":
        raise UnsupportedError("its radial network ends in an activation")
    radial = translate_dense_layers(translator, hidden_layers, basis)
    radial = translator.map_columns("envelope", Expr.__mul__, radial, envelope) if envelope else radial
    if basis in translator.inputs or any(x.activation.name in _NONSMOOTH_ACTIVATIONS for x in hidden_layers):
        translator.length = None
    if translator.length:
        arguments = radial, translator.length
        (table,) = translator.add_extern("request_table", *arguments, outputs={"radial": radial.type})
        radial = translator.select(translator.get_flag(TABLE_FLAG), table, radial)

    source, y, out = read_operands(product)
    target = target or FeatureType.of(out.summands)
    first_fields = [first for _, first, _ in enumerate_summands(out)]
    paths = [
        WeightedPath(
            lane_count,
            access_ir_mul(0, source, path.i_in1),
            access_mul_ir(1, y, path.i_in2),
            access_field(POINT_CONV_OUTPUT, target, first_fields[path.i_out]),
            last.scale * last.activation.gain * path.path_weight,
            path.coupling,
        )
        for path in read_paths(product)
        if (lane_count := source.summands[path.i_in1].multiplicity)
    ]
    op = lower_weighted_paths(source.dim, y.dim, target.dim, last.module.weight.shape[0], paths)
    weight = translator.add_weight(last.module)
    operands = translator.convert_layout(x, source), harmonics.value, radial, weight
    indices = translator.get_index(SENDERS), translator.get_index(RECEIVERS)
    return Feature(translator.apply(op, *operands, indices=indices, name="messages"), target)


def create_graph(edge_index: torch.Tensor, node_count: int, has_receivers_first: bool = False) -> Graph:
    return as_graph(edge_index.flip(0) if has_receivers_first else edge_index, node_count, None, "edge_index")


def create_check_edges(device: torch.device) -> torch.Tensor:
    """Return an edge index with self edges and repeated pairs."""
    steps = torch.arange(CHECK_EDGE_COUNT, device=device)
    return torch.stack([steps % CHECK_NODE_COUNT, steps // 3 % (CHECK_NODE_COUNT - 1)])


def draw_check_arguments(
    program: CompiledProgram, random: Random
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Return random arguments of `program`, and an edge index."""
    row_counts = {NODES: CHECK_NODE_COUNT, EDGES: CHECK_EDGE_COUNT}
    arguments = {
        name: random(row_counts[str(rows)], width) for name, (rows, width) in program.argument_shapes.items()
    }
    return arguments, create_check_edges(next(iter(arguments.values())).device)
