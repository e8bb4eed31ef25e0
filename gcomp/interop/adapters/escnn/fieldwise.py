"""Modules that compute each field of their result from a few columns of one row, as one kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from escnn.nn import GeometricTensor
from escnn.nn.modules.nonlinearities.gated1 import GATES_ID
from torch import nn

from gcomp.algebra.expression import Expr, StridedAccess, add_all, apply, combine, if_at_most, read
from gcomp.algebra.rowwise import OperandSpec, make_loop
from gcomp.interop.adapter import ChildEntry, UnsupportedError
from gcomp.interop.adapters.escnn import packing
from gcomp.interop.adapters.escnn.base import FieldAdapter
from gcomp.interop.adapters.escnn.packing import FieldLayout
from gcomp.interop.modules.kernel import PicklableOp
from gcomp.layers.framework.activations import FUNCTIONS
from gcomp.lowering.operations import create_op

# The (operand, column) pairs that one field of the result reads
Reads = Sequence[tuple[int, int]]
# Bounds on the size of a kernel, and so on its compile time
_MAX_LOOPS, _MAX_FOURIER_TERMS = 64, 2048
_FUNCTIONS = FUNCTIONS | {"<lambda>": lambda x: x / (x + 1)}


def _create_kernel(
    name: str,
    inputs: Sequence[int | OperandSpec],
    target: FieldLayout,
    reads: Sequence[Reads],
    function: Callable[[list[Expr]], Sequence[Expr]] = list,
) -> PicklableOp:
    """`function` maps the values of `reads[n]` to field n. Evenly spaced fields become lanes."""
    tables, loops = defaultdict(list), []
    for run in target.runs:
        for field in run.fields:
            operands, columns = zip(*reads[field], *((len(inputs), n) for n in target.field_columns[field]))
            tables[run.name, operands].append(columns)
    for (_, operands), table in tables.items():
        for lane_count, first, strides in _split_progressions(np.array(table)):
            accesses, count = list(map(StridedAccess, operands, first, strides)), operands.index(len(inputs))
            loops.append(
                make_loop(lane_count, zip(accesses[count:], function([*map(read, accesses[:count])])))
            )
    if len(loops) > _MAX_LOOPS:
        raise UnsupportedError(
            f"its fields are in {len(loops)} evenly spaced groups; the limit is {_MAX_LOOPS}"
        )
    return PicklableOp(create_op(name, inputs, target.width, loops))


def _split_progressions(table: np.ndarray) -> Iterator[tuple[int, list[int], list[int]]]:
    """Yield the length, the first row and the step of each run of rows that grow by equal steps."""
    while len(table):
        steps = np.diff(table, axis=0)
        length = 1 + int(np.cumprod(((steps == steps[:1]) & (steps > 0)).all(axis=1)).sum())
        yield length, table[0].tolist(), (steps[0] if length > 1 else 0 * table[0]).tolist()
        table = table[length:]


def _list_field_reads(layout: FieldLayout, operand: int = 0) -> list[list[tuple[int, int]]]:
    return [[(operand, column) for column in columns] for columns in layout.field_columns]


def _create_selection(source: FieldLayout, target: FieldLayout, channels: torch.Tensor) -> PicklableOp:
    """Channel n of the result is the source's channel `channels[n]`."""
    columns = source.columns[channels.flatten().long().tolist()][target.channels].tolist()
    reads = [[(0, columns[n]) for n in field] for field in target.field_columns]
    return _create_kernel("select", [source.width], target, reads)


def _trace_channels(module: Any) -> Any:
    """Apply the host's code to a pixel that holds the index of each channel."""
    x = torch.arange(module.in_type.size).to(next(module.buffers()).device, torch.float32)
    shape = 1, -1, *[1] * module.in_type.gspace.dimensionality
    return type(module).forward(module, GeometricTensor(x.view(shape), module.in_type))


def _find_function(function: Any) -> Callable[[Expr], Expr]:
    is_known = function.__module__.startswith(("torch", "escnn"))
    if not is_known or (name := function.__name__.rstrip("_")) not in _FUNCTIONS:
        raise UnsupportedError(f"its function, {function}, has no kernel")
    return _FUNCTIONS[name]


def _compute_length(components: Sequence[Expr]) -> Expr:
    """Its gradient is zero at zero."""
    square = add_all(x * x for x in components)
    return if_at_most(square, 0, 0, apply("sqrt", if_at_most(square, 0, 1, square)))


class _KernelAdapter(FieldAdapter):
    kernel: PicklableOp
    # The attribute that holds the module's function
    function_attribute = "_function"

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.function: Any = getattr(module, self.function_attribute, None)
        self.kernel = self.create_kernel(_list_field_reads(self.source))

    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        """`fields` has the reads of each field of the input."""
        raise NotImplementedError

    def find_fallback_reason(self, input: Any) -> str | None:
        is_replaced = getattr(self.module, self.function_attribute, None) is not self.function
        return "its function was replaced" if is_replaced else super().find_fallback_reason(input)

    def compute_weights(self) -> list[torch.Tensor]:
        return []

    def compute_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return self.kernel.op(rows, *(weight.flatten() for weight in self.compute_weights()), [len(rows)])


class PermutationAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        return _create_selection(self.source, self.target, _trace_channels(self.module).tensor)


class GroupPoolAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        maximum = partial(apply, "maximum")
        return _create_kernel(
            "group_max", [self.source.width], self.target, fields, lambda x: [reduce(maximum, x)]
        )


class NormPoolAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        return _create_kernel(
            "norm", [self.source.width], self.target, fields, lambda x: [_compute_length(x)]
        )


class FourierAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        function, module = _find_function(self.function), self.module
        self._is_unrolled = module.A.numel() + module.Ainv.numel() <= _MAX_FOURIER_TERMS

        def multiply(matrix: torch.Tensor, values: Sequence[Expr]) -> list[Expr]:
            return [combine(zip(row, values)) for row in (matrix * (matrix.abs() > 1e-12)).tolist()]

        def compute_field(x: list[Expr]) -> list[Expr]:
            return (
                multiply(module.Ainv, list(map(function, multiply(module.A, x)))) if self._is_unrolled else x
            )

        return _create_kernel("fourier_activation", [self.source.width], self.target, fields, compute_field)

    def compute_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if self._is_unrolled:
            return super().compute_rows(rows)
        samples = self.function(rows.unflatten(1, (self.source.runs[0].size, -1)).mT @ self.module.A.T)
        return (samples @ self.module.Ainv.T).mT.flatten(1)


class NormActivationAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        function = _find_function(self.function)

        def compute_field(values: list[Expr]) -> list[Expr]:
            bias, *x = values
            length, epsilon = _compute_length(x), read(StridedAccess(2, 0, 0))
            factor = function(length - bias) / if_at_most(length, epsilon, 1, length)
            return [component * if_at_most(length, epsilon, 0, factor) for component in x]

        # The biases are ordered by the size of their fields.
        positions = np.argsort(np.argsort(list(map(len, fields)), kind="stable")).tolist()
        inputs = self.source.width, OperandSpec(len(fields), "shared"), OperandSpec(1, "shared")
        reads = [[(1, position), *field] for position, field in zip(positions, fields)]
        return _create_kernel("norm_activation", inputs, self.target, reads, compute_field)

    def compute_weights(self) -> list[torch.Tensor]:
        log_bias, epsilon = self.module.log_bias, self.module.eps
        return [epsilon.new_zeros(len(self.module.in_type)) if log_bias is None else log_bias.exp(), epsilon]


class GateAdapter(_KernelAdapter):
    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        module = self.module
        if not module.drop_gates:
            raise UnsupportedError("it has drop_gates=False")
        indices = module.gates_indices.tolist()
        gates = self.source.columns[range(*indices) if module._contiguous[GATES_ID] else indices].tolist()
        gated = [field for field in fields if field[0][1] not in gates]
        # The gates are ordered by the size of their fields.
        positions = np.argsort(np.argsort(list(map(len, gated)), kind="stable")).tolist()
        reads = [[(0, gates[n]), (1, n), *field] for n, field in zip(positions, gated)]
        inputs = self.source.width, OperandSpec(len(gates), "shared")
        return _create_kernel(
            "gate", inputs, self.target, reads, lambda v: [x * apply("sigmoid", v[0] - v[1]) for x in v[2:]]
        )

    def compute_weights(self) -> list[torch.Tensor]:
        return [self.module.bias]


class UniformGateAdapter(GateAdapter):
    function_attribute = "gate_function"

    def create_kernel(self, fields: list[list[tuple[int, int]]]) -> PicklableOp:
        function, count = _find_function(self.function), self.module.n_gates

        def compute_field(values: list[Expr]) -> list[Expr]:
            gates = [function(gate - bias) for bias, gate in zip(values[:count], values[count:])]
            return [
                gates[n] * x for n, x in zip(self.module.expansion.argmax(1).tolist(), values[2 * count :])
            ]

        reads = [
            [*((1, index * count + n) for n in range(count)), *field] for index, field in enumerate(fields)
        ]
        inputs = self.source.width, OperandSpec(len(fields) * count, "shared")
        return _create_kernel("gate", inputs, self.target, reads, compute_field)


class MultipleAdapter(FieldAdapter):
    """Splits the fields and merges the results. Each branch has an adapter of its own."""

    @classmethod
    def list_covered_modules(cls, module: Any) -> list[ChildEntry]:
        branching: nn.Module = module.branching
        reshuffles = [(branching, name, child) for name, child in branching.named_children()]
        return [(module, "branching", branching), *reshuffles, (module, "merging", module.merging)]

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        parts = _trace_channels(module.branching)
        self._layouts = {label: FieldLayout(part.type) for label, part in parts.items()}
        self._splits = {
            n: _create_selection(self.source, self._layouts[n], x.tensor) for n, x in parts.items()
        }
        self._results = [FieldLayout(branch.out_type) for branch in module.merging.children()]
        reads = [field for n, layout in enumerate(self._results) for field in _list_field_reads(layout, n)]
        self._merge = _create_kernel("merge", [layout.width for layout in self._results], self.target, reads)

    def __call__(self, input: Any) -> Any:
        module, shape, rows = (
            self.module,
            packing.get_grid_shape(input),
            packing.read_rows(input, self.source),
        )
        types, results = module.branching.out_type, []
        for branch, labels, layout in zip(module.merging.children(), module.merging._labels, self._results):
            parts = ((self._splits[n].op(rows, [len(rows)]), self._layouts[n], types[n]) for n in labels)
            result = branch(*(packing.wrap_rows(part, shape, *form) for part, *form in parts))
            results.append(packing.read_rows(result, layout))
        merged = self._merge.op(*results, [len(results[0])])
        return packing.wrap_rows(merged, packing.get_grid_shape(result), self.target, module.out_type)
