"""Register-tiled matrix multiplication between padded scratch buffers, and the packing of its operands."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.cpu.builder import CpuKernelBuilder, Matrix, Strip
from gcomp.schedule.cpu.target import CpuTarget

# A row count that is known only at run time is rounded up to a multiple of a divisor of this.
ROW_MULTIPLE = 24
# The rows that a row-wise operation multiplies at a time
TILE_ROW_COUNT = 2 * ROW_MULTIPLE
# In multiply-adds: a load in the inner loop, a pairwise horizontal add of two vectors, and a store.
_LOAD_COST, _MERGE_COST, _STORE_COST = 1.05, 2.0, 2.0


class IndirectMatrix(NamedTuple):
    """A matrix whose rows consist of runs of `run_length` elements, at offsets `starts[row, run]`."""

    buffer: Buffer
    starts: Matrix
    run_length: int


class PanelMatrix(NamedTuple):
    """A `[depth, columns]` matrix, stored as consecutive row-major panels that are as wide as the register
    tiles. So a matmul reads it sequentially, which matters once it is too large for the cache."""

    storage: Matrix
    target: CpuTarget
    depth: int
    columns: int
    origin: tuple[Operand, Operand] = (0, 0)

    def shift(self, row: Operand, column: Operand) -> "PanelMatrix":
        return self._replace(origin=(self.origin[0] + row, self.origin[1] + column))

    def get_panel(self, column: Operand, width: int) -> Matrix:
        return Matrix(self.storage.buffer, self.storage.start + column * self.depth, width)

    def locate(self, row: Operand, strip: Strip) -> tuple[Buffer, Value]:
        column, first, offset = strip.start + self.origin[1], 0, ir.lift(0)
        for count, vectors in _split_columns(self.target, self.columns, 1):
            width = vectors * self.target.lanes
            within = (column - first) % width
            candidate = self.get_panel(column - within, width).at(row + self.origin[0], within)
            offset = ir.select(column < first, offset, candidate) if first else candidate
            first += count * width
        return self.storage.buffer, offset + ir.lanes(strip.width)


class Matmul(NamedTuple):
    """`c = a @ b`, or `c += a @ b` if `accumulates`, for a `shape` of (rows, depth, columns).

    The rows of `b` and `c` are contiguous and padded to full vectors. With `fold` > 1, each column takes
    `fold` lanes, one for each of as many depth steps, so that few columns still fill the vectors. Then `b`
    comes from `pack_folded`, and the rows of `a` are contiguous and padded with zeros.
    """

    a: Matrix | IndirectMatrix
    b: Matrix | PanelMatrix
    c: Matrix
    shape: tuple[Operand, Operand, int]
    accumulates: bool = False
    fold: int = 1

    def emit(self, builder: CpuKernelBuilder, before_tile: Callable[[], None] = lambda: None) -> None:
        """`before_tile` emits statements to run before each register tile."""
        target, c, (rows, _, columns) = builder.target, self.c, self.shape
        for vector, width in _iterate_chunks(builder, _split_columns(target, columns, self.fold)):
            for row, height in _iterate_rows(builder, rows, _get_tile_height(target, width)):
                before_tile()
                start = c.at(row, vector * (target.lanes // self.fold))
                for i, sums in enumerate(self._emit_tile(builder, row, height, vector, width)):
                    for j, value in enumerate(_sum_adjacent_lanes(sums, self.fold)):
                        offsets = start + (i * c.row_stride + j * target.lanes) + ir.lanes(target.lanes)
                        (builder.add_to if self.accumulates else builder.store)(c.buffer, offsets, value)

    def _emit_tile(
        self, builder: CpuKernelBuilder, row: Value, height: int, vector: Value, width: int
    ) -> list[list[Value]]:
        """Return the sums of the register tile of `height` rows and `width` vectors."""
        lane_count, lanes = builder.target.lanes, ir.lanes(builder.target.lanes)
        a, b, fold, column = self.a, self.b, self.fold, vector * lane_count
        b = b.get_panel(column, width * lane_count) if isinstance(b, PanelMatrix) else b.shift(0, column)
        sums = [[builder.variable(ir.zeros(lanes.shape)) for _ in range(width)] for _ in range(height)]
        for step, row_starts in self._iterate_depth(builder, row, height):
            b_vectors = [builder.load(b.buffer, b.at(step) + n * lane_count + lanes) for n in range(width)]
            if isinstance(self.b, PanelMatrix):
                # The register tiles of one tile of rows fetch the next panel between them.
                stride = -(-b.row_stride * height // TILE_ROW_COUNT)
                builder.prefetch(
                    b.buffer, b.at(self.b.depth) + (row // height * self.b.depth + step) * stride
                )
            for start, row_sums in zip(row_starts, sums):
                factor = builder.load(a.buffer, start + ir.lanes(fold) if fold > 1 else start)
                if fold > 1:
                    factor = ir.shuffle([factor], (lane % fold for lane in range(lane_count)))
                for variable, b_vector in zip(row_sums, b_vectors):
                    builder.accumulate(variable, factor * b_vector)
        return [[builder.state(variable) for variable in row_sums] for row_sums in sums]

    def _iterate_depth(
        self, builder: CpuKernelBuilder, row: Value, height: int
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Yield the row of `b`, and the offset in `a` for each row of the register tile."""
        a, depth, fold = self.a, self.shape[1], self.fold
        if isinstance(a, Matrix):
            with builder.loop(0, ir.ceil_div(depth, fold)) as step:
                yield step, [a.at(row, step * fold) + n * a.row_stride for n in range(height)]
            return
        with builder.loop(0, depth // a.run_length) as run:
            entries = a.starts.shift(row, run)
            starts = [builder.load(*entries.locate(n)) for n in range(height)]
            first_step = builder.define(run * (a.run_length // fold))
            with builder.loop(0, a.run_length // fold) as step:
                yield first_step + step, [start + step * fold for start in starts]


def _get_max_tile_width(target: CpuTarget) -> int:
    """In vectors."""
    return target.register_count // 8


def _get_tile_height(target: CpuTarget, width: int) -> int:
    return min(target.accumulator_count // width, 12)


def _split_evenly(length: int, max_size: int) -> list[tuple[int, int]]:
    """Return the (count, size) of chunks that cover `length` and differ in size by at most 1."""
    count = -(-length // max_size)
    size, remainder = divmod(length, count)
    return [chunks for chunks in ((remainder, size + 1), (count - remainder, size)) if all(chunks)]


def _split_columns(target: CpuTarget, columns: int, fold: int) -> list[tuple[int, int]]:
    """Return the (count, width) of the register tiles. With a fold, only the last may be narrow."""
    vectors, max_width = target.count_vectors(columns * fold), _get_max_tile_width(target)
    if fold == 1:
        return _split_evenly(vectors, max_width)
    return [chunks for chunks in ((vectors // max_width, max_width), (1, vectors % max_width)) if all(chunks)]


def _iterate_chunks(builder: CpuKernelBuilder, chunks: list[tuple[int, int]]) -> Iterator[tuple[Value, int]]:
    """Emit a loop for each (count, size), and yield its counter and the size."""
    offset = 0
    for count, size in chunks:
        with builder.loop(offset, offset + count * size, size) as start:
            yield start, size
        offset += count * size


def _iterate_rows(builder: CpuKernelBuilder, rows: Operand, max_height: int) -> Iterator[tuple[Value, int]]:
    if isinstance(rows, int):
        yield from _iterate_chunks(builder, _split_evenly(rows, max_height))
    else:
        with builder.loop(0, rows, max_height) as start:
            yield start, max_height


def _sum_adjacent_lanes(vectors: list[Value], fold: int) -> list[Value]:
    """Sum each `fold` adjacent lanes. The last result vector is padded with zeros."""
    (lanes,) = vectors[0].shape
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(1, fold.bit_length()):
        pairs = zip(vectors[::2], [*vectors[1::2], ir.zeros((lanes,))])
        vectors = [ir.shuffle(pair, even) + ir.shuffle(pair, odd) for pair in pairs]
    return vectors


# The cost model


def count_tiles(target: CpuTarget, rows: int, columns: int, fold: int) -> int:
    tiles = _split_columns(target, columns, fold)
    return sum(count * -(-rows // _get_tile_height(target, width)) for count, width in tiles)


def estimate_row_cost(target: CpuTarget, depth: int, columns: int, fold: int) -> float:
    """Return the time for one row of a matmul, in vector multiply-adds. Loads run in parallel with those."""
    cost = 0.0
    for count, width in _split_columns(target, columns, fold):
        step = max(width, _LOAD_COST * (1 + width / _get_tile_height(target, width)))
        merges = sum(-(-width // 2**level) for level in range(1, fold.bit_length()))
        cost += count * (-(-depth // fold) * step + _MERGE_COST * merges + _STORE_COST * -(-width // fold))
    return cost


def choose_fold(target: CpuTarget, depth: int, columns: int, run_length: int = 0) -> int:
    """Return the cheapest fold that divides `run_length`."""
    folds = [n for n in (1, 2, 4, 8, 16) if n <= target.lanes and run_length % n == 0]
    folds = [n for n in folds if min(n, target.count_vectors(columns * n)) <= _get_max_tile_width(target)]
    return min(folds, key=lambda fold: estimate_row_cost(target, depth, columns, fold))


# Packing


def get_packed_pitch(target: CpuTarget, columns: int) -> int:
    """Return the pitch of `b`. Rows that one register tile reads in full cause no cache conflicts."""
    is_wide = target.count_vectors(columns) > _get_max_tile_width(target)
    return target.get_pitch(columns) if is_wide else target.pad(columns)


def get_folded_shape(target: CpuTarget, depth: int, columns: int, fold: int) -> tuple[int, int]:
    return target.pad(depth) // fold, get_packed_pitch(target, target.pad(columns) * fold)


def pack_folded(
    builder: CpuKernelBuilder, source: Matrix, b: Matrix, depth: int, columns: int, fold: int
) -> None:
    """Copy `source`, a `[depth, columns]` matrix, into `b` for a matmul with `fold`. It is row-major or
    column-major, and is padded with zeros to full vectors on both axes."""
    lane_count, lanes = builder.target.lanes, ir.lanes(builder.target.lanes)
    is_row_major, pitch = source.column_stride == 1, max(source.row_stride, source.column_stride)
    count = fold if is_row_major else lane_count // fold
    height, width = (count, lane_count) if is_row_major else (lane_count, count)
    with builder.loop(0, depth, height) as row, builder.loop(0, builder.target.pad(columns), width) as column:
        start, packed_start = source.at(row, column), b.at(row // fold, column * fold)
        vectors = [builder.load(source.buffer, start + n * pitch + lanes) for n in range(count)]
        for n, vector in enumerate(_interleave(vectors, 1 if is_row_major else fold)):
            offset = n * (lane_count if is_row_major else b.row_stride)
            builder.store(b.buffer, packed_start + offset + lanes, vector)


def pack_transposed(
    builder: CpuKernelBuilder, source: Matrix, b: Matrix | PanelMatrix, shape: tuple[int, int]
) -> None:
    """Transpose `source`, of `shape`, in register blocks, which is much faster than gathering."""
    for rows in builder.iterate_strips(shape[0]):
        for columns in builder.iterate_strips(shape[1]):
            addresses = (source.locate(rows.start + n, columns) for n in range(rows.length))
            block = [builder.load(*address, columns.mask) for address in addresses]
            block += [ir.zeros((rows.width,))] * (rows.width - rows.length)
            for n, value in enumerate(_interleave(block, 1)[: columns.length]):
                builder.store(*b.locate(columns.start + n, rows), value)


def _interleave(vectors: list[Value], unit: int) -> list[Value]:
    """Transpose: take the first `unit` lanes of each vector, then the next `unit` of each, and so on."""
    (lanes,), half = vectors[0].shape, len(vectors) // 2
    order = [n // unit % 2 * lanes + n // (2 * unit) * unit + n % unit for n in range(2 * lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [ir.shuffle(pair, indices) for pair in pairs for indices in (order[:lanes], order[lanes:])]
    return vectors
