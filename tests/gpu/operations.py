"""Typical operations to test with."""

from gcomp.algebra.derivative import derive_vjp
from gcomp.lowering import coupling, linear
from gcomp.lowering.paths import Instruction, Operands
from gcomp.lowering.tensor_product import get_graph_options, lower_tensor_product
from gcomp.symbolic.o3 import parse_irreps
from gcomp.symbolic.types import FeatureType, Summand

HARMONICS = ("0e", "1o", "2e", "3o")
MACE_LARGE, NEQUIP_LARGE = "128x0e+128x1o+128x2e", "128x0e+64x1o+32x2e+32x3o"


def create_point_conv_op(x, lmax, radial):
    y = parse_irreps("+".join(HARMONICS[: lmax + 1]))
    return coupling.lower_point_conv(parse_irreps(x), y, y, radial)


def create_weighted_conv_op(x, lmax):
    """With weights for each edge, and an output for each path."""
    x, y = parse_irreps(x), parse_irreps("+".join(HARMONICS[: lmax + 1]))
    output_type, paths = coupling.list_point_conv_paths(x, y, y)
    out = (Summand(x.summands[p.x].multiplicity, output_type.summands[p.out].representation) for p in paths)
    instructions = [Instruction(p.x, p.y, n, "uvu", True, 0.7) for n, p in enumerate(paths)]
    operands = Operands(x, y, FeatureType(tuple(out)))
    return lower_tensor_product(operands, instructions, get_graph_options(shared_weights=False)).product


def create_linear_op(source, target):
    return linear.lower_linear(parse_irreps(source), parse_irreps(target))


def derive_backward(operation):
    all_operands = (tuple(range(len(tensors))) for tensors in (operation.inputs, operation.outputs))
    return derive_vjp(operation, *all_operands)[0].operation
