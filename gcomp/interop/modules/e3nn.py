"""Translates e3nn's modules. Types, coefficients, scales and activations are read from each module."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from gcomp.algebra.expression import Expr, StridedAccess, add_all, read
from gcomp.algebra.rewrites import substitute_reads
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp
from gcomp.interop.adapter import UnsupportedError, require_class
from gcomp.interop.modules.compiled import MATMUL_FLAG, SPECIES_ROWS
from gcomp.interop.modules.species import MAX_SELECTED_MATMULS, Species, count_mixed_matmuls
from gcomp.interop.modules.translator import NODES, WEIGHT_SETS, Feature, Translator
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.linear import WeightMatrix, get_basis_maps, lower_matrices
from gcomp.lowering.paths import Instruction, Operands
from gcomp.nn import Gate, SphericalHarmonics
from gcomp.nn.activations import Activation, identify_activation
from gcomp.nn.base import parse_feature_type
from gcomp.symbolic.types import FeatureType

PRODUCTS = (
    "e3nn.o3._tensor_product._tensor_product.TensorProduct",
    "e3nn.o3._tensor_product._sub.FullyConnectedTensorProduct",
)


def read_operands(product: Any) -> Operands:
    return Operands(*map(parse_feature_type, (product.irreps_in1, product.irreps_in2, product.irreps_out)))


def read_paths(product: Any) -> list[Instruction]:
    return [Instruction._make((*path[:7], _read_coupling(product, path))) for path in product.instructions]


def _read_coupling(product: Any, path: Any) -> np.ndarray | None:
    """Versions of e3nn differ in signs. A module may store no coefficients for a dot product or a scaling."""
    irreps = (product.irreps_in1, product.irreps_in2, product.irreps_out)
    name = "_".join(["_w3j", *(str(operand[n].ir.l) for operand, n in zip(irreps, path))])
    stored = getattr(product._compiled_main_left_right, name, None)
    if stored is None:
        return None
    values = stored.detach().cpu().double().numpy()
    return np.where(np.abs(values) > 1e-12, values, 0)


def read_activation(function: Any) -> Activation:
    """Identify any function, with the gain 1."""
    try:
        return identify_activation(function, "an activation")._replace(gain=1.0)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None


def read_normalized_activation(wrapper: Any) -> Activation:
    """Identify the function in e3nn's `normalize2mom`, with the gain that it sampled."""
    if wrapper is None:
        return read_activation(None)
    require_class(wrapper, "e3nn.math._normalize_activation.normalize2mom")
    return read_activation(wrapper.f)._replace(gain=1.0 if wrapper._is_id else float(wrapper.cst))


def convert_harmonics(module: Any) -> SphericalHarmonics:
    require_class(module, "e3nn.o3._spherical_harmonics.SphericalHarmonics")
    return SphericalHarmonics(list(module._ls_list), module.normalize, module.normalization)


def translate_harmonics(translator: Translator, module: Any, vectors: Feature) -> Feature:
    return Feature(translator.apply(convert_harmonics(module).lower(), vectors.value, name="harmonics"))


def convert_gate(module: Any) -> Gate:
    """The gain of each gate includes the coefficient of its path in the module's product, which is 1 up to
    the rounding of a stored constant."""
    require_class(module, "e3nn.nn._gate.Gate")
    for part in (module.act_scalars, module.act_gates):
        require_class(part, "e3nn.nn._activation.Activation")
    summands = zip(module.act_gates.irreps_in, map(read_normalized_activation, module.act_gates.acts))
    channels = [(irrep, activation) for (count, irrep), activation in summands for _ in range(count)]
    irreps, activations = [], []
    for path in read_paths(module.mul):
        count = module.mul.irreps_in2[path.i_in2].mul
        (irrep, activation), channels = channels[0], channels[count:]
        coefficient = 1.0 if path.coupling is None else path.path_weight * float(path.coupling[0, 0, 0])
        irreps.append((count, irrep))
        activations.append(activation._replace(gain=activation.gain * coefficient))
    scalars = module.act_scalars.irreps_in, list(map(read_normalized_activation, module.act_scalars.acts))
    return Gate(*scalars, irreps, activations, module.irreps_gated)


def translate_gate(translator: Translator, module: Any, x: Feature) -> Feature:
    gate = convert_gate(module)
    value = translator.convert_layout(x, gate.irreps_in)
    return Feature(translator.apply(gate.lower(access_ir_mul), value, name="gate"), gate.irreps_out)


def translate_linear(translator: Translator, linear: Any, x: Feature, weight_owner: Any = None) -> Feature:
    """The `weight` of `weight_owner`, if given, replaces that of `linear`."""
    require_class(linear, "e3nn.o3._linear.Linear")
    if not linear.internal_weights or linear.weight.dim() != 1:
        raise UnsupportedError("it holds a Linear with copies, or without its own weights")
    source, target = parse_feature_type(linear.irreps_in), parse_feature_type(linear.irreps_out)
    paths = [(path.i_in, path.i_out, path.path_weight) for path in linear.instructions if path.i_in >= 0]
    operands = translator.convert_layout(x, source), translator.add_weight(weight_owner or linear)
    y = Feature(translator.apply(lower_linear_paths(source, target, paths), *operands, name="linear"), target)
    if not linear.bias_numel:
        return y
    biased = [target.slices[path.i_out] for path in linear.instructions if path.i_in < 0]
    bias = translator.add_loaded_input(partial(_load_bias, linear, biased, target.dim), target.dim)
    return Feature(translator.map_columns("bias", Expr.__add__, y.value, bias), target)


def _load_bias(linear: Any, slices: Sequence[slice], width: int, *_: Any) -> torch.Tensor:
    padded = linear.bias.new_zeros(width)
    for columns, part in zip(slices, linear.bias.split([s.stop - s.start for s in slices])):
        padded[columns] = part
    return padded


def lower_linear_paths(
    source: FeatureType,
    target: FeatureType,
    paths: Sequence[tuple[int, int, float]],
    access: RowAccess = "shared",
) -> RowwiseOp:
    """Each path has a summand of `source`, a summand of `target` and a scale."""
    sizes = [source.summands[i].multiplicity * target.summands[j].multiplicity for i, j, _ in paths]
    *offsets, count = accumulate(sizes, initial=0)
    matrices = [
        WeightMatrix(i, j, entries, offset, scale)
        for (i, j, scale), size, offset in zip(paths, sizes, offsets)
        for entries in get_basis_maps(source.summands[i].representation, target.summands[j].representation)
        if size
    ]
    return lower_matrices(source, target, matrices, OperandSpec(count, access))


def is_species_linear(product: Any) -> bool:
    """Whether `product` is fully connected with scalars: a linear layer whose weights those scalars mix."""
    return (
        [str(irrep) for _, irrep in product.irreps_in2] == ["0e"]
        and bool(product.internal_weights and product.weight_numel)
        and all(path.connection_mode == "uvw" and path.has_weight for path in product.instructions)
    )


def translate_species_linear(translator: Translator, product: Any, x: Feature) -> Feature:
    """The scalars are the attributes of the call's `Species`. There is a variant for each `matmul_count`."""
    require_class(product, *PRODUCTS)
    if not is_species_linear(product):
        raise UnsupportedError("it holds a product that is not fully connected with scalars")
    source, attributes, target = read_operands(product)
    translator.attribute_count, value = attributes.dim, translator.convert_layout(x, source)
    # The coupling of an irrep with a scalar has the norm 1.
    paths = [
        (path.i_in1, path.i_out, path.path_weight / product.irreps_out[path.i_out].ir.dim ** 0.5)
        for path in product.instructions
    ]
    shapes = [tuple(path.path_shape) for path in product.instructions]
    width = product.weight_numel // attributes.dim
    weights = translator.add_loaded_input(partial(_load_weight_sets, product, shapes), WEIGHT_SETS, width)
    rows = translator.get_index(SPECIES_ROWS, NODES, WEIGHT_SETS)
    y = translator.apply(lower_linear_paths(source, target, paths, 0), value, weights, indices=[rows])
    counts = {*range(1, min(MAX_SELECTED_MATMULS, attributes.dim) + 1), count_mixed_matmuls(attributes.dim)}
    for count in sorted(counts - {0}):
        weights = translator.add_loaded_input(partial(_load_present_weights, product, shapes), count * width)
        factors = translator.add_loaded_input(_load_present_attributes, NODES, count)
        op = _mix_matrices(lower_linear_paths(source, target, paths), count)
        flag = translator.get_flag(MATMUL_FLAG.format(count))
        y = translator.select(flag, translator.apply(op, value, weights, factors, name="linear"), y)
    return Feature(y, target)


def _mix_matrices(linear: RowwiseOp, count: int) -> RowwiseOp:
    """Replace each `[u, w]` matrix by a `[u, count, w]` block, which a third operand mixes for each row."""

    def mix_products(access: Any) -> Expr:
        offset, pitch = access.offset * count, access.pitch
        products = (access._replace(offset=offset + n * pitch, pitch=count * pitch) for n in range(count))
        return add_all(read(StridedAccess(2, n, 0)) * read(product) for n, product in enumerate(products))

    loops = tuple(substitute_reads(loop.remap_operands({2: 3}), mix_products) for loop in linear.loops)
    x, weights = linear.inputs
    inputs = x, weights._replace(width=count * weights.width), OperandSpec(count)
    return replace(linear, name="species_linear", inputs=inputs, loops=loops)


def _split_weight(product: Any, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    parts = product.weight.split([u * v * w for u, v, w in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes)]


def _load_weight_sets(product: Any, shapes: Any, dtype: torch.dtype, species: Species) -> torch.Tensor:
    parts = _split_weight(product, shapes)
    return torch.cat([species.compute_weight_sets(part, 1).flatten(1) for part in parts], 1)


def _load_present_weights(product: Any, shapes: Any, dtype: torch.dtype, species: Species) -> torch.Tensor:
    if species.embeddings is None and species.matmul_count == species.attributes.shape[1]:
        return product.weight
    parts = _split_weight(product, shapes)
    return torch.cat([species.compute_present_weights(part, 1).flatten() for part in parts])


def _load_present_attributes(dtype: torch.dtype, species: Species) -> torch.Tensor:
    return species.select_present(species.attributes, 1)
