"""Permutes the columns of a row in registers. A transpose of n vectors takes about n log n shuffles."""

from collections.abc import Iterator
from typing import NamedTuple

from gcomp.algebra.expression import StridedAccess
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.cpu.builder import CpuKernelBuilder, count_programs, split_into_vectors
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.module_builder import ModuleBuilder

# The code size grows with the row width.
_MAX_WIDTH = 2048
# Up to this stride, the general row-wise schedule is memory-bound already.
_MAX_SHORT_STRIDE = 8
_INSTRUCTIONS_PER_VECTOR = 8


class _Register(NamedTuple):
    """`lanes` maps each output column that `vector` holds to its lane."""

    vector: Value
    lanes: dict[int, int]


def permute(builder: CpuKernelBuilder, source: Buffer, output: Buffer, row: Value, order: list[int]) -> None:
    """Emit `output[row, n] = source[row, order[n]]`. The two buffers may be the same."""
    width, start = builder.target.lanes, builder.define(row * len(order))
    output_columns, registers = {column: n for n, column in enumerate(order)}, []
    for offset, length in split_into_vectors(len(order), width):
        vector = builder.load(source, start + offset + ir.lanes(length))
        if length < width:
            vector = ir.shuffle([vector], (lane % length for lane in range(width)))
        registers.append(_Register(vector, {output_columns[offset + lane]: lane for lane in range(length)}))
    for columns, vector in _sort_columns(registers, range(len(order)), width):
        for offset, length in split_into_vectors(len(columns), width):
            part = vector if length == width else ir.shuffle([vector], range(offset, offset + length))
            builder.store(output, start + (columns.start + offset) + ir.lanes(length), part)


def _sort_columns(registers: list[_Register], columns: range, width: int) -> Iterator[tuple[range, Value]]:
    """Yield the output vectors of `columns`: pack those into few registers, then recurse on each half."""
    groups: list[list[_Register]] = []
    for vector, lanes in registers:
        if selected := {column: lane for column, lane in lanes.items() if column in columns}:
            if not groups or len(selected) + sum(len(register.lanes) for register in groups[-1]) > width:
                groups.append([])
            groups[-1].append(_Register(vector, selected))
    if len(columns) <= width:
        yield columns, _merge_registers(groups[0], width).vector
        return
    packed = [_merge_registers(group, width) if len(group) > 1 else group[0] for group in groups]
    middle = -(-len(columns) // width) // 2 * width
    yield from _sort_columns(packed, columns[:middle], width)
    yield from _sort_columns(packed, columns[middle:], width)


def _merge_registers(registers: list[_Register], width: int) -> _Register:
    """Return one register with all their columns, in ascending order."""
    sources = {c: n * width + lane for n, (_, lanes) in enumerate(registers) for c, lane in lanes.items()}
    indices = [sources[column] for column in sorted(sources)] + [0] * (width - len(sources))
    vector = ir.shuffle((register.vector for register in registers), indices)
    return _Register(vector, {column: lane for lane, column in enumerate(sorted(sources))})


def match_permutation(op: RowwiseOp) -> list[int] | None:
    """If `op` only permutes its columns, with a long stride, return the source of each output column."""
    spec = op.tensors[0]
    if op.inputs != (spec,) or op.outputs != (spec,) or spec.access != "row" or spec.width > _MAX_WIDTH:
        return None
    pairs, max_stride = [], 0
    for lanes, writes in op.loops:
        for store, value in writes:
            if not (isinstance(store, StridedAccess) and isinstance(load := value.data, StridedAccess)):
                return None
            pairs += [(store.offset + n * store.stride, load.offset + n * load.stride) for n in range(lanes)]
            max_stride = max(max_stride, store.stride, load.stride)
    is_permutation = all(sorted(columns) == list(range(spec.width)) for columns in zip(*pairs))
    order = [source for _, source in sorted(pairs)]
    return order if is_permutation and max_stride > _MAX_SHORT_STRIDE else None


def schedule_permutation(op: RowwiseOp, order: list[int], target: CpuTarget) -> ir.KernelModule:
    operands = ModuleBuilder(op, ["threads"])
    work = operands.sizes["rows"] * (_INSTRUCTIONS_PER_VECTOR * target.count_vectors(len(order)))
    builder = CpuKernelBuilder(operands.kernel_module, target, "rows", count_programs(work))
    with builder.loop(*builder.partition(operands.sizes["rows"])) as row:
        permute(builder, operands.inputs[0], operands.outputs[0], row, order)
    return operands.kernel_module
