"""Translates MACE's interaction, product and readout blocks."""

from typing import Any

import torch

from gcomp.algebra.expression import Expr, StridedAccess, apply, read
from gcomp.algebra.rowwise import make_loop
from gcomp.interop.adapter import UnsupportedError, get_class_path, require_class
from gcomp.interop.adapters.mace import lora
from gcomp.interop.adapters.mace.edges import EdgeFeatures, encode_one_hot
from gcomp.interop.adapters.mace.lora import translate_linear
from gcomp.interop.guards import has_foreign_forward
from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import ONE_HOT_FLAG, RECEIVERS
from gcomp.interop.modules.contraction import translate_contraction
from gcomp.interop.modules.convolution import translate_convolution
from gcomp.interop.modules.radial_mlp import translate_radial_mlp
from gcomp.interop.modules.species import MAX_SELECTED_MATMULS, Species
from gcomp.interop.modules.translator import NODES, Feature, Translator
from gcomp.interop.registry import MACE_BLOCKS
from gcomp.lowering.indexed import lower_gather, lower_scatter
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.nn import Gate
from gcomp.nn.base import parse_feature_type
from gcomp.program.ir import IndexType, Value
from gcomp.support.torch_internals import has_module_hooks

# The argument with the one-hot head of each node
HEAD_MASK = "head_mask"
_READOUTS = tuple(f"mace.modules.blocks.{x}ReadoutBlock" for x in ("Linear", "NonLinear", "NonLinearBias"))


def is_residual(block: Any) -> bool:
    """Whether the skip connection reads the block's input. Otherwise it is applied to the messages."""
    return "Residual" in type(block).__name__


def is_nonlinear(block: Any) -> bool:
    """Whether it has a gate, and radial networks that read embeddings of the sender and the receiver."""
    return "NonLinear" in type(block).__name__


def translate_skip(translator: Translator, block: Any, x: Feature) -> Feature:
    translate = translate_linear if is_nonlinear(block) else e3nn.translate_species_linear
    return translate(translator, block.skip_tp, x)


def _load_attributes(dtype: torch.dtype, species: Species) -> torch.Tensor:
    return species.attributes.to(dtype)


def _load_present_attributes(dtype: torch.dtype, species: Species) -> torch.Tensor:
    return encode_one_hot(species.present, species.attributes.shape[1], dtype)  # type: ignore[arg-type]


def _load_species_rows(dtype: torch.dtype, species: Species) -> Any:
    return species.rows


def has_translated_node_embedding(model: Any) -> bool:
    """A joint embedding is added to its result, and a hook may change that."""
    modules = list(model.node_embedding.modules())
    is_known = get_class_path(type(modules[0])) == "mace.modules.blocks.LinearNodeEmbeddingBlock"
    is_hooked = any(has_module_hooks(module) or has_foreign_forward(module) for module in modules)
    return is_known and not is_hooked and not hasattr(model, "joint_embedding")


def translate_node_embedding(translator: Translator, block: Any) -> Feature:
    """With few species, the attributes are gathered from a table of constant size. So passes may move the
    first layers onto that table, and the first convolution's matrix product onto the nodes."""
    width = translator.attribute_count = block.linear.irreps_in.dim
    attributes = translator.add_loaded_input(_load_attributes, NODES, width)
    for count in range(1, min(MAX_SELECTED_MATMULS, width) + 1):
        table = translator.add_loaded_input(_load_present_attributes, count, width)
        rows = translator.get_input(name := f"rows_of_{count}_species", IndexType(NODES, count))
        translator.loaders[name] = _load_species_rows
        gathered = translator.apply(lower_gather(width), table, indices=[rows], name="attributes")
        attributes = translator.select(translator.get_flag(ONE_HOT_FLAG.format(count)), gathered, attributes)
    return translate_linear(translator, block.linear, Feature(attributes))


def _translate_networks(
    translator: Translator, block: Any, basis: Value
) -> list[tuple[Value, list[radial.DenseLayer]]]:
    """For the weights, and for any density: return the input of its remaining layers, and those layers."""
    networks = [block.conv_tp_weights, *([block.density_fn] if hasattr(block, "density_fn") else [])]
    if not is_nonlinear(block):
        return [(basis, lora.read_fully_connected_net(network)) for network in networks]
    translator.attribute_count = block.source_embedding.irreps_in.dim
    attributes = Feature(translator.add_loaded_input(_load_attributes, NODES, translator.attribute_count))
    embeddings = block.source_embedding, block.target_embedding
    source, target = (translate_linear(translator, module, attributes).value for module in embeddings)
    results = []
    for network in networks:
        require_class(network, "mace.modules.radial.RadialMLP")
        for layer in list(network.net)[::3]:
            require_class(lora.get_base(layer), get_class_path(torch.nn.Linear))
        arguments = list(network.net), lora.get_dense_parameters, basis, (source, target)
        hidden, last = translate_radial_mlp(translator, *arguments)
        results.append((hidden, [last]))
    return results


def translate_messages(translator: Translator, block: Any, x: Feature, edges: EdgeFeatures) -> Feature:
    """Translate an interaction block from after `linear_up` to its messages, before any skip product."""
    require_class(block, *MACE_BLOCKS)
    require_class(block.reshape, "mace.modules.irreps_tools.reshape_irreps")
    (hidden, layers), *density_networks = _translate_networks(translator, block, edges.basis)
    if not density_networks:
        x = translator.scale_feature(x, translator.add_weight(block, "avg_num_neighbors"), is_divisor=True)
    linear = block.linear_1 if is_nonlinear(block) else block.linear
    operands = x, edges.harmonics, hidden, edges.envelope, parse_feature_type(linear.irreps_in)
    messages = translate_linear(
        translator, linear, translate_convolution(translator, block.conv_tp, layers, *operands)
    )
    if not density_networks:
        return messages
    ((hidden, layers),) = density_networks
    terms = radial.translate_dense_layers(translator, layers, hidden)
    terms = translator.map_columns("density", lambda value: apply("tanh", value * value), terms)
    for factor in filter(None, (edges.envelope, edges.mask)):
        terms = translator.scale_feature(Feature(terms), factor).value
    density = translator.apply(lower_scatter(1), terms, indices=[translator.get_index(RECEIVERS)])
    if not is_nonlinear(block):
        return translator.scale_feature(
            messages, translator.map_columns("norm", lambda d: d + 1, density), True
        )
    alpha, beta = (translator.add_weight(block, name) for name in ("alpha", "beta"))
    divisor = translator.map_columns("norm", lambda d, a, b: d * b + a, density, alpha, beta)
    residual = translate_linear(translator, block.linear_res, x)
    messages = translator.add_features(translator.scale_feature(messages, divisor, True), residual)
    return translate_linear(
        translator, block.linear_2, _translate_gate(translator, block.equivariant_nonlin, messages)
    )


def _translate_gate(translator: Translator, module: Any, x: Feature) -> Feature:
    if get_class_path(type(module)) != "mace.modules.gate.GatedEquivariantBlock":
        return e3nn.translate_gate(translator, module, x)  # which older checkpoints hold
    if module._layout_is_ir_mul:
        raise UnsupportedError("its gate takes the layout ir_mul")
    scalars = [e3nn.read_activation(module._act_scalar)._replace(gain=module._scalar_cst)]
    gates = [e3nn.read_activation(module._act_gate)._replace(gain=module._gate_cst)]
    scalars, gates = scalars * len(module.irreps_scalars), gates * len(module.irreps_gates)
    gate = Gate(module.irreps_scalars, scalars, module.irreps_gates, gates, module.irreps_gated)
    value = translator.convert_layout(x, gate.irreps_in)
    return Feature(translator.apply(gate.lower(access_ir_mul), value, name="gate"), gate.irreps_out)


def translate_product(translator: Translator, block: Any, x: Feature) -> Feature:
    require_class(block, "mace.modules.blocks.EquivariantProductBasisBlock")
    is_agnostic = getattr(block, "use_agnostic_product", False)
    x = translate_contraction(translator, block.symmetric_contractions, x, is_agnostic)
    return translate_linear(translator, block.linear, x)


def has_translated_readouts(model: Any) -> bool:
    return all(get_class_path(type(readout)) in _READOUTS for readout in model.readouts)


def translate_readout(translator: Translator, block: Any, x: Feature) -> Feature:
    if hasattr(block, "linear"):
        return translate_linear(translator, block.linear, x)
    require_class(block.non_linearity, "e3nn.nn._activation.Activation")
    (activation,) = map(e3nn.read_normalized_activation, block.non_linearity.acts)
    for linear in (block.linear_1, *([block.linear_mid] if hasattr(block, "linear_mid") else [])):
        hidden = translator.map_columns(
            "activation", activation.__call__, translate_linear(translator, linear, x).value
        )
        x = Feature(_mask_heads(translator, hidden, getattr(block, "num_heads", 1)))
    return translate_linear(translator, block.linear_2, x)


def _mask_heads(translator: Translator, x: Value, head_count: int) -> Value:
    """The columns of `x` are equal blocks, one for each head. Each node keeps the block of its own."""
    if head_count == 1:
        return x
    width, mask = int(x.shape[1]), translator.read_entry(HEAD_MASK, NODES, head_count).value
    step = width // head_count

    def mask_block(head: int) -> Expr:
        return read(StridedAccess(0, head * step)) * read(StridedAccess(1, head, 0))

    loops = (make_loop(step, [(StridedAccess(2, n * step), mask_block(n))]) for n in range(head_count))
    return translator.apply(create_op("mask_heads", (width, head_count), width, loops), x, mask)
