"""The configuration of a row-wise op's schedule, and its tasks. Each task becomes one branch of a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gcomp.algebra.rowwise import RowAccess
from gcomp.schedule.gpu.indexing import round_up_to_power_of_two

# Triton's compile time grows with the square of a kernel's length.
MAX_KERNEL_STATEMENTS = 1000
MIN_DOT_EXTENT, MAX_DOT_EXTENT = 16, 64


@dataclass(frozen=True)
class ProductTiling:
    """The largest tile of a matrix product, and the parameters of its loop.

    A `dot` sums `step` terms, and `stages` loads are in flight. `split_float16` replaces the TF32 split. If a
    row's product has at most `resident_depth` terms, a persistent program keeps its tile of the matrix.
    """

    rows: int = 64
    columns: int = 64
    warps: int = 4
    step: int = 32
    stages: int = 2
    split_float16: bool = False
    resident_depth: int = 0


@dataclass(frozen=True)
class Config:
    """The parameters that tuning can change."""

    # The elements of each value that a thread holds, and the registers for all its values.
    max_elements: int = 4
    register_budget: int = 144
    # A loop that needs more is split into its writes, which each recompute the common subexpressions.
    max_unsplit_registers: int = 208
    # For loops over a segment: whether all paths of an input stay in one program, the unroll factor of a loop
    # with no store, and whether per-row inputs are loaded one iteration ahead.
    keep_paths: bool = True
    unroll: int = 2
    prefetch: bool = False
    # The `maxnreg` of such a loop at low register pressure. 168 allows three warps for each scheduler.
    max_registers: int = 168
    # The tilings of plain matrix products, and of a graph's radial weights and their two gradients.
    product: ProductTiling = ProductTiling()
    projection: ProductTiling = ProductTiling(columns=128, split_float16=True, resident_depth=128)
    row_gradient: ProductTiling = ProductTiling(rows=128, warps=8, stages=3)
    matrix_gradient: ProductTiling = ProductTiling()


class Tile(NamedTuple):
    """A program of `warps` warps processes `rows` rows by `lanes` lanes at a time."""

    rows: int
    lanes: int
    warps: int


class Region(NamedTuple):
    """The columns `offset + k * pitch + lane * stride` of operand `tensor`, for `k < depth`."""

    tensor: int
    offset: int
    lanes: int
    stride: int
    depth: int = 1
    pitch: int = 0

    def list_columns(self) -> np.ndarray:
        starts = self.offset + self.pitch * np.arange(self.depth)[:, None]
        return (starts + self.stride * np.arange(self.lanes)).ravel()


@dataclass(eq=False)
class Task:
    """By `access`, a program processes one tile of rows ("row"), a slice ("shared"), or a segment of index k.

    The copies of a task differ only in their offsets, and `regions` lists what each writes. A copy has
    `tile_count` tiles of columns. `statement_count` estimates the code size. `stages` is the depth of
    Triton's software pipeline. The program of a persistent task loops over tiles of rows.
    """

    access: RowAccess
    tile: Tile
    regions: list[list[Region]]
    tile_count: int
    statement_count: int
    stages: int
    is_persistent: bool
    max_registers: int

    @property
    def instance_count(self) -> int:
        """The number of programs that process the same rows."""
        return len(self.regions) * self.tile_count


def summarize_tasks(tasks: Sequence[Task], access: RowAccess) -> tuple[int, int]:
    """Return the total instance count and the maximum tile height of the tasks with `access`."""
    selected = [task for task in tasks if task.access == access]
    instance_count = max(1, sum(task.instance_count for task in selected))
    return instance_count, max((task.tile.rows for task in selected), default=1)


def choose_dot_extent(count: int, max_extent: int = MAX_DOT_EXTENT) -> int:
    return min(max(round_up_to_power_of_two(count), MIN_DOT_EXTENT), max_extent)


def is_aligned(offset: int) -> bool:
    """Whether a 16-byte access can start at `offset`. Copies that differ in this must not share code."""
    return offset % 4 == 0
