"""Maps pixels to rows of a grid's tensor. A line runs along the last axis. Line indices span the batch."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.sampling import count_hexagon_cells
from gcomp.kernel import ir
from gcomp.kernel.ir import Value

# Each refinement at least halves the error in the estimate of a hexagon's line index.
_REFINEMENTS = 3


class Line(NamedTuple):
    """The pixels with a last coordinate x in `range(begin, end)`. Pixel x is row `origin + x`."""

    origin: Value
    begin: Value
    end: Value

    def contains(self, x: Value) -> Value:
        return (self.begin <= x) & (x < self.end)


class Box:
    """A grid in which every pixel of the array has a row."""

    def __init__(self, shape: Sequence[Value]) -> None:
        self.shape = shape
        self.count: Value = prod(shape, start=ir.lift(1))

    def get_line(self, index: Value) -> Line:
        return Line(index * self.shape[-1], ir.lift(0), self.shape[-1])

    def get_slice_start(self, index: Value) -> Value:
        """Return the first row of slice `index` of the first axis. Slice indices span the batch."""
        return prod(self.shape[1:], start=index)

    def get_line_bounds(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return the bounds of a range of lines that contains the rows in `range(start, stop)`."""
        return start // self.shape[-1], ir.ceil_div(stop, self.shape[-1])


class Hexagon(Box):
    """A grid in which only the pixels of the centred hexagon have rows. As in `count_hexagon_cells`, the
    array is taken to be square with an odd side, so that no sizes cause an out-of-bounds access."""

    def __init__(self, shape: Sequence[Value]) -> None:
        self._radius = shape[0] // 2
        self.shape = [2 * self._radius + 1] * 2
        self.count = count_hexagon_cells(shape[0])

    def get_line(self, index: Value) -> Line:
        radius, side = self._radius, self.shape[0]
        image, y = index // side, index % side
        left, right = ir.maximum(radius - y, 0), ir.maximum(y - radius, 0)
        # The omitted corners are the triangles at the top left and the bottom right.
        missing = (radius * (radius + 1) - left * (left - 1) + right * (right - 1)) // 2
        return Line(image * self.count + y * side - missing, left, side - right)

    def get_slice_start(self, index: Value) -> Value:
        origin, begin, _ = self.get_line(index)
        return origin + begin

    def get_line_bounds(self, start: Value, stop: Value) -> tuple[Value, Value]:
        side, shortest = self.shape[0], self._radius + 1
        line = start // self.count * side
        for _ in range(_REFINEMENTS):
            line += (start - self.get_slice_start(line)) // side
        return line, line + ir.ceil_div(stop - self.get_slice_start(line), shortest)


def get_pixel_grids(conv: Convolution, sizes: dict[str, Value]) -> tuple[Value, Box, Box]:
    """Return the batch size, the source grid and the target grid."""
    grids: Any = conv.grids([sizes[name] for name in conv.size_names])  # type: ignore[misc]
    grid_class = Hexagon if conv.hexagonal else Box
    return grids[0], grid_class(grids[1]), grid_class(grids[2])
