"""Maps pixel coordinates to the rows of a convolution's grids."""

from collections.abc import Sequence
from functools import cache
from math import prod

from gcomp.algebra.convolution import Convolution
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.gpu.indexing import divide_index
from gcomp.schedule.module_builder import ModuleBuilder
from gcomp.schedule.pixels import Box, get_pixel_grids


def divide_lanes(tile: Value, lanes: Value, divisor: int) -> tuple[Value, Value]:
    """Divide `tile * lane count + lanes`. The quotient is a scalar if the lane count divides `divisor`."""
    lane_count = max(lanes.shape)
    if divisor % lane_count:
        return divide_index(tile * lane_count + lanes, divisor)
    # With the factor outside the remainder, Triton can prove that the accesses are aligned.
    quotient, remainder = divide_index(tile, divisor // lane_count)
    return quotient, remainder * lane_count + lanes


def flatten_index[T: (int, Value)](image: T, coordinates: Sequence[T], shape: Sequence[T]) -> T:
    for coordinate, extent in zip(coordinates, shape):
        image = image * extent + coordinate
    return image


class GridIndexer:
    """The `source` and `target` arrays are boxes, which may enclose a hexagon."""

    def __init__(self, module: ModuleBuilder, conv: Convolution) -> None:
        self.module, self.conv = module, conv
        self.batch, self.source, self.target = get_pixel_grids(conv, module.sizes)
        # Both counts cover the whole target array, even if it holds a hexagon.
        self.line_count: Value = prod(self.target.shape[:-1], start=self.batch)
        self.pixel_count = self.line_count * self.target.shape[-1]
        self._get_table = cache(lambda values: module.add_table("table", "index", values))

    def load_entry(self, builder: KernelBuilder, values: tuple[int, ...], index: Value) -> Value:
        """Return `values[index]`, by arithmetic if possible: an address that depends on a load halves the
        depth of Triton's pipeline."""
        run_length = next((n for n, value in enumerate(values) if value != values[0]), 0)
        if not run_length:
            return ir.lift(values[0])
        step, period = values[run_length] - values[0], len(set(values))
        if all(value == values[0] + n // run_length % period * step for n, value in enumerate(values)):
            return values[0] + index // run_length % period * step
        return builder.load(self._get_table(values), index)

    def locate_source(self, image: Value, position: Sequence[Value]) -> tuple[Value, Value]:
        """Return the row at `position / divisor`, and whether the source has a pixel there."""
        exists, coordinates = image < self.batch, []
        for value, divisor, extent in zip(position, self.conv.divisor, self.source.shape):
            coordinates.append(ir.maximum(value, 0) // divisor)
            exists &= ir.equal(coordinates[-1] * divisor, value) & (coordinates[-1] < extent)
        line = flatten_index(image, coordinates[:-1], self.source.shape)
        return self._locate(self.source, line, coordinates[-1], exists)

    def locate_target(self, pixel: Value) -> tuple[Value, Value]:
        """Return the row of a pixel of the target array, and whether it has one."""
        exists, length = pixel < self.pixel_count, self.target.shape[-1]
        if not self.conv.hexagonal:
            return pixel, exists
        return self._locate(self.target, pixel // length, pixel % length, exists)

    def _locate(self, grid: Box, line_index: Value, column: Value, exists: Value) -> tuple[Value, Value]:
        line = grid.get_line(line_index)
        return line.origin + column, exists & line.contains(column) if self.conv.hexagonal else exists
