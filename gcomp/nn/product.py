"""The base class of the tensor products: their paths and their weights."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from gcomp.lowering.paths import Instruction, Normalization, Operands, normalize_paths
from gcomp.lowering.tensor_product import ProductOptions, lower_tensor_product
from gcomp.nn.base import ProgramModule, add_operand, apply_optional, parse_feature_type
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Value
from gcomp.runtime.schema import Schema


class TensorProductBase(ProgramModule):
    def __init__(
        self,
        irreps: Sequence[Any],
        instructions: Iterable[Sequence[Any]],
        options: Normalization,
        internal_weights: bool,
        shared_weights: bool,
    ) -> None:
        super().__init__()
        operands = Operands(*map(parse_feature_type, irreps))
        self.irreps_in1, self.irreps_in2, self.irreps_out = operands
        self.instructions = _parse_instructions(operands, list(instructions), options)
        self._columns = list(accumulate(operands.count_path_weights(self.instructions), initial=0))
        self.weight_numel, self.shared_weights = self._columns[-1], shared_weights
        self.internal_weights = internal_weights and self.weight_numel > 0
        self.weight = torch.nn.Parameter(torch.randn(self.weight_numel)) if self.internal_weights else None
        self._widths = (self.irreps_in1.dim, self.irreps_in2.dim)
        self._define_program()

    def _get_schema(self) -> Schema:
        names = ("irreps_in1", "irreps_in2", "irreps_out")
        entries: dict[str, dict[str, str | float]] = {"the module": {n: str(getattr(self, n)) for n in names}}
        for index, path in enumerate(self.instructions):
            fields = entries.setdefault(f"instruction {index}", {})
            fields.update(path=str(path[:5]), path_weight=path.path_weight)
            if path.coupling is not None:
                # Adding zero turns -0.0 into 0.0.
                fields["coupling"] = hashlib.sha256((path.coupling.round(6) + 0.0).tobytes()).hexdigest()[:12]
        return Schema(entries)

    def _emit_product(
        self, builder: ProgramBuilder, form: ProductOptions, x: Value, indices: Sequence[Value] = ()
    ) -> Value:
        """Add the inputs y and, if the product has any, the weights."""
        operands = Operands(self.irreps_in1, self.irreps_in2, self.irreps_out)
        product, mix = lower_tensor_product(operands, self.instructions, form)
        y, weights = add_operand(builder, "y", self.irreps_in2.dim), []
        if self.weight_numel:
            rows = None if self.shared_weights else "rows"
            weights.append(add_operand(builder, "weight", self.weight_numel, rows))
        out = builder.apply(product, *(x, y, *weights)[: len(product.inputs)], indices=indices)
        return apply_optional(builder, mix, out, *weights)

    def weight_view_for_instruction(
        self, instruction: int, weight: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The part of `weight`, or of the module's own, that belongs to one path, in the path's shape."""
        path, weight = self.instructions[instruction], self.weight if weight is None else weight
        if not path.has_weight:
            raise ValueError(f"{path} has no weights")
        if weight is None:
            raise TypeError("weight should be a tensor, since the module has none of its own")
        start, stop = self._columns[:-1][instruction], self._columns[1:][instruction]
        return weight[..., start:stop].unflatten(-1, path.path_shape)

    def weight_views(
        self, weight: torch.Tensor | None = None, yield_instruction: bool = False
    ) -> Iterator[Any]:
        """The view of each path that has weights or, on request, its index, its instruction and its view."""
        for index, path in enumerate(self.instructions):
            if path.has_weight:
                view = self.weight_view_for_instruction(index, weight)
                yield (index, path, view) if yield_instruction else view

    def extra_repr(self) -> str:
        return (
            f"({self.irreps_in1}) x ({self.irreps_in2}) -> {self.irreps_out}, "
            f"{len(self.instructions)} paths, {self.weight_numel} weights"
        )


def _parse_instructions(
    operands: Operands, entries: list[Any], options: Normalization
) -> tuple[Instruction, ...]:
    paths = [_parse_instruction(operands, entry) for entry in entries]
    return tuple(
        path if hasattr(entry, "path_weight") else path._replace(path_weight=coefficient)
        for entry, path, coefficient in zip(entries, paths, normalize_paths(operands, paths, options))
    )


def _parse_instruction(operands: Operands, entry: Any) -> Instruction:
    if len(entry) not in (5, 6) and not hasattr(entry, "path_weight"):
        expected = "(i_in1, i_in2, i_out, mode, has_weight[, path_weight])"
        raise ValueError(f"an instruction is {expected}, got {entry}")
    first, second, out, mode, has_weight, path_weight = (*entry, 1.0)[:6]
    path = Instruction(int(first), int(second), int(out), str(mode), bool(has_weight), float(path_weight))
    if getattr(entry, "coupling", None) is not None:
        path = path._replace(coupling=np.asarray(entry.coupling, float).copy())
    channels = operands.channels(path)
    return path._replace(path_shape=channels.shape(channels.connection.weight))
