"""Groups the writes of vector loops into passes, by the row access of their outputs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gcomp.algebra.expression import MatmulAccess, MemoryAccess, StridedAccess, intern_expr
from gcomp.algebra.rowwise import OperandSpec, RowAccess, VectorLoop, Write, varies_by_lane

Passes = dict[RowAccess, list[VectorLoop]]


class InterleavedAccess(NamedTuple):
    """A read of column `offset + lane // period * stride + lane % period * pitch`."""

    tensor: int
    offset: int
    stride: int
    period: int
    pitch: int


def group_into_passes(loops: Sequence[VectorLoop], operands: Sequence[OperandSpec]) -> Passes:
    passes: Passes = defaultdict(list)
    for loop in loops:
        lanes, writes = loop if has_matmul(loop) else _convert_scatter_to_gather(loop)
        by_access: dict[RowAccess, list[Write]] = defaultdict(list)
        for write in writes:
            by_access[get_row_access(write.destination, operands)].append(write)
        # Every pass visits each row once, so per-row writes can join another pass and share its loads. All
        # loops choose the same one, so that one workspace holds all values of a matrix product.
        if len(by_access) > 1 and (row_writes := by_access.pop("row", None)):
            by_access[min(by_access, key=str)].extend(row_writes)
        for access, group in by_access.items():
            passes[access].append(VectorLoop(lanes, tuple(group)))
    if "row" in passes and (index := _find_dominant_index(passes["row"], operands)) is not None:
        passes[index] += passes.pop("row")
    return passes


def has_matmul(loop: VectorLoop) -> bool:
    return any(isinstance(access, MatmulAccess) for access in loop.accesses)


def get_row_access(access: MemoryAccess | InterleavedAccess, operands: Sequence[OperandSpec]) -> RowAccess:
    """A `MatmulAccess` is per-row, since its value is in a workspace."""
    return "row" if isinstance(access, MatmulAccess) else operands[access.tensor].access


def _find_dominant_index(loops: Sequence[VectorLoop], operands: Sequence[OperandSpec]) -> int | None:
    """Return any index that addresses most elements: a program per target keeps those in registers."""
    counts: Counter[RowAccess] = Counter()
    for access, lanes in {(access, loop.lanes) for loop in loops for access in loop.accesses}:
        counts[get_row_access(access, operands)] += lanes if varies_by_lane(access) else 1
    return next((k for k, count in counts.items() if isinstance(k, int) and 2 * count > counts.total()), None)


def _convert_scatter_to_gather(loop: VectorLoop) -> VectorLoop:
    """If `loop` copies evenly spaced reads to interleaved columns, return a loop with a lane per column.

    The L1 cache coalesces strided loads, whereas each strided store goes through to memory.
    """
    period = len(loop.writes)
    copies = sorted((access, value.data) for access, value in loop.writes if value.op == "read")
    if not 1 < period == len(copies):
        return loop
    (first, source), pitch = copies[0], copies[1][1].offset - copies[0][1].offset
    outputs = [StridedAccess(first.tensors[0], first.offset + n, period) for n in range(period)]
    inputs = [source._replace(offset=source.offset + n * pitch) for n in range(period)]
    if copies != list(zip(outputs, inputs)) or not source.stride:
        return loop
    gather = InterleavedAccess(source.tensor, source.offset, source.stride, period, pitch)
    write = Write(outputs[0]._replace(stride=1), intern_expr("read", data=gather))
    return VectorLoop(loop.lanes * period, (write,))
