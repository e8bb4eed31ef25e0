"""Shared by `conv` and `linear`: the check for unreachable outputs, the initialisation and the bias."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

from gcomp.algebra.expression import StridedAccess, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.frames import has_global_axes, is_frame_type
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Bias, Feature
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.representations import FiniteRepresentation, trivial
from gcomp.symbolic.sharing import expand_sharing_pattern
from gcomp.symbolic.types import FeatureType, Representation

Unreached = Literal["error", "zero"]
Init = Literal["normal", "zeros"]


def apply_init(site: Site, init: Init) -> None:
    """Call it after the weights are declared. It copies them, as lowering sets a filter's deviation later."""
    if init == "zeros":
        site.weights = [replace(weight, deviation=0) for weight in site.weights]


def require_reached(
    site: Site, source: FeatureType, target: FeatureType, is_reachable: Callable[[Representation], bool]
) -> None:
    for _, representation in target.summands:
        if not is_reachable(representation):
            reason = f"the only equivariant `{site.layer}` from `{source}` to `{representation}` is zero"
            fix = suggest_reachable(representation, is_reachable)
            if site.builder.group.is_steerable and "kernel" in site.arguments and fix.startswith("drop"):
                fix = f"raise `kernel` or `frequency_cutoff` if the rings lack its frequency; or {fix}"
            if is_frame_type(site.group, source) and has_global_axes(target):
                fix = "make `edge_type(T, mmax)`, and rotate that back with `from_edge_frame`"
            raise site.error(reason, fix, "T")


def suggest_reachable(target: Representation, is_reachable: Callable[[Representation], bool]) -> str:
    fix = "drop it from the type, or ask for zeros with `unreached=zero`"
    if isinstance(target, Irrep) and is_reachable(mirrored := Irrep(target.degree, -target.parity)):
        return f"did you mean `{mirrored}`? Otherwise {fix}"
    return fix


@cache
def derive_invariant_vectors(representation: Representation) -> list[list[float]]:
    """Return a basis of the invariant subspace. The first nonzero entry of each vector is 1."""
    if not isinstance(representation, FiniteRepresentation):
        return [[1.0]] if representation.is_trivial else []
    one = trivial(representation.group)
    return expand_sharing_pattern(one, one, representation)[:, :, 0, 0].tolist()


def add_bias(site: Site, x: Feature) -> Feature:
    bases = [derive_invariant_vectors(rep) for _, rep in x.type.summands]
    count = sum(len(basis) * fields for basis, (fields, _) in zip(bases, x.type.summands))
    if not count:
        if "bias" in site.spans:
            reason = f"a bias would break the symmetry of `{x.type}`, which has no invariant part"
            raise site.error(reason, "write `bias=false`", "bias")
        return x
    weight = site.weight("bias", count, deviation=0)

    def lower(emit: Emitter) -> Value:
        if count == x.type.dim:
            return emit.map(_lower_bias_addition(count), x, weight)
        row = emit.map(_lower_bias_expansion(x.type, count), weight, name="bias")
        return emit.map(_lower_bias_addition(x.type.dim), x, row)

    is_uniform = all(basis == [[1.0] * rep.dim] for basis, (_, rep) in zip(bases, x.type.summands))
    return site.feature(x.type, x.domain, lower, x, bias=Bias(x, weight) if is_uniform else None)


@cache
def _lower_bias_expansion(type: FeatureType, count: int) -> RowwiseOp:
    """Expand the bias weights, ordered by summand, invariant vector and field, to a whole row."""
    loops, first = [], 0
    for index, (fields, rep) in enumerate(type.summands):
        basis = derive_invariant_vectors(rep)
        weights = [read(StridedAccess(0, first + n * fields)) for n in range(len(basis))]
        values = (combine(zip(entries, weights)) for entries in zip(*basis))
        loops += [make_loop(fields, zip(access_ir_mul(1, type, index), values))] if basis else []
        first += len(basis) * fields
    return create_op("spread", [OperandSpec(count, "shared")], OperandSpec(type.dim, "shared"), loops)


def _lower_bias_addition(width: int) -> RowwiseOp:
    write = StridedAccess(2, 0), read(StridedAccess(0, 0)) + read(StridedAccess(1, 0))
    return create_op("bias", (width, OperandSpec(width, "shared")), width, [make_loop(width, [write])])
