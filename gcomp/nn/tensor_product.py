"""e3nn's tensor products."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gcomp.lowering.layout import access_mul_ir
from gcomp.lowering.paths import Normalization, Operands
from gcomp.lowering.tensor_product import ProductOptions
from gcomp.nn.base import (
    add_operand,
    flatten_batch,
    parse_feature_type,
    resolve_weight_options,
    unflatten_batch,
)
from gcomp.nn.product import TensorProductBase
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Value
from gcomp.runtime.checks import check_feature


class TensorProduct(TensorProductBase):
    """Weighted Clebsch-Gordan paths from x and y, as `e3nn.o3.TensorProduct`.

    An instruction is `(i_in1, i_in2, i_out, mode, has_weight)`, with a relative path weight as a sixth
    entry, or one of a built e3nn product's `instructions`, whose coefficient is kept as it is. The options
    that steer e3nn's code generator have no effect.
    """

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        instructions: Iterable[Sequence[Any]],
        in1_var: Sequence[float] | None = None,
        in2_var: Sequence[float] | None = None,
        out_var: Sequence[float] | None = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        compile_left_right: bool = True,
        compile_right: bool = False,
        normalization: str | None = None,
        _specialized_code: bool | None = None,
        _optimize_einsums: bool | None = None,
    ) -> None:
        if compile_right:
            raise ValueError("compile_right is not supported: the module has no method `right`")
        irrep_normalization = normalization or irrep_normalization or "component"
        path_normalization = path_normalization or "element"
        options = Normalization(irrep_normalization, path_normalization, in1_var, in2_var, out_var)
        weights = resolve_weight_options(internal_weights, shared_weights)
        super().__init__((irreps_in1, irreps_in2, irreps_out), instructions, options, *weights)

    def _emit(self, builder: ProgramBuilder) -> Value:
        # Each value is read too few times for a conversion to `ir_mul` to be profitable.
        form = ProductOptions(self.shared_weights, access_mul_ir, access_mul_ir, access_mul_ir)
        return self._emit_product(builder, form, add_operand(builder, "x", self.irreps_in1.dim))

    def forward(
        self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor | list[torch.Tensor] | None = None
    ) -> torch.Tensor:
        """x is `[..., in1]` and y `[..., in2]`. The weight is `[weight_numel]` if it is shared and otherwise
        `[..., weight_numel]`, or a list with one tensor a weighted path. Leading axes broadcast."""
        check_feature("x", x, ("...", self._widths[0]), x)
        check_feature("y", y, ("...", self._widths[1]), x)
        weight = self.weight if weight is None else weight
        flat = self._concatenate_weights(weight) if isinstance(weight, list) else weight
        if flat is not None or self.weight_numel:
            batch_axes = () if self.shared_weights else ("...",)
            check_feature("weight", flat, (*batch_axes, self.weight_numel), x)
        per_row = {} if self.shared_weights or flat is None else {"weight": flat}
        rows, batch = flatten_batch({"x": x, "y": y, **per_row})
        tensors = rows if per_row or flat is None else [*rows, flat]
        return unflatten_batch(self._run(tensors[: 3 if self.weight_numel else 2], rows[0].shape[0]), batch)

    def _concatenate_weights(self, weights: list[torch.Tensor]) -> torch.Tensor | None:
        spans = zip(self.instructions, self._columns, self._columns[1:])
        counts = [stop - start for path, start, stop in spans if path.has_weight]
        if len(weights) != len(counts):
            expected = f"{len(counts)} tensors, one a weighted path"
            raise ValueError(f"weight should list {expected}; got {len(weights)}")
        rows = () if self.shared_weights else (-1,)
        parts = [weight.reshape(*rows, count) for weight, count in zip(weights, counts) if count]
        return torch.cat(parts, -1) if parts else None


class FullyConnectedTensorProduct(TensorProduct):
    """Every `uvw` path between the irreps, as `e3nn.o3.FullyConnectedTensorProduct`."""

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        **options: Any,
    ) -> None:
        operands = Operands(*map(parse_feature_type, (irreps_in1, irreps_in2, irreps_out)))
        super().__init__(
            *operands,
            [path[:5] for path in operands.iter_paths("uvw", has_weight=True)],
            irrep_normalization=irrep_normalization,
            path_normalization=path_normalization,
            **options,
        )
