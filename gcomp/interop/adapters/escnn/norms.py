"""escnn's batch norms. All but `InnerBatchNorm` take their statistics without a gradient."""

from typing import Any, NamedTuple

import torch
from torch import nn

from gcomp.interop.adapter import UnsupportedError, require_class
from gcomp.interop.adapters.escnn.base import FieldAdapter, is_running_statistic
from gcomp.interop.adapters.escnn.packing import Run
from gcomp.interop.modules.kernel import PicklableOp, PicklableProgram
from gcomp.layers.batch_norm import lower_batch_coefficients, lower_running_coefficients
from gcomp.layers.framework.norms import NormConfig, lower_mean, lower_normalize, lower_statistics
from gcomp.lowering.layout import access_ir_mul
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Program, SizeType, TensorType
from gcomp.runtime.extern_ops.batch_norms import get_running_statistic
from gcomp.symbolic.types import FeatureType

_BATCH_NORMS = (
    *(f"torch.nn.modules.batchnorm.BatchNorm{rank}d" for rank in (2, 3)),
    "escnn.nn.modules.batchnormalization.inner.BatchNorm4d",
)

# The centre, the scale and the shift, which broadcast to `[field, component]`. None stands for zero.
Coefficients = tuple[torch.Tensor | None, torch.Tensor, torch.Tensor | None]


class _NormAdapter(FieldAdapter):
    variable_attributes: tuple[str, ...] = ("eps", "momentum")

    @classmethod
    def list_variable_attributes(cls, module: nn.Module) -> list[str]:
        names = (name.rpartition(".")[2] for name, _ in module.named_buffers())
        return [*cls.variable_attributes, *filter(is_running_statistic, names)]

    def find_fallback_reason(self, input: Any) -> str | None:
        has_one_row = input.shape.numel() < 2 * self.source.width
        return super().find_fallback_reason(input) or (
            "input had fewer than 2 pixels" if has_one_row else None
        )


class _Permutation(NamedTuple):
    """All that the lowering of `batch_norm` reads of a permutation representation."""

    dim: int
    is_permutation: bool = True


class InnerNormAdapter(_NormAdapter):
    """The host has a torch `BatchNorm` for each size of field. Each becomes a spec's `batch_norm`."""

    groups_by_size = True
    variable_attributes = ("momentum",)

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self._norms = [getattr(module, f"batch_norm_[{run.size}]") for run in self.source.runs]
        self._programs = []
        for run, norm in zip(self.source.runs, self._norms):
            require_class(norm, *_BATCH_NORMS)
            type = FeatureType.of([(len(run.fields), _Permutation(run.size))])  # type: ignore[list-item]
            config = NormConfig(type, norm.eps, norm.affine)
            self._programs.append([PicklableProgram(_build_norm(config, flag)) for flag in (False, True)])

    def compute_rows(self, rows: torch.Tensor) -> torch.Tensor:
        results, row_count = [], rows.shape[0]
        for norm, block, programs in zip(self._norms, self.source.split(rows), self._programs):
            weights = [norm.weight, norm.bias] if norm.affine else []
            if not norm.training and norm.running_var is not None:
                running = (get_running_statistic(norm, name) for name in ("running_var", "running_mean"))
                results.append(programs[False].run(block, *running, *weights, [row_count]))
                continue
            y, statistics = programs[True].run(block, rows.new_full((1,), row_count), *weights, [row_count])
            results.append(y)
            if norm.training and norm.track_running_stats:
                momentum = _count_batch(norm)
                for buffer, value in zip((norm.running_mean, norm.running_var), statistics.detach().chunk(2)):
                    buffer.lerp_(value, momentum)
        return torch.cat(results, 1) if results[1:] else results[0]


def _build_norm(config: NormConfig, uses_batch: bool) -> Program:
    """From the rows, their count and the weights to the result and the batch's statistics. Without
    `uses_batch`, from the rows, the running statistics and the weights to the result."""
    builder, width = ProgramBuilder(), config.type.dim
    builder.add_input("rows", SizeType("rows"))
    x = builder.add_input("x", TensorType(("rows", width)))
    op = (lower_batch_coefficients if uses_batch else lower_running_coefficients)(
        config, access_ir_mul, False
    )
    operands = [builder.add_input("state", TensorType((spec.width,))) for spec in op.inputs[2 * uses_batch :]]
    if uses_batch:
        sum_rows, sum_moments = lower_statistics(width, "shared")
        totals = builder.apply(sum_rows, builder.stop_gradient(x))
        sample = builder.apply(lower_mean(width, "shared"), totals, operands[0])
        operands = [builder.apply(sum_moments, x, sample), sample, *operands]
    coefficients, *statistics = builder.add_kernel(op, operands)
    y = builder.apply(lower_normalize(width, "shared"), x, coefficients)
    return builder.build("escnn_norm", [y, *statistics])


def _count_batch(norm: Any) -> float:
    """Increment the number of batches, and return the weight of this one in the running statistics."""
    norm.num_batches_tracked.add_(1)
    return 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum


class _AffineNormAdapter(_NormAdapter):
    """Kernels take the moments of each column, and apply its coefficients. torch does the rest."""

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        operations = (
            *lower_statistics(self.source.width, "shared"),
            lower_normalize(self.source.width, "shared"),
        )
        self._sum_rows, self._sum_moments, self._normalize = map(PicklableOp, operations)

    def compute_rows(self, rows: torch.Tensor) -> torch.Tensor:
        module, row_count = self.module, rows.shape[0]
        momentum = _count_batch(module) if module.training else 0.0
        moments: list[Any] = [None] * len(self.source.runs)
        if module.training or not getattr(module, "track_running_stats", True):
            blocks = self.source.split(self._compute_moments(rows.detach()))
            moments = [x.unflatten(1, (run.size, -1)).mT for x, run in zip(blocks, self.source.runs)]
        blocks = []
        for run, run_moments in zip(self.source.runs, moments):
            coefficients = self.compute_coefficients(run, run_moments, row_count, momentum)
            zeros = rows.new_zeros(len(run.fields), run.size)
            blocks.append(torch.stack([zeros if x is None else x.expand_as(zeros) for x in coefficients]).mT)
        coefficient_row = torch.cat([block.flatten(1) for block in blocks], 1).flatten()
        return self._normalize.op(rows, coefficient_row, [row_count])

    def _compute_moments(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the mean of each column, and its biased variance."""
        sample = self._sum_rows.op(rows, [len(rows)]) / len(rows)
        shift, squares = self._sum_moments.op(rows, sample, [len(rows)]).view(2, -1) / len(rows)
        return torch.stack([sample + shift, squares - shift * shift])

    def compute_coefficients(self, run: Run, moments: Any, row_count: int, momentum: float) -> Coefficients:
        """`moments` is None, or the batch's `[mean or variance, field, component]`."""
        raise NotImplementedError

    def get_tensor(self, run: Run, role: str) -> Any:
        return getattr(self.module, f"{run.name.replace('.', '^')}_{role}", None)

    def compute_scale(self, weight: torch.Tensor | None, variance: torch.Tensor) -> torch.Tensor:
        scale = (variance + self.module.eps).rsqrt()
        return scale if weight is None else weight * scale


class FieldNormAdapter(_AffineNormAdapter):
    """`IIDBatchNorm` has one variance for each field, and centres its invariant part."""

    def compute_coefficients(self, run: Run, moments: Any, row_count: int, momentum: float) -> Coefficients:
        mean, variance = running = self.get_tensor(run, "running_mean"), self.get_tensor(run, "running_var")
        if moments is not None:
            mean = None if mean is None else moments[0] @ self.get_tensor(run, "avg").T
            variance = moments[1].mean(1, keepdim=True) * (row_count / (row_count - 1))
            for buffer, value in zip(running, (mean, variance)):
                if self.module.track_running_stats and buffer is not None:
                    buffer.lerp_(value, momentum)
        bias = self.get_tensor(run, "bias")
        shift = None if bias is None else bias @ self.get_tensor(run, "change_of_basis").T
        return mean, self.compute_scale(self.get_tensor(run, "weight"), variance), shift


class IrrepNormAdapter(_AffineNormAdapter):
    """`GNormBatchNorm` has one variance for each irrep of each field."""

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        if any(self.get_tensor(run, "change_of_basis") is not None for run in self.source.runs):
            raise UnsupportedError("a representation of it is not in the basis of its irreps")

    def compute_coefficients(self, run: Run, moments: Any, row_count: int, momentum: float) -> Coefficients:
        module, name = self.module, run.name.replace(".", "^")
        mean, variance = running = self.get_tensor(run, "running_mean"), self.get_tensor(run, "running_var")
        # `[trivial irrep, component]`
        selection = torch.eye(run.size).to(variance)[module._trivial_idxs[run.name]]
        if moments is not None:
            mean, squares = (
                moments[0] @ selection.T,
                moments[1] + moments[0].square() * (1 - selection.sum(0)),
            )
            variance = squares @ getattr(module, f"vars_aggregator_{name}") * (row_count / (row_count - 1))
            for buffer, value in zip(running, (mean, variance)):
                buffer.lerp_(value, momentum)
        scale, bias = (
            self.compute_scale(self.get_tensor(run, "weight"), variance),
            self.get_tensor(run, "bias"),
        )
        propagator = getattr(module, f"vars_propagator_{name}")
        return mean @ selection, scale @ propagator.T, None if bias is None else bias @ selection


class LengthNormAdapter(_AffineNormAdapter):
    """`NormBatchNorm` divides by its running variance in training too."""

    groups_by_size = True

    def compute_coefficients(self, run: Run, moments: Any, row_count: int, momentum: float) -> Coefficients:
        variance = getattr(self.module, f"{run.size}_running_var")
        weight = getattr(self.module, f"{run.size}_weight", None)
        if moments is not None:
            squares = (moments[1] + moments[0].square()).mean(1, keepdim=True)
            variance.lerp_(squares * (row_count / (row_count - 1)), momentum)
        return None, self.compute_scale(weight, variance)[0], None
