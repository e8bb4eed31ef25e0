"""e3nn's linear layer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

import torch

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.layout import lower_relayout
from gcomp.lowering.linear import WeightMatrix, get_basis_maps, lower_matrices
from gcomp.nn.base import (
    ProgramModule,
    add_operand,
    apply_optional,
    flatten_batch,
    parse_feature_type,
    resolve_weight_options,
    unflatten_batch,
)
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Value
from gcomp.runtime.checks import Shape, check_feature
from gcomp.runtime.schema import Schema
from gcomp.symbolic.types import FeatureType


class Instruction(NamedTuple):
    i_in: int
    i_out: int
    path_shape: tuple[int, int]
    path_weight: float


class Linear(ProgramModule):
    """A matrix between the channels of each pair of equal irreps, as `e3nn.o3.Linear`."""

    def __init__(
        self,
        irreps_in: Any,
        irreps_out: Any,
        *,
        f_in: int | None = None,
        f_out: int | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        instructions: Iterable[tuple[int, int]] | None = None,
        biases: bool | Sequence[bool] | None = False,
        path_normalization: str = "element",
        _optimize_einsums: bool | None = None,
    ) -> None:
        super().__init__()
        if (f_in, f_out) != (None, None) and not (f_in and f_out and min(f_in, f_out) > 0):
            raise ValueError(f"f_in and f_out should both be positive, or both None; got {f_in} and {f_out}")
        self.irreps_in, self.irreps_out = parse_feature_type(irreps_in), parse_feature_type(irreps_out)
        self.internal_weights, self.shared_weights = resolve_weight_options(internal_weights, shared_weights)
        self._copies = (f_in, f_out) if f_in and f_out else ()
        self.instructions = self._create_instructions(instructions, path_normalization)
        self._biased = _find_biased_summands(self.irreps_out, biases)
        self._counts = [prod(path.path_shape) for path in self.instructions]
        self.weight_numel, self.bias_numel = sum(self._counts), sum(self._biased.values())
        self.weight = self._create_parameter(torch.randn(*self._copies, self.weight_numel))
        self.bias = self._create_parameter(torch.zeros(*self._copies[1:], self.bias_numel))
        self._widths = [[s.dim for s in type.summands] for type in (self.irreps_in, self.irreps_out)]
        self._define_program()

    def _create_parameter(self, start: torch.Tensor) -> torch.nn.Parameter | None:
        return torch.nn.Parameter(start) if self.internal_weights and start.numel() else None

    def _create_instructions(
        self, requested_pairs: Iterable[tuple[int, int]] | None, normalization: str
    ) -> list[Instruction]:
        if normalization not in ("element", "path"):
            raise ValueError(f"path_normalization should be one of element, path; got {normalization!r}")
        sources, targets = self.irreps_in.summands, self.irreps_out.summands
        all_pairs = product(range(len(sources)), range(len(targets)))
        allowed = [(i, j) for i, j in all_pairs if sources[i].representation == targets[j].representation]
        pairs = allowed if requested_pairs is None else [(i, j) for i, j in requested_pairs]
        paths = []
        for i, j in pairs:
            if (i, j) not in allowed:
                raise ValueError(f"the instruction {(i, j)} should name equal irreps, as these do: {allowed}")
            inputs = (k if normalization == "element" else i for k, n in pairs if n == j)
            fan_in = sum(sources[k].multiplicity for k in inputs)
            scale = (fan_in * prod(self._copies[:1]) or 1) ** -0.5
            paths.append(Instruction(i, j, (sources[i].multiplicity, targets[j].multiplicity), scale))
        return paths

    def _get_schema(self) -> Schema:
        fields: dict[str, str | float] = {n: str(getattr(self, n)) for n in ("irreps_in", "irreps_out")}
        fields |= {"(f_in, f_out)": str(self._copies), "biases": str(list(self._biased))}
        entries = {"the module": fields}
        for index, (i_in, i_out, _, path_weight) in enumerate(self.instructions):
            entries[f"instruction {index}"] = {"path": str((i_in, i_out)), "path_weight": path_weight}
        return Schema(entries)

    def _emit(self, builder: ProgramBuilder) -> Value:
        # `f_in` and `f_out` multiply the multiplicities.
        f_in, f_out = self._copies or (1, 1)
        source, target = map(_scale_multiplicities, (self.irreps_in, self.irreps_out), (f_in, f_out))
        *offsets, count = accumulate((f_in * f_out * n for n in self._counts), initial=0)
        matrices = []
        for (i, j, shape, scale), offset in zip(self.instructions, offsets):
            (identity,) = get_basis_maps(source.summands[i].representation, target.summands[j].representation)
            matrices += [WeightMatrix(i, j, identity, offset, scale)] if prod(shape) else []
        weights = OperandSpec(count, "shared" if self.shared_weights else "row")
        biased = {summand: f_out * channels for summand, channels in self._biased.items()}
        op = _add_bias(lower_matrices(source, target, matrices, weights), target, biased)
        x, *parameters = (
            add_operand(builder, "x", s.width, "rows" if s.access == "row" else None) for s in op.inputs
        )
        x = apply_optional(builder, lower_relayout(source, to_ir_mul=True), x)
        out = builder.apply(op, x, *parameters)
        return apply_optional(builder, lower_relayout(target, to_ir_mul=False), out)

    def forward(
        self, features: torch.Tensor, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """From `[..., in]` to `[..., out]`, or from `[..., f_in, in]` to `[..., f_out, out]`. Weights that
        are not shared have leading axes too, which broadcast. The bias is always shared."""
        shape: Shape = ("...", *self._copies[:1], sum(self._widths[0]))
        check_feature("features", features, shape, features, "features")
        rows = () if self.shared_weights else ("...",)
        shape = (*rows, *self._copies, self.weight_numel)
        weight = _resolve_operand("weight", weight, self.weight, shape, features)
        biases = []
        if bias is not None or self.bias_numel:
            bias = _resolve_operand("bias", bias, self.bias, (*self._copies[1:], self.bias_numel), features)
            biases = [bias] if self.bias_numel else []
        if self._copies:
            matrices = [view.transpose(-3, -2) for view in self.weight_views(weight)]
            features = _concatenate_parts(features, features.split(self._widths[0], -1), 2)
            weight = _concatenate_parts(weight, matrices, 3)
            biases = [_concatenate_parts(b, b.split(list(self._biased.values()), -1), 2) for b in biases]
        (x, *per_row), batch = flatten_batch({"features": features, **({"weight": weight} if rows else {})})
        out = self._run([x, *(per_row or [weight]), *biases], x.shape[0])
        if self._copies:
            parts = out.split([self._copies[1] * width for width in self._widths[1]], 1)
            out = torch.cat([p.unflatten(1, (self._copies[1], n)) for p, n in zip(parts, self._widths[1])], 2)
            return out.reshape(*batch, *out.shape[1:])
        return unflatten_batch(out, batch)

    def weight_view_for_instruction(
        self, instruction: int, weight: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The `[..., in, out]` part of `weight`, or of the module's own, that belongs to one instruction."""
        weight = self.weight if weight is None else weight
        if weight is None:
            raise TypeError("weight should be a tensor, since the module has none of its own")
        part = weight.narrow(-1, sum(self._counts[:instruction]), self._counts[instruction])
        return part.unflatten(-1, self.instructions[instruction].path_shape)

    def weight_views(
        self, weight: torch.Tensor | None = None, yield_instruction: bool = False
    ) -> Iterator[Any]:
        """The view of each instruction or, on request, its index, the instruction and its view."""
        for index, path in enumerate(self.instructions):
            view = self.weight_view_for_instruction(index, weight)
            yield (index, path, view) if yield_instruction else view

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}, {self.weight_numel} weights"


def _resolve_operand(
    name: str, value: Any, parameter: torch.Tensor | None, shape: Shape, x: torch.Tensor
) -> torch.Tensor:
    """Return the checked `value`, or else the module's `parameter`. An empty tensor may be omitted."""
    value = parameter if value is None else value
    if value is None and not shape[-1]:
        return x.new_empty([size for size in shape if not isinstance(size, str)])
    check_feature(name, value, shape, x, "features")
    return value


def _concatenate_parts(tensor: torch.Tensor, parts: Sequence[torch.Tensor], axis_count: int) -> torch.Tensor:
    """Concatenate `parts`, each flattened from where the last `axis_count` axes of `tensor` begin."""
    return torch.cat([part.flatten(tensor.dim() - axis_count) for part in parts or [tensor]], -1)


def _find_biased_summands(target: FeatureType, biases: bool | Sequence[bool] | None) -> dict[int, int]:
    """Return the multiplicity of each summand that has a bias, by summand index."""
    allowed = [irrep.is_trivial for _, irrep in target.summands]
    requested = list(biases) if isinstance(biases, Sequence) else [bool(biases) and x for x in allowed]
    if len(requested) != len(allowed) or any(a and not b for a, b in zip(requested, allowed)):
        expected = f"an entry for each summand of {target}, true only for 0e"
        raise ValueError(f"biases should have {expected}; got {biases}")
    return {n: fields for n, (fields, _) in enumerate(target.summands) if requested[n] and fields}


def _scale_multiplicities(type: FeatureType, copies: int) -> FeatureType:
    """Multiply each multiplicity by `copies`. Unlike `copies * type`, it merges no summands."""
    return FeatureType(tuple(s._replace(multiplicity=copies * s.multiplicity) for s in type.summands))


def _add_bias(linear: RowwiseOp, target: FeatureType, biased: dict[int, int]) -> RowwiseOp:
    if not biased:
        return linear
    *columns, count = accumulate(biased.values(), initial=0)
    loops = [part.remap_operands({2: 3}) for part in linear.loops]
    for (summand, lanes), column in zip(biased.items(), columns):
        stride = int(lanes > 1)
        write = StridedAccess(3, target.offsets[summand], stride), read(StridedAccess(2, column, stride))
        loops.append(make_loop(lanes, [write]))
    inputs = (*linear.inputs, OperandSpec(count, "shared"))
    return replace(linear, inputs=inputs, loops=tuple(loops))
