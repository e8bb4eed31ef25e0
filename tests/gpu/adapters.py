"""The kernels that `gcomp.accelerate` makes of a host's modules, at the widths of real models."""

from types import SimpleNamespace

import numpy as np
import torch.nn.functional as F
from e3nn import nn, o3

from gcomp.interop.modules import e3nn, radial
from gcomp.interop.modules.compiled import TABLE_FLAG
from gcomp.interop.modules.contraction import lower_weight_conversion
from gcomp.interop.modules.convolution import translate_convolution
from gcomp.interop.modules.kernel import PicklableOp
from gcomp.interop.modules.translator import EDGES, NODES, Translator
from gcomp.lowering.contraction import list_irreps, lower_contraction
from gcomp.nn.base import parse_feature_type
from gcomp.program.ir import FLAG
from gcomp.program.passes import specialize_model
from gcomp.program.passes.tabulation import split_tables
from gcomp.symbolic.polynomials import derive_polynomial_basis

SEVENNET, DENSITY = "128x0e+64x1e+32x2e", "128x0e+128x1o+128x2e+128x3o"


def _specialize(translator, output, true_flag=None):
    program = translator.build("part", [translator.convert_layout(output, None)])
    return specialize_model(program, {x: x.name == true_flag for x in program.inputs if x.type == FLAG})


def _translate_convolution():
    """SevenNet-0's middle layers."""
    x, y = o3.Irreps(SEVENNET), o3.Irreps("0e+1e+2e")
    paths = [
        (kind, i, j, count)
        for i, (count, first) in enumerate(x)
        for j, (_, second) in enumerate(y)
        for kind in first * second
        if kind in y
    ]
    out = o3.Irreps([(count, kind) for kind, _, _, count in sorted(paths)])
    instructions = [(i, j, n, "uvu", True) for n, (_, i, j, _) in enumerate(sorted(paths))]
    product = o3.TensorProduct(x, y, out, instructions, shared_weights=False)
    network = radial.read_fully_connected_net(nn.FullyConnectedNet([8, 64, 64, product.weight_numel], F.silu))
    translator = Translator()
    translator.length = translator.read_entry("length", EDGES, 1).value
    frequencies = translator.add_weight(SimpleNamespace(weight=np.ones(8)))
    basis = translator.map_columns("bessel", radial.compute_bessel, translator.length, frequencies)
    features = translator.read_entry("x", NODES, x.dim), translator.read_entry("y", EDGES, y.dim)
    return translator, translate_convolution(translator, product, network, *features, basis)


def _list_convolution_kernels():
    return _specialize(*_translate_convolution()).kernels


def _list_table_kernels():
    programs = split_tables(_specialize(*_translate_convolution(), TABLE_FLAG), 5.0)
    names = ("lagrange_weights", "radial_table", "point_conv", "table_error")
    return [node for program in programs for node in program.kernels if node.operation.name in names]


def _list_linear_kernels():
    translator = Translator()
    x = translator.read_entry("x", NODES, o3.Irreps("224x0e+384x1e+352x2e").dim)
    x = e3nn.translate_linear(translator, o3.Linear("224x0e+384x1e+352x2e", SEVENNET), x)
    product = o3.FullyConnectedTensorProduct(SEVENNET, "3x0e", "224x0e+64x1e+32x2e")
    y = e3nn.translate_species_linear(translator, product, x)
    mixed = _specialize(translator, y, "has_3_matmuls").kernels
    return [
        *_specialize(translator, y).kernels,
        *(node for node in mixed if "species" in node.operation.name),
    ]


def _list_contraction_kernels():
    """MACE medium's, with a threefold redundant basis in place of the host's."""
    source, target = parse_feature_type(DENSITY), parse_feature_type("128x0e+128x1o")
    bases = [derive_polynomial_basis(list_irreps(source), 3, irrep) for irrep in list_irreps(target)]
    changes = [np.tile(np.eye(len(basis)) + np.eye(len(basis), k=1) / 2, 3) for basis in bases]
    operations = lower_weight_conversion(changes, 128), lower_contraction(source, target, bases, [1, 1], True)
    return list(map(PicklableOp, operations))


PARTS = {
    "convolution": _list_convolution_kernels,
    "linear": _list_linear_kernels,
    "contraction": _list_contraction_kernels,
    "table": _list_table_kernels,
}
