"""Estimates how often a statement runs, by evaluating the enclosing loop bounds and conditions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gcomp.kernel import ir

# Returns the elements of an index buffer at the given offsets.
Contents = Callable[[np.ndarray], np.ndarray]

# Up to this many executions are enumerated. Larger counts are sampled uniformly.
_MAX_SAMPLES = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_FUNCTIONS = {op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq")}
_FUNCTIONS |= {"min": np.minimum, "max": np.maximum, "and": np.logical_and, "or": np.logical_or}
_FUNCTIONS |= {"select": np.where, "narrow": np.asarray}


@dataclass(frozen=True)
class TripCounts:
    """A program point runs `count` times. `counters` has the program index and the loop counters of
    `sample_count` of those executions.

    A variable is assumed to keep its initial value, or the value that a branch assigns. A loop or a
    condition that depends on any other computed value is assumed to run once.
    """

    sizes: Mapping[str, int]
    contents: Mapping[ir.Buffer, Contents]
    count: int = 1
    sample_count: int = 1
    counters: Mapping[ir.Value | str, np.ndarray] = field(default_factory=dict)
    variables: Mapping[ir.Variable, ir.Value] = field(default_factory=dict)

    def evaluate_size(self, value: ir.Value) -> int:
        """Evaluate an expression in the sizes."""
        return int(self._evaluate(value, 0)[0])

    def programs(self, kernel: ir.Kernel) -> TripCounts:
        return self._repeat("program", np.zeros(1, int), self._evaluate(kernel.programs, 1), 1)

    def enter_loop(self, loop: ir.Loop) -> TripCounts:
        trips = self._evaluate(ir.ceil_div(ir.maximum(loop.stop - loop.start, 0), loop.step), 1)
        return self._repeat(loop.counter, self._evaluate(loop.start, 0), trips, loop.step)

    def after_assignment(self, assignment: ir.Assign) -> TripCounts:
        return replace(self, variables={assignment.variable: assignment.value, **self.variables})

    def after_branch(self, branch: ir.If) -> TripCounts:
        variables = dict(self.variables)
        for statement in branch.body:
            if isinstance(statement, ir.Assign) and statement.variable in variables:
                otherwise = variables[statement.variable]
                variables[statement.variable] = ir.select(branch.condition, statement.value, otherwise)
        return replace(self, variables=variables)

    def enter_branch(self, condition: ir.Value) -> TripCounts:
        return self._repeat(condition, np.zeros(self.sample_count, int), self._evaluate(condition, 1), 0)

    def _repeat(self, counter: ir.Value | str, start: np.ndarray, trips: np.ndarray, step: int) -> TripCounts:
        ends, total = np.cumsum(trips), int(trips.sum())
        samples = np.arange(min(total, _MAX_SAMPLES))
        if total > _MAX_SAMPLES:  # An irrational stride cannot alias with the period of a tiling.
            samples = (samples * _GOLDEN_RATIO % 1 * total).astype(int)
        outer = np.searchsorted(ends, samples, side="right")
        counters = {key: values[outer] for key, values in self.counters.items()}
        counters[counter] = start[outer] + (samples - (ends - trips)[outer]) * step
        count = self.count * total // max(self.sample_count, 1)
        return replace(self, count=count, sample_count=len(samples), counters=counters)

    def _evaluate(self, root: ir.Value, default: int) -> np.ndarray:
        values: dict[ir.Value, Any] = {}
        for value in ir.walk([root]):
            values[value] = self._evaluate_node(value, [values[arg] for arg in value.args])
            if values[value] is None:
                return np.full(self.sample_count, default)
        return np.broadcast_to(values[root], self.sample_count).astype(int)

    def _evaluate_node(self, value: ir.Value, args: list[Any]) -> Any:
        match value.op:
            case "constant":
                return value.data
            case "size":
                return self.sizes[value.data]
            case "host":
                return self._evaluate(value.data, 0)
            case "program" | "counter":
                return self.counters["program" if value.op == "program" else value]
            case "state" if value.kind == "index" and not value.shape and value.data in self.variables:
                return self._evaluate(self.variables[value.data], 0)
            case "load" if value.data.contents:
                return np.take(value.data.contents, args[0], mode="clip")
            case "load" if value.data in self.contents:
                return self.contents[value.data](args[0])
        return _FUNCTIONS[value.op](*args) if value.op in _FUNCTIONS else None
