"""The row-wise operation: the same sparse expressions on every row (edge, node or pixel) of its operands.

    outputs = 0
    for row in range(row_count):
        for loop in loops:
            for lane in range(loop.lanes):
                for destination, value in loop.writes:
                    destination[row, lane] += value[row, lane]

Gathers, scatters and reductions over rows or lanes are all expressed by the memory accesses, so the
derivative of a row-wise operation is a row-wise operation.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gcomp.algebra.expression import (
    ZERO,
    Expr,
    MatmulAccess,
    MemoryAccess,
    StridedAccess,
    add_all,
    read,
    substitute,
    walk,
)

RowAccess = Literal["row", "shared"] | int | tuple[int, ...]


class OperandSpec(NamedTuple):
    """The row width of an operand, and the rows that each iteration accesses. `access` is:

    - `row`: the current row of a `[row_count, width]` tensor.
    - `shared`: all of a `[width]` tensor.
    - An integer k: the row that index k selects, in a `[sizes[1 + k] + span - 1, width]` tensor, concatenated
      with the next `span - 1` rows.
    - A tuple of integers: the rows that those indices select, concatenated. CPU schedules only.

    `class_index` is a hint on a `row` input: rows with equal values of that index are equal, and those values
    are below the row count. A schedule may then multiply only one row of each class by a matrix.
    """

    width: int
    access: RowAccess = "row"
    span: int = 1
    class_index: int | None = None

    @property
    def indices(self) -> tuple[int, ...]:
        if isinstance(self.access, str):
            return ()
        return (self.access,) if isinstance(self.access, int) else self.access

    @property
    def columns(self) -> int:
        return self.width * self.span * max(len(self.indices), 1)

    def locate_row(self, column: int) -> tuple[RowAccess, int]:
        """Return the access that selects the row holding `column`, and the first column of that row."""
        if isinstance(self.access, tuple):
            return self.access[column // self.width], column // self.width * self.width
        return self.access, 0


class Write(NamedTuple):
    destination: MemoryAccess
    value: Expr


class VectorLoop(NamedTuple):
    """Related writes, such as one path of a tensor product. Schedules merge loops but never split an
    expression, so a loop should be small."""

    lanes: int
    writes: tuple[Write, ...]

    @property
    def reads(self) -> list[MemoryAccess]:
        return [expr.data for expr in walk(write.value for write in self.writes) if expr.op == "read"]

    @property
    def accesses(self) -> list[MemoryAccess]:
        return self.reads + [write.destination for write in self.writes]

    def remap_operands(self, mapping: dict[int, int]) -> VectorLoop:
        roots = (write.value for write in self.writes)
        values = substitute(roots, lambda access: read(access.remap_operands(mapping)))
        destinations = (write.destination.remap_operands(mapping) for write in self.writes)
        return VectorLoop(self.lanes, tuple(map(Write, destinations, values)))


def make_loop(lanes: int, writes: Iterable[tuple[MemoryAccess, Expr]]) -> VectorLoop:
    """Return a loop with the writes to each destination summed, and writes of zero removed."""
    terms: dict[MemoryAccess, list[Expr]] = {}
    for access, value in writes:
        terms.setdefault(access, []).append(value)
    sums = (Write(access, add_all(values)) for access, values in terms.items())
    return VectorLoop(lanes, tuple(write for write in sums if write.value is not ZERO))


@dataclass(frozen=True)
class RowwiseOp:
    """Operands are numbered inputs first, then outputs. The sizes of a call are the row count, then the
    segment count of each index: the exclusive upper bound of its values."""

    name: str
    inputs: tuple[OperandSpec, ...]
    outputs: tuple[OperandSpec, ...]
    loops: tuple[VectorLoop, ...]
    index_count: int = 0

    @property
    def tensors(self) -> tuple[OperandSpec, ...]:
        return self.inputs + self.outputs

    @property
    def size_names(self) -> tuple[str, ...]:
        return ("rows", *(f"targets{k}" for k in range(self.index_count)))

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """The shapes of the inputs, then of the outputs."""
        return [
            (tensor.width,)
            if tensor.access == "shared"
            else (sizes[1 + tensor.indices[0] if tensor.indices else 0] + tensor.span - 1, tensor.width)
            for tensor in self.tensors
        ]

    def target(self, access: MemoryAccess) -> int:
        """Return the index of the operand that a write to `access` modifies."""
        return max(access.tensors)

    def remove_unused_operands(self) -> tuple[RowwiseOp, list[int], list[int]]:
        """Return the operation without unused operands, and the indices of the kept inputs and outputs."""
        loops = [loop for loop in self.loops if loop.writes]
        used = sorted({operand for loop in loops for access in loop.accesses for operand in access.tensors})
        mapping = {old: new for new, old in enumerate(used)}
        inputs = [n for n in used if n < len(self.inputs)]
        outputs = [n - len(self.inputs) for n in used[len(inputs) :]]
        result = replace(
            self,
            inputs=tuple(self.inputs[n] for n in inputs),
            outputs=tuple(self.outputs[n] for n in outputs),
            loops=tuple(loop.remap_operands(mapping) for loop in loops),
        )
        return result, inputs, outputs

    def verify(self) -> None:
        """Raise ValueError unless every access is in bounds. Kernels do not check."""
        for index, spec in enumerate(self.tensors):
            if spec.span != 1 and not isinstance(spec.access, int):
                raise ValueError(f"{self.name}: operand {index} is {spec}; span > 1 requires a single index")
            is_row_input = spec.access == "row" and index < len(self.inputs)
            if spec.class_index not in (None, *range(self.index_count * is_row_input)):
                raise ValueError(f"{self.name}: operand {index} is {spec}; class_index is invalid for it")
        for loop in self.loops:
            accesses = [(access, 0) for access in loop.reads] + [(access, 1) for access, _ in loop.writes]
            for access, expected_output_count in accesses:
                output_count = sum(operand >= len(self.inputs) for operand in access.tensors)
                if output_count != expected_output_count or not self._is_in_bounds(access, loop.lanes):
                    raise ValueError(f"{self.name}: invalid access {access} in a loop of {loop.lanes} lanes")

    def _is_in_bounds(self, access: MemoryAccess, lanes: int) -> bool:
        if lanes < 1 or min(access) < 0:
            return False
        if isinstance(access, StridedAccess):
            spec, last = self.tensors[access.tensor], access.offset + (lanes - 1) * access.stride
            if last >= spec.columns:
                return False
            is_single_row = access.offset // spec.width == last // spec.width
            return len(spec.indices) <= 1 or (access.stride <= 1 and is_single_row)
        rows, matrix = self.tensors[access.rows], self.tensors[access.matrix]
        return (
            (rows.access, matrix.access) == ("row", "shared")
            and lanes <= access.pitch
            and access.start < access.start + access.depth <= rows.width
            and access.offset + (access.depth - 1) * access.pitch + lanes <= matrix.width
        )


def varies_by_lane(access: MemoryAccess) -> bool:
    return isinstance(access, MatmulAccess) or access.stride != 0
