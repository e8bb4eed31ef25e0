"""The addresses, loads and stores of a row-wise operation's operands. No two programs write one element."""

from collections import defaultdict
from collections.abc import Iterable

from gcomp.algebra.expression import MemoryAccess, StridedAccess
from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.schedule.cpu.builder import Strip
from gcomp.schedule.cpu.rows.reductions import PrivatizedOutput
from gcomp.schedule.cpu.rows.tiles import Row, TileBuilder

# A sum over all rows starts a new partial sum after this many rows, to bound its rounding error.
_ROWS_PER_PARTIAL = 1024
# Up to this stride, contiguous loads and shuffles are faster than a gather or a scatter.
_MAX_SHUFFLED_STRIDE = 16

# A condition that is known at compile time, or a mask.
Condition = bool | Value
# Accesses whose lanes interleave, as the components of an irrep do in the `mul_ir` layout.
InterleaveGroup = list[StridedAccess]


class Memory:
    """Outputs that are accessed by row or by the sort index are written in place. A shared output has partial
    sums for each program, which are reduced at the end. The other outputs are privatized."""

    def __init__(self, builder: TileBuilder) -> None:
        op, operands, in_place = builder.op, builder.operands, ("row", builder.sort_index)
        self.builder, self.specs, self.buffers = builder, op.tensors, operands.inputs + operands.outputs
        self.privatized: dict[int, PrivatizedOutput] = {}
        # The intermediates that are zeroed for each tile
        self._zeroed_tiles: list[int] = []
        self._reductions: dict[int, ir.ReducePartials] = {}
        # The column ranges of each output that have no write yet. The first write stores; later ones add.
        self._unwritten: dict[int, set[range]] = defaultdict(set)
        for tensor, output in enumerate(operands.outputs, len(op.inputs)):
            width, access = op.tensors[tensor].width, op.tensors[tensor].access
            writes = [(a, lanes) for lanes, writes in op.loops for a, _ in writes if op.target(a) == tensor]
            ranges = {_get_columns(*write) for write in writes}
            if access in in_place and sorted(n for columns in ranges for n in columns) == list(range(width)):
                self._unwritten[tensor] = ranges
            elif tensor in builder.tile_operands:
                self._zeroed_tiles.append(tensor)
            elif access in in_place or not any(isinstance(write, StridedAccess) for write, _ in writes):
                output.zeroed = True
            elif access != "shared":
                self.privatized[tensor] = PrivatizedOutput(builder, tensor)
            else:
                partial_count = builder.programs + builder.row_count // _ROWS_PER_PARTIAL
                self.buffers[tensor] = operands.allocate("partials", "real", (partial_count, width), True)
                self._reductions[tensor] = ir.ReducePartials(output, self.buffers[tensor])
        self._zero_empty_segments()

    def _zero_empty_segments(self) -> None:
        """An empty segment gets no first write, so its output row must be zeroed."""
        builder, sort_index = self.builder, self.builder.sort_index
        outputs = [tensor for tensor in self._unwritten if self.specs[tensor].access == sort_index]
        if sort_index is None or not outputs:
            return
        starts = builder.operands.indices[sort_index].starts
        with (
            builder.loop(*builder.partition(builder.segment_counts[sort_index])) as segment,
            builder.if_then(ir.equal(builder.load(starts, segment), builder.load(starts, segment + 1))),
        ):
            for tensor in outputs:
                width = self.specs[tensor].width
                builder.zero_row(self.buffers[tensor], segment * width, width)

    def begin_tile(self) -> None:
        for output in self.privatized.values():
            output.zero_new_rows()
        for tensor in self._zeroed_tiles:
            with self.builder.loop(0, self.builder.tile_length) as position:
                address = self.builder.tile_operands[tensor].locate(position)
                self.builder.zero_row(*address, self.specs[tensor].width)

    def add_reductions(self) -> None:
        self.builder.module.steps += self._reductions.values()
        for output in self.privatized.values():
            output.add_reduction_kernel()

    def register_write(self, row: Row, access: StridedAccess, lanes: int) -> Condition:
        """Return whether the destination is initialized. Call once for each write, in program order."""
        unwritten, columns = self._unwritten[access.tensor], _get_columns(access, lanes)
        if columns not in unwritten:
            return True
        unwritten.remove(columns)
        return False if self.specs[access.tensor].access == "row" else row.continues_segment

    def get_row_start(self, row: Row, tensor: int, column: int = 0) -> Value:
        """Return the offset to which `column`, or any column of the same operand row, is added."""
        if tensor in self.builder.tile_operands:
            return self.builder.tile_operands[tensor].at(row.position)
        access, first_column = self.specs[tensor].locate_row(column)
        index = row.indices[access]
        if tensor in self._reductions:
            index += self.builder.program + self.builder.tile_start // _ROWS_PER_PARTIAL
        base = self.privatized[tensor].start if tensor in self.privatized else 0
        return index * self.specs[tensor].width + base - first_column

    def prefetch(self, row: Row, groups: Iterable[InterleaveGroup], strip: Strip) -> None:
        """Prefetch the same columns of a later row. The hardware prefetcher stops at page boundaries."""
        line_size = self.builder.target.line_size
        for tensor, offset, stride in dict.fromkeys(group[0] for group in groups):
            if self.specs[tensor].access == "row" and tensor not in self.builder.tile_operands:
                start = row.prefetch_index * self.specs[tensor].width + strip.start * stride
                for line in range(0, min(stride, _MAX_SHUFFLED_STRIDE) * strip.length, line_size):
                    self.builder.prefetch(self.buffers[tensor], start + (offset + line))

    def load_sum(
        self, tensor: int, offsets: Value, mask: Value | None, is_initialized: Condition
    ) -> Value | None:
        """Load an output's current value, which is zero or None where it is not initialized."""
        if not isinstance(is_initialized, Value):
            return self.builder.load(self.buffers[tensor], offsets, mask) if is_initialized else None
        if not offsets.shape:
            return ir.select(is_initialized, self.builder.load(self.buffers[tensor], offsets), 0.0)
        mask = is_initialized if mask is None else is_initialized & mask
        return self.builder.load(self.buffers[tensor], offsets, mask)

    def add_to(
        self, tensor: int, offsets: Value, value: Value, mask: Value | None, is_initialized: Condition
    ) -> None:
        old = self.load_sum(tensor, offsets, mask, is_initialized)
        self.builder.store(self.buffers[tensor], offsets, value if old is None else old + value, mask)

    def load_group(self, group: InterleaveGroup, row_start: Value, strip: Strip) -> list[Value]:
        """Return the value of each access of `group` in `strip`."""
        (tensor, offset, stride), load = group[0], self.builder.load
        buffer, start = self.buffers[tensor], row_start + offset
        if not is_shuffled(group[0]):
            return [load(buffer, strip.at(start, stride), strip.mask)]
        vectors = [load(buffer, part.at(start), part.mask) for part in _list_contiguous_strips(group, strip)]
        lanes = [min(lane, strip.length - 1) * stride for lane in range(strip.width)]
        return [ir.shuffle(vectors, (lane + access.offset - offset for lane in lanes)) for access in group]

    def add_to_group(
        self, writes: dict[StridedAccess, tuple[Value, Condition]], start: Value, strip: Strip
    ) -> None:
        """`writes` has the value and the `is_initialized` condition of each access of an interleave group."""
        (tensor, offset, stride), *_ = group = list(writes)
        values, conditions = zip(*writes.values())
        # A group with gaps can be written contiguously only by adding zeros to initialized elements.
        if len(set(conditions)) > 1 or (len(group) < stride and conditions[0] is not True):
            for access, (value, condition) in writes.items():
                self.add_to(tensor, strip.at(start + access.offset, stride), value, strip.mask, condition)
            return
        sources = {access.offset - offset: index for index, access in enumerate(group)}
        vectors = (*values, ir.zeros((strip.width,)))
        for index, part in enumerate(_list_contiguous_strips(group, strip)):
            elements = range(index * strip.width, (index + 1) * strip.width)
            lanes = (sources.get(n % stride, len(values)) * strip.width + n // stride for n in elements)
            self.add_to(tensor, part.at(start + offset), ir.shuffle(vectors, lanes), part.mask, conditions[0])


def _get_columns(access: MemoryAccess, lanes: int) -> range:
    if isinstance(access, StridedAccess):
        return range(access.offset, access.offset + (lanes - 1) * access.stride + 1, access.stride or 1)
    return range(access.start, access.start + access.depth)


def _list_contiguous_strips(group: InterleaveGroup, strip: Strip) -> list[Strip]:
    """Return the strips, relative to the first access of `group`, that cover its lanes in `strip`."""
    (_, offset, stride), width = group[0], strip.width
    length = (strip.length - 1) * stride + group[-1].offset - offset + 1
    return [Strip(strip.start * stride + n, min(length - n, width), width) for n in range(0, length, width)]


def is_shuffled(access: StridedAccess) -> bool:
    return 1 < access.stride <= _MAX_SHUFFLED_STRIDE


def find_interleave_groups(accesses: Iterable[StridedAccess]) -> dict[StridedAccess, InterleaveGroup]:
    """Return the group of each access."""
    groups: dict[StridedAccess, InterleaveGroup] = {}
    group: InterleaveGroup = []
    for access in sorted(accesses, key=lambda access: (access.tensor, access.stride, access.offset)):
        is_compatible = group and (group[0].tensor, group[0].stride) == (access.tensor, access.stride)
        if not (is_compatible and access.offset - group[0].offset < access.stride <= _MAX_SHUFFLED_STRIDE):
            group = []
        group.append(access)
        groups[access] = group
    return groups
