"""`gate`, the nonlinearity for any type, and `gated`, the type that it takes."""

from functools import cache

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.layers.framework.activations import get_normalized_activation
from gcomp.layers.framework.fields import access_field
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site, check_type_limits
from gcomp.layers.framework.values import Feature
from gcomp.lowering.gate import GateField, lower_gate
from gcomp.lowering.layout import access_ir_mul, select_channels
from gcomp.symbolic.types import FeatureType


def _count_gates(type: FeatureType) -> int:
    return sum(fields for fields, rep in type.summands if rep.dim > 1)


@layer("gated")
def gated(site: Site, T: FeatureType) -> FeatureType:
    """The gates follow the last invariants, or come first if there are none."""
    end = max((n + 1 for n, (_, rep) in enumerate(T.summands) if rep.is_trivial), default=0)
    gates = (_count_gates(T), site.group.trivial)
    return check_type_limits(FeatureType.of([*T.summands[:end], gates, *T.summands[end:]]), site.span)


@layer("gate", aliases=("GatedNonLinearity",))
def gate(site: Site, x: Feature) -> Feature:
    required, present = _count_gates(x.type), len(_list_invariant_columns(x.type))
    if present < required:
        reason = f"`gate` needs {required} `{site.group.trivial}` as gates, but `{x.type}` has {present}"
        raise site.error(reason, "have the layer before it make `gated(T)`")
    return site.feature(_get_result_type(x.type), x.domain, lambda emit: emit.map(_lower_gate(x.type), x), x)


def _list_invariant_columns(type: FeatureType) -> list[int]:
    invariant = (s for s, (_, rep) in zip(type.slices, type.summands) if rep.is_trivial)
    return [column for s in invariant for column in range(s.start, s.stop)]


def _list_gate_columns(type: FeatureType) -> list[int]:
    columns = _list_invariant_columns(type)
    return columns[len(columns) - _count_gates(type) :]


def _count_output_fields(type: FeatureType) -> list[int]:
    """Return the multiplicity of each summand without its gates."""
    gates = _list_gate_columns(type)
    gate_counts = (sum(columns.start <= gate < columns.stop for gate in gates) for columns in type.slices)
    return [summand.multiplicity - count for summand, count in zip(type.summands, gate_counts)]


@cache
def _get_result_type(type: FeatureType) -> FeatureType:
    return FeatureType.of(zip(_count_output_fields(type), (rep for _, rep in type.summands)))


@cache
def _lower_gate(type: FeatureType) -> RowwiseOp:
    result, gate_columns = _get_result_type(type), iter(_list_gate_columns(type))
    fields: list[GateField] = []
    for index, (count, (_, representation)) in enumerate(zip(_count_output_fields(type), type.summands)):
        if not count:
            continue
        is_gated = representation.dim > 1
        name = "sigmoid" if is_gated else "silu" if representation.is_trivial else "tanh"
        activation = get_normalized_activation(name)
        accesses = access_ir_mul(0, type, index), access_field(1, result, len(fields))
        for channel in range(count):
            inputs, outputs = (select_channels(components, channel, 1) for components in accesses)
            gate_column = next(gate_columns) if is_gated else None
            fields.append(GateField(representation, inputs, outputs, activation, gate_column))
    return lower_gate(type.dim, result.dim, fields)
