"""The kernel builder for CPUs: thread counts, strip-mined loops and scratch matrices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.cpu.target import CpuTarget, VectorArithmetic

# The number of vector instructions that amortises waking a thread.
_WORK_PER_THREAD = 12_000
# The cost, in instructions, of moving one vector to or from memory.
WORK_PER_VECTOR = 4
# Scratch matrices start on a cache line.
_ALIGNMENT = 16
# The padding between the private regions of two programs. Without it, the hardware prefetcher would take
# another core's cache lines: up to the end of a page, and in a large matrix for many more rows.
MIN_GAP, _MAX_GAP = 1024, 64 * 1024

# The (row count, pitch) of each matrix, by name.
Shapes = Mapping[Any, tuple[int, int]]


def count_programs(work: Operand) -> Value:
    """Return the number of threads to use for `work` vector instructions."""
    return ir.minimum(ir.lift(work) // _WORK_PER_THREAD + 1, ir.size("threads"))


class Strip(NamedTuple):
    """The elements `range(start, start + length)`, in one vector of `width` lanes."""

    start: Value
    length: int
    width: int

    @property
    def mask(self) -> Value | None:
        return ir.lanes(self.width) < self.length if self.length < self.width else None

    def at(self, base: Operand, stride: int = 1) -> Value:
        return base + self.start * stride + ir.lanes(self.width) * stride


class Matrix(NamedTuple):
    buffer: Buffer
    start: Value
    row_stride: int
    column_stride: int = 1

    def at(self, row: Operand, column: Operand = 0) -> Value:
        return self.start + row * self.row_stride + column * self.column_stride

    def locate(self, row: Operand, strip: Strip | None = None) -> tuple[Buffer, Value]:
        """Return the buffer and the offset of the start of `row`, or of `strip` in that row."""
        return self.buffer, strip.at(self.at(row)) if strip else self.at(row)

    def shift(self, row: Operand, column: Operand) -> Matrix:
        return self._replace(start=self.at(row, column))

    def transpose(self) -> Matrix:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


Matrices = dict[Any, Matrix]


class Scratch:
    """One buffer with `copies` sets of matrices, `size` elements each. If `programs` is given, each program
    has its own copies, `stride` elements from those of the next."""

    def __init__(
        self,
        module: ir.KernelModule,
        shapes: Shapes,
        programs: Value | None = None,
        element: ir.Element = "real",
        zeroed: bool = False,
        copies: int = 1,
    ) -> None:
        sizes = (-(-rows * pitch // _ALIGNMENT) * _ALIGNMENT for rows, pitch in shapes.values())
        *offsets, self.size = accumulate(sizes, initial=0)
        self._regions = {name: (offset, pitch) for (name, (_, pitch)), offset in zip(shapes.items(), offsets)}
        length = copies * self.size
        self.stride = length + min(max(MIN_GAP, length), _MAX_GAP)
        self.buffer = Buffer("scratch", element, (ir.lift(length),), zeroed)
        if programs is not None:
            self.buffer.shape = (programs, ir.select(programs > 1, self.stride, length))
            self.buffer.private = length
        if shapes:
            module.add_buffer(self.buffer)

    def get_matrices(self, program: Operand = 0, copy: Operand = 0) -> Matrices:
        start = ir.lift(program * self.stride + copy * self.size)
        return {name: Matrix(self.buffer, start + at, pitch) for name, (at, pitch) in self._regions.items()}


class CpuKernelBuilder(KernelBuilder):
    """The `iterate_*` methods are generators that yield from inside the loops that they emit."""

    def __init__(self, module: ir.KernelModule, target: CpuTarget, role: str, programs: Operand) -> None:
        super().__init__(module, role, programs)
        self.module, self.target, self.programs = module, target, self.kernel.programs
        self.arithmetic = VectorArithmetic(target.is_double)

    def move_to_end(self) -> None:
        """Run this kernel after all steps that have been added to the module so far."""
        self.module.steps.sort(key=lambda step: step is self.kernel)

    def allocate_private(
        self, shapes: Shapes, element: ir.Element = "real", zeroed: bool = False
    ) -> Matrices:
        """Return this program's instance of new per-program matrices."""
        return Scratch(self.module, shapes, self.programs, element, zeroed).get_matrices(self.program)

    def iterate_strips(self, length: int, lanes: int | None = None) -> Iterator[Strip]:
        """Cover `length` elements with a loop over full vectors of `lanes`, then one masked vector."""
        lanes = lanes or self.target.lanes
        remainder = length % lanes
        if length > remainder:
            with self.loop(0, length - remainder, lanes) as start:
                yield Strip(start, lanes, lanes)
        if remainder:
            yield Strip(ir.lift(length - remainder), remainder, lanes)

    def iterate_narrow_strips(
        self, length: int, can_overlap: bool, lanes: int | None = None
    ) -> Iterator[Strip]:
        """Put the remainder in the narrowest vector that holds it, which crosses fewer cache lines. If it
        `can_overlap` the previous vector, it needs no mask."""
        for strip in self.iterate_strips(length, lanes):
            width = max(1 << (strip.length - 1).bit_length(), 2)
            overlaps = can_overlap and strip.length < width <= length
            yield Strip(ir.lift(length - width), width, width) if overlaps else strip._replace(width=width)

    def iterate_unmasked_strips(self, length: int) -> Iterator[Strip]:
        """Split the remainder into powers of two, because masked stores defeat store forwarding."""
        for strip in self.iterate_strips(length):
            for offset, width in split_into_vectors(strip.length, self.target.lanes):
                yield Strip(strip.start + offset, width, width)

    def iterate_range(self, start: Value, stop: Value, unroll: int = 1) -> Iterator[Value]:
        """Yield the offsets in `range(start, stop)`: `unroll` vectors at once, then vectors, then scalars."""
        for lanes in dict.fromkeys((unroll * self.target.lanes, self.target.lanes)):
            remainder_start = self.define(stop - (stop - start) % lanes)
            with self.loop(start, remainder_start, lanes) as first:
                yield first + ir.lanes(lanes)
            start = remainder_start
        with self.loop(start, stop) as offset:
            yield offset

    def iterate_elements(self, count: Value, unroll: int = 1) -> Iterator[Value]:
        """Yield the offsets in this program's part of `range(count)`. Parts are whole cache lines."""
        size = ir.ceil_div(count, self.programs * self.target.line_size) * self.target.line_size
        start, stop = (self.define(ir.minimum(size * n, count)) for n in (self.program, self.program + 1))
        return self.iterate_range(start, stop, unroll)

    def add_to(self, buffer: Buffer, offset: Value, value: Value, mask: Value | None = None) -> None:
        self.store(buffer, offset, self.load(buffer, offset, mask) + value, mask)

    def zero_row(self, buffer: Buffer, start: Value, length: int) -> None:
        for strip in self.iterate_strips(length):
            self.store(buffer, strip.at(start), 0, strip.mask)

    def copy_row(self, source: Buffer, start: Value, panel: Matrix, row: Value, length: int) -> None:
        """Copy `length` elements to `row` of `panel`, padded with zeros to a full vector."""
        for strip in self.iterate_strips(length):
            self.store(*panel.locate(row, strip), self.load(source, strip.at(start), strip.mask))


def split_into_vectors(length: int, max_width: int) -> Iterator[tuple[int, int]]:
    """Yield the (offset, width) of vectors of `max_width`, then of decreasing powers of two."""
    offset = 0
    while offset < length:
        width = min(max_width, 1 << (length - offset).bit_length() - 1)
        yield offset, width
        offset += width
