"""The GPU schedule of a row-wise op.

`products` extracts the writes that are pure matrix products. `passes` groups the other writes by their row
access, and `stages` moves the products inside them into workspaces. `product_tasks` and `vector_tasks` tile
the work, and `product_program` and `vector_program` emit one tile. `traversals` and `segments` loop over
rows, `outputs` keeps the stores of different programs disjoint, and `assembly` orders the kernels.
"""

from typing import Any

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.kernel import ir
from gcomp.schedule.gpu.counts import count_kernels
from gcomp.schedule.gpu.rows.assembly import ModuleAssembler
from gcomp.schedule.gpu.rows.spans import fold_spans, remove_spans
from gcomp.schedule.gpu.rows.stages import build_stages
from gcomp.schedule.gpu.rows.task import Config, ProductTiling
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.gpu.time_model import predict_kernel_seconds

# Schedules are compared at fixed sizes, since the selection must not depend on the sizes of a call.
_NOMINAL_ROW_COUNT, _NOMINAL_TARGET_COUNT = 120_000, 3000
# The default follows measurements. The alternative replaces it if faster by the time model's median error.
_MIN_SPEEDUP = 1.2
_DEFAULT_CONFIG, _ALTERNATIVE_CONFIG = Config(), Config(register_budget=208)


def list_configs(op: RowwiseOp, target: GpuTarget) -> list[Config]:
    """Return the configuration to use without tuning, then the default with one change at a time."""
    changes: list[dict[str, Any]] = [{}]
    stages = build_stages(op).stages
    accesses = [access for stage in stages for access in stage.passes]
    if any(isinstance(access, int) for access in accesses):
        changes += [{"prefetch": True}, {"keep_paths": False}]
    if accesses:
        changes += [{"max_elements": count} for count in (2, 1)]
        changes += [{"register_budget": count} for count in (96, 208)]
    if stages[0].products or (len(stages) > 1 and not op.index_count):
        changes += [{"product": ProductTiling(rows=128, warps=8)}]
        changes += [{"product": ProductTiling(stages=count)} for count in (1, 3)]
    if op.index_count and any(stage.products for stage in stages[1:]):
        changes += [{"row_gradient": ProductTiling(rows=128, stages=3, split_float16=True)}]
        changes += [{"matrix_gradient": ProductTiling(stages=3, split_float16=True)}]
    best = _DEFAULT_CONFIG
    # Only an op over edges, which has at least two indices, runs long enough to justify scheduling it again.
    if op.index_count > 1:
        alternative_seconds = predict_seconds(op, target, _ALTERNATIVE_CONFIG)
        if _MIN_SPEEDUP * alternative_seconds < predict_seconds(op, target, best):
            best = _ALTERNATIVE_CONFIG
    return list(dict.fromkeys([best, *(Config(**change) for change in changes)]))


def predict_seconds(op: RowwiseOp, target: GpuTarget, config: Config) -> float:
    classes = {spec.class_index for spec in op.inputs}
    sizes = [_NOMINAL_ROW_COUNT]
    sizes += [_NOMINAL_ROW_COUNT if k in classes else _NOMINAL_TARGET_COUNT for k in range(op.index_count)]
    counts = count_kernels(op, build_module(op, target, config), sizes, target)
    return sum(map(predict_kernel_seconds, counts.values()))


def build_module(op: RowwiseOp, target: GpuTarget, config: Config) -> ir.KernelModule:
    return fold_spans(op, ModuleAssembler(remove_spans(op), target, config).build_module())
