"""The GPU schedules. They use no atomics, so results are bitwise reproducible."""

from importlib import import_module
from types import ModuleType
from typing import Any

from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.kernel.ir import KernelModule
from gcomp.schedule.gpu import tuning
from gcomp.schedule.gpu.target import GpuTarget


def _import_scheduler(operation: Operation) -> ModuleType:
    return import_module(f"{__name__}.{'rows' if isinstance(operation, RowwiseOp) else 'convolution'}")


def list_candidates(operation: Operation, target: GpuTarget) -> list[Any]:
    """Return the configurations to benchmark: the default, then the others by increasing predicted time."""
    scheduler = _import_scheduler(operation)
    default, *others = scheduler.list_configs(operation, target)
    if isinstance(operation, RowwiseOp):
        others.sort(key=lambda config: scheduler.predict_seconds(operation, target, config))
    return [default, *others]


def select_config(operation: Operation, target: GpuTarget) -> Any:
    """Return the configuration in the tuning tables, or else the default."""
    configs = _import_scheduler(operation).list_configs(operation, target)
    return tuning.select_candidate(operation, target, configs)


def schedule(operation: Operation, target: GpuTarget, config: Any = None) -> KernelModule:
    config = config or select_config(operation, target)
    return _import_scheduler(operation).build_module(operation, target, config)
