"""The weight sharing or the paths that the group imposes on a layer, and the dense cost without them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gcomp.algebra.convolution import Convolution, PatternEntry
from gcomp.layers.framework.frames import is_frame_type
from gcomp.layers.framework.rings import create_rings_from_arguments
from gcomp.layers.framework.values import Feature, LayerCall
from gcomp.lowering.contraction import list_irreps
from gcomp.lowering.convolution import list_pattern_entries
from gcomp.lowering.coupling import list_point_conv_paths
from gcomp.lowering.linear import get_basis_maps
from gcomp.lowering.paths import Operands
from gcomp.program.ir import KernelNode
from gcomp.symbolic.couplings import derive_couplings
from gcomp.symbolic.polynomials import count_polynomials
from gcomp.symbolic.steerable import SteerableBasis, derive_steerable_basis
from gcomp.symbolic.types import Representation, Summand


class Sharing(NamedTuple):
    """The filters between one field of `source` and one of `target`. With a steerable `basis`, the entries
    index its profiles in place of the taps."""

    source: Representation
    target: Representation
    taps: tuple[tuple[int, ...], ...]
    entries: tuple[PatternEntry, ...]
    basis: SteerableBasis | None = None

    @property
    def weights(self) -> int:
        return len({entry.weight for entry in self.entries})

    @property
    def position_count(self) -> int:
        return len(self.taps) * self.source.dim * self.target.dim


class CouplingPath(NamedTuple):
    x: Summand
    y: Summand
    out: Representation
    weights: int
    coupling: np.ndarray

    @property
    def signature(self) -> str:
        return f"{self.x.representation} ⊗ {self.y.representation} → {self.out}"


@dataclass
class Derivation:
    """`dense_flops` is for one row, with shared weights expanded, or no zero coefficient skipped."""

    dense_flops: int | None = None
    sharings: list[Sharing] = field(default_factory=list)
    paths: list[CouplingPath] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def describe_derivation(site: LayerCall, result: Feature, nodes: list[KernelNode]) -> Derivation:
    rule = _RULES.get(site.layer)
    return rule(site.arguments, result, nodes) if rule else Derivation()


def _describe_convolution(arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]) -> Derivation:
    if result.site.builder.group.is_steerable:
        return _describe_steerable(arguments, result, nodes)
    sharings, dense = [], 0
    for node in nodes:
        if isinstance(conv := node.operation, Convolution):
            # Between sums of types, a filter's name ends in the numbers of its two summands.
            i, j = map(int, node.operands[1].name.split("_")[1:] or (0, 0))
            source, target = arguments["x"].type.summands[i], result.type.summands[j]
            sharings.append(Sharing(source.representation, target.representation, conv.taps, conv.entries))
            dense += _count_expanded_flops(conv)
    return Derivation(dense, sharings)


def _count_expanded_flops(conv: Convolution) -> int:
    return 2 * len(conv.taps) * conv.source.width * conv.target.width // (conv.groups * prod(conv.divisor))


def _describe_steerable(arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]) -> Derivation:
    rings = create_rings_from_arguments(result.group.lattice.rank, arguments)
    taps, sharings = tuple(product(range(rings.size), repeat=rings.rank)), []
    for (_, source), (_, target) in product(arguments["x"].type.summands, result.type.summands):
        if (basis := derive_steerable_basis(result.group.abstract, (source,), (target,), rings)).pattern:
            sharings.append(Sharing(source, target, taps, list_pattern_entries(basis.pattern), basis))
    dense = sum(_count_expanded_flops(op) for node in nodes if isinstance(op := node.operation, Convolution))
    notes = [
        f"ring of radius {radius:g}: sigma {sigma:g}, frequencies up to {frequency}"
        for radius, sigma, frequency in zip(rings.radii, rings.sigmas, rings.max_frequencies)
    ]
    return Derivation(dense, sharings, notes=notes)


def _describe_linear(arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]) -> Derivation:
    source = arguments["x"].type
    if result.group.is_spatial and not is_frame_type(result.group, source):
        return Derivation()
    sharings = [
        Sharing(a, b, ((0,),), list_pattern_entries(get_basis_maps(a, b)))
        for (_, a), (_, b) in product(source.summands, result.type.summands)
        if get_basis_maps(a, b)
    ]
    return Derivation(2 * source.dim * result.type.dim, sharings)


def _describe_point_conv(arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]) -> Derivation:
    x, y, depth = arguments["x"].type, arguments["y"].type, arguments["radial"].type.dim
    paths, dense = [], result.type.dim
    for path in list_point_conv_paths(x, y, result.type)[1]:
        a, b, (_, out) = x.summands[path.x], y.summands[path.y], result.type.summands[path.out]
        (coupling,) = derive_couplings(a.representation, b.representation, out)
        pairs = a.multiplicity * b.multiplicity
        paths.append(CouplingPath(a, b, out, pairs * depth, coupling))
        dense += pairs * (2 * depth + _count_dense_flops(coupling) + out.dim)
    return Derivation(dense, paths=paths)


def _describe_tensor_product(
    arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]
) -> Derivation:
    operands = Operands(arguments["a"].type, arguments["b"].type, result.type)
    weights = arguments.get("weights", 1)
    depth = weights.type.dim if isinstance(weights, Feature) else 0
    paths, dense = [], 0
    for path in operands.iter_paths(arguments.get("mode", "uvw").replace("_lt_", "<"), bool(weights)):
        a, b, (_, out) = operands.get_summands(path)
        channels = operands.channels(path)
        assert path.coupling is not None
        count = channels.weights * path.has_weight
        paths.append(CouplingPath(a, b, out, count * (depth or 1), path.coupling))
        pairs = channels.count(channels.connection.weight.removesuffix("w"))
        dense += pairs * _count_dense_flops(path.coupling) + 2 * count * (depth + out.dim)
    return Derivation(dense, paths=paths)


def _count_dense_flops(coupling: np.ndarray) -> int:
    """The outer product of two fields, and its product with all coefficients."""
    return prod(coupling.shape[:2]) + 2 * coupling.size


def _describe_contraction(arguments: dict[str, Any], result: Feature, nodes: list[KernelNode]) -> Derivation:
    source, orders = arguments["x"].type, range(1, arguments["order"] + 1)
    channels, notes, dense = source.summands[0].multiplicity, [], 0
    for irrep in list_irreps(result.type):
        counts = np.diff([0, *(count_polynomials(list_irreps(source), n, irrep) for n in orders)]).tolist()
        notes.append(f"{irrep}: {', '.join(f'{c} of order {n}' for n, c in zip(orders, counts))}")
        terms = sum(c * (source.dim // channels) ** n for n, c in zip(orders, counts))
        dense += 2 * channels * irrep.dim * terms
    return Derivation(dense, notes=[f"polynomials of each channel into {note}" for note in notes])


_RULES: dict[str, Callable[[dict[str, Any], Feature, list[KernelNode]], Derivation]] = {
    "conv": _describe_convolution,
    "conv_transpose": _describe_convolution,
    "linear": _describe_linear,
    "point_conv": _describe_point_conv,
    "tensor_product": _describe_tensor_product,
    "symmetric_contraction": _describe_contraction,
}
