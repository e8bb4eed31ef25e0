"""e3nn's gate."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby
from typing import Any, NamedTuple, cast

import torch

from gcomp.algebra.expression import StridedAccess
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.lowering.gate import GateField, lower_gate
from gcomp.lowering.layout import Layout, access_mul_ir, select_channels
from gcomp.nn.activations import Activation, identify_activation
from gcomp.nn.base import ProgramModule, add_operand, flatten_batch, parse_feature_type, unflatten_batch
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Value
from gcomp.runtime.checks import check_feature
from gcomp.runtime.schema import Schema
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.types import FeatureType, Summand


class _Field(NamedTuple):
    """One channel of the input, and its first column there."""

    irrep: Irrep
    column: int


class _Activated(NamedTuple):
    """A scalar of the input through an activation, and the parity of the result."""

    column: int
    activation: Activation
    parity: int


class Gate(ProgramModule):
    """Activates the scalars, and multiplies each gated irrep by its activated gate: as `e3nn.nn.Gate`.

    The input holds all three, sorted and merged into `irreps_in`. There is one activation for each summand
    of `irreps_scalars` and of `irreps_gates`: a torch function, or None.
    """

    def __init__(
        self,
        irreps_scalars: Any,
        act_scalars: Sequence[Any],
        irreps_gates: Any,
        act_gates: Sequence[Any],
        irreps_gated: Any,
    ) -> None:
        super().__init__()
        types = [parse_feature_type(irreps) for irreps in (irreps_scalars, irreps_gates, irreps_gated)]
        merged_types = (FeatureType.of(type.summands) for type in types)
        self.irreps_scalars, self.irreps_gates, self.irreps_gated = merged_types
        self.irreps_in, (scalars, gates, gated) = _sort_channels(types)
        if len(gates) != len(gated):
            raise ValueError(f"irreps_gated needs {len(gated)} gates, but irreps_gates has {len(gates)}")
        activations = _identify_activations("scalars", types[0], act_scalars)
        self._scalars, self._gated = _pair_with_activations(scalars, activations), gated
        self._gates = _pair_with_activations(gates, _identify_activations("gates", types[1], act_gates))

        outputs = [summand for _, summand in activations]
        for (irrep, parity), run in groupby((x.irrep, gate.parity) for x, gate in zip(gated, self._gates)):
            outputs.append(Summand(len(list(run)), Irrep(irrep.degree, irrep.parity * parity)))
        self.irreps_out, self._width = FeatureType(tuple(outputs)), self.irreps_in.dim
        self._define_program()

    def _get_schema(self) -> Schema:
        names = ("irreps_scalars", "irreps_gates", "irreps_gated")
        fields = {name: str(getattr(self, name)) for name in names}
        for name, channels in (("act_scalars", self._scalars), ("act_gates", self._gates)):
            runs = groupby(f"{x.activation.gain:.5g} * {x.activation.name}" for x in channels)
            fields[name] = ", ".join(f"{activation} on {len(list(run))}" for activation, run in runs)
        return Schema({"the module": fields})

    def _emit(self, builder: ProgramBuilder) -> Value:
        return builder.apply(self.lower(access_mul_ir), add_operand(builder, "x", self._width))

    def lower(self, layout: Layout) -> RowwiseOp:
        inputs = dict(_iter_field_accesses(0, self.irreps_in, layout))
        outputs = (accesses for _, accesses in _iter_field_accesses(1, self.irreps_out, layout))
        fields = [GateField(None, inputs[x.column], next(outputs), x.activation) for x in self._scalars]
        for (irrep, column), gate in zip(self._gated, self._gates):
            fields.append(GateField(irrep, inputs[column], next(outputs), gate.activation, gate.column))
        return lower_gate(self._width, self.irreps_out.dim, fields)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """From `[..., in]` to `[..., out]`: the scalars, and then the gated irreps."""
        check_feature("features", features, ("...", self._width), features, "features")
        (rows,), batch = flatten_batch({"features": features})
        return unflatten_batch(self._run([rows], rows.shape[0]), batch)

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}"


def _sort_channels(types: Sequence[FeatureType]) -> tuple[FeatureType, list[list[_Field]]]:
    """Return the sum of `types`, sorted by irrep, and the position in it of each channel of each type."""
    irreps = [[cast(Irrep, irrep) for n, irrep in type.summands for _ in range(n)] for type in types]
    total = FeatureType.of((1, irrep) for irrep in sorted(chain(*irreps)))
    columns = {irrep: count(start, irrep.dim) for (_, irrep), start in zip(total.summands, total.offsets)}
    return total, [[_Field(irrep, next(columns[irrep])) for irrep in channels] for channels in irreps]


def _identify_activations(
    name: str, type: FeatureType, functions: Sequence[Any]
) -> list[tuple[Activation, Summand]]:
    """Return each summand's activation, and the summand that results from it."""
    if any(irrep.dim > 1 for _, irrep in type.summands):
        raise ValueError(f"irreps_{name} should hold only scalars, got {type}")
    if len(functions) != len(type.summands):
        raise ValueError(f"act_{name} should have an entry for each summand of {type}, got {len(functions)}")
    result = []
    for index, ((multiplicity, irrep), function) in enumerate(zip(type.summands, functions)):
        activation = identify_activation(function, subject := f"act_{name}[{index}]")
        parity = 1 if irrep.is_trivial else activation.parity
        if not parity:
            raise ValueError(f"{subject} acts on 0o, so it should be even or odd; got {activation.name}")
        result.append((activation, Summand(multiplicity, Irrep(0, parity))))
    return result


def _pair_with_activations(
    fields: list[_Field], activations: list[tuple[Activation, Summand]]
) -> list[_Activated]:
    channels = [(f, 1 if irrep.is_trivial else -1) for f, (n, irrep) in activations for _ in range(n)]
    return [_Activated(field.column, *channel) for field, channel in zip(fields, channels)]


def _iter_field_accesses(
    operand: int, type: FeatureType, layout: Layout
) -> Iterator[tuple[int, list[StridedAccess]]]:
    """Yield each field's first column in `mul_ir`, and the accesses of its components in `layout`."""
    for index, (offset, (channels, irrep)) in enumerate(zip(type.offsets, type.summands)):
        accesses = layout(operand, type, index)
        yield from ((offset + n * irrep.dim, select_channels(accesses, n, 1)) for n in range(channels))
