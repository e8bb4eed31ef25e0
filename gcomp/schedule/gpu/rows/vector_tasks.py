"""Partitions vector loops into tasks whose live values fit a thread's registers."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from typing import cast

from gcomp.algebra.expression import Expr, MemoryAccess, StridedAccess, walk
from gcomp.algebra.rowwise import OperandSpec, RowAccess, VectorLoop, make_loop, varies_by_lane
from gcomp.schedule.gpu.indexing import MAX_REGISTERS, count_tiles, round_up_to_power_of_two
from gcomp.schedule.gpu.rows.passes import get_row_access
from gcomp.schedule.gpu.rows.task import MAX_KERNEL_STATEMENTS, Config, Region, Task, Tile, is_aligned
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.grouping import merge_loops

_MAX_UNIFORM_STATEMENTS = 300
# Up to this many live registers leave room for unrolling, within `Config.max_registers`.
_LOW_PRESSURE_REGISTERS = 144


@dataclass(eq=False)
class VectorTask(Task):
    """`loops` has one merged loop for each copy. `unroll` and `prefetch` apply to the loop over a segment."""

    loops: list[VectorLoop]
    unroll: int
    prefetch: bool


@dataclass
class VectorTiler:
    """Creates the tasks of the pass with row access `access`. `elements` is a count for each thread."""

    access: RowAccess
    operands: Sequence[OperandSpec]
    target: GpuTarget
    config: Config

    def create_tasks(self, loops: list[VectorLoop]) -> Iterator[VectorTask]:
        """More elements for each thread give wider loads, and amortize the lane-invariant work."""
        options = [count for count in (4, 2, 1) if count <= self.config.max_elements]
        by_elements: dict[int, list[VectorLoop]] = defaultdict(list)
        remaining, budget = loops, self.config.register_budget
        if isinstance(self.access, int) and self.config.keep_paths:
            # In one program, the paths of an input irrep share its loads, or its gradient's accumulators.
            remaining = []
            for component in _find_components(loops):
                merged = _concatenate_loops(component)
                elements = next((n for n in options if self._fits_limits(merged, n)), 0)
                if elements > 1 or (elements and merged.lanes <= self.target.warp_size):
                    by_elements[elements].append(merged)
                else:
                    remaining += component
        if remaining:
            feasible = (n for n in options if all(self._count_registers(x, n) <= budget for x in remaining))
            pieces = by_elements[next(feasible, 1)]
            for loop in remaining:
                is_whole = self._count_registers(loop, 1) <= max(budget, self.config.max_unsplit_registers)
                pieces += [loop] if is_whole else [VectorLoop(loop.lanes, (write,)) for write in loop.writes]
        for elements, pieces in by_elements.items():
            for copies in self._merge_pieces(pieces, elements):
                yield self._create_task(copies, elements)

    def _merge_pieces(self, pieces: Sequence[VectorLoop], elements: int) -> list[list[VectorLoop]]:
        """Return the copies of each task."""
        groups = _group_by_signature(merge_loops(pieces, lambda loop: self._fits_limits(loop, elements)))
        if _estimate_code_size(groups) <= 2 * MAX_KERNEL_STATEMENTS:
            return groups
        # Merged by affinity, the many iterations of an unrolled loop can form groups that all differ.
        merged = (x for copies in _group_by_signature(pieces) for x in self._merge_pairwise(copies, elements))
        uniform = _group_by_signature(merged)
        return uniform if 2 * _estimate_code_size(uniform) < _estimate_code_size(groups) else groups

    def _merge_pairwise(self, loops: list[VectorLoop], elements: int) -> list[VectorLoop]:
        while len(loops) > 1:
            merged = [*map(_concatenate_loops, batched(loops, 2))]
            if not all(self._fits_limits(loop, elements, _MAX_UNIFORM_STATEMENTS) for loop in merged):
                break
            loops = merged
        return loops

    def _create_task(self, copies: list[VectorLoop], elements: int) -> VectorTask:
        loop, tile = copies[0], self._choose_tile(copies[0].lanes, elements)
        is_segment = isinstance(self.access, int)
        has_low_pressure = is_segment and self._count_registers(loop, elements) <= _LOW_PRESSURE_REGISTERS
        # Loads cannot move past stores, so unrolling a loop that stores gains nothing.
        has_store = any(self._is_per_row(access) for access, _ in loop.writes)
        return VectorTask(
            access=self.access,
            tile=tile,
            regions=[*map(_list_regions, copies)],
            tile_count=count_tiles(loop.lanes, tile.lanes),
            statement_count=_count_statements(loop),
            stages=1,
            is_persistent=False,
            max_registers=self.config.max_registers if has_low_pressure else MAX_REGISTERS,
            loops=copies,
            unroll=self.config.unroll if has_low_pressure and not has_store else 1,
            prefetch=self.config.prefetch,
        )

    def _choose_tile(self, lanes: int, elements: int) -> Tile:
        warp_size = self.target.warp_size
        lanes = min(round_up_to_power_of_two(lanes), warp_size * elements)
        if isinstance(self.access, int):
            # One warp needs no barrier to sum its lanes. It takes several rows only to occupy its threads.
            return Tile(max(1, warp_size // lanes), lanes, 1)
        return Tile(4 * warp_size * min(elements, lanes) // lanes, lanes, 4)

    def _fits_limits(self, loop: VectorLoop, elements: int, max_size: int = MAX_KERNEL_STATEMENTS) -> bool:
        budget = self.config.register_budget
        return _count_statements(loop) <= max_size and self._count_registers(loop, elements) <= budget

    def _count_registers(self, loop: VectorLoop, elements: int) -> int:
        tile = self._choose_tile(loop.lanes, elements)
        thread_count = tile.warps * self.target.warp_size
        size = count_tiles(tile.rows * tile.lanes, thread_count)
        # Unless the lanes allow vector loads, a thread's elements are in different rows.
        invariant_size = 1 if tile.rows == 1 else count_tiles(size, 4) if is_aligned(loop.lanes) else size
        sum_count = sum(not self._is_per_row(access) for access, _ in loop.writes)
        total = sum_count * tile.rows * tile.lanes // thread_count
        return (total + self._count_live_registers(loop, size, invariant_size)) * (1 + self.target.double)

    def _count_live_registers(self, loop: VectorLoop, size: int, invariant_size: int) -> int:
        """Return the peak, where a value takes `size` registers, or `invariant_size` if lane-invariant."""
        exprs = _list_expressions(loop)
        sizes: dict[Expr, int] = {}
        last_use = {}
        for step, expr in enumerate(exprs):
            if expr.op == "read":
                sizes[expr] = size if varies_by_lane(expr.data) else invariant_size
            else:
                sizes[expr] = max((sizes[arg] for arg in expr.args), default=0)
            last_use.update(dict.fromkeys((expr, *expr.args), step))
        # Loads come first, and per-row stores last. Loads that are hoisted out of the loop stay live.
        last_use |= {value: len(exprs) for access, value in loop.writes if self._is_per_row(access)}
        hoisted = () if self.access == "row" else (self.access, "shared")
        changes = [0] * (len(exprs) + 1)
        for step, expr in enumerate(exprs):
            is_hoisted = expr.op == "read" and get_row_access(expr.data, self.operands) in hoisted
            changes[0 if expr.op == "read" else step] += sizes[expr]
            changes[len(exprs) if is_hoisted else max(last_use[expr], step + 1)] -= sizes[expr]
        return max(accumulate(changes))

    def _is_per_row(self, access: MemoryAccess) -> bool:
        return get_row_access(access, self.operands) == "row"


def _find_components(loops: Sequence[VectorLoop]) -> list[list[VectorLoop]]:
    """Return the sets of loops that are connected by the per-lane columns that they read or write."""
    parents = list(range(len(loops)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_users: dict[tuple[MemoryAccess, int], int] = {}
    for index, loop in enumerate(loops):
        for access in filter(varies_by_lane, loop.accesses):
            parents[find_root(index)] = find_root(first_users.setdefault((access, loop.lanes), index))
    components: dict[int, list[VectorLoop]] = defaultdict(list)
    for index, loop in enumerate(loops):
        components[find_root(index)].append(loop)
    return list(components.values())


def _concatenate_loops(loops: Sequence[VectorLoop]) -> VectorLoop:
    return make_loop(loops[0].lanes, (write for loop in loops for write in loop.writes))


def _list_expressions(loop: VectorLoop) -> list[Expr]:
    return list(walk(write.value for write in loop.writes))


def _list_regions(loop: VectorLoop) -> list[Region]:
    outputs = (cast(StridedAccess, access) for access, _ in loop.writes)
    return [Region(tensor, offset, loop.lanes if stride else 1, stride) for tensor, offset, stride in outputs]


def _count_statements(loop: VectorLoop) -> int:
    return 60 + 4 * len(loop.writes) + sum(max(1, len(expr.args)) for expr in _list_expressions(loop))


def _estimate_code_size(groups: Sequence[Sequence[VectorLoop]]) -> int:
    return sum(_count_statements(copies[0]) for copies in groups)


def _group_by_signature(loops: Iterable[VectorLoop]) -> list[list[VectorLoop]]:
    """Loops that differ only in their offsets share their code, which keeps kernels short."""
    groups: dict[Hashable, list[VectorLoop]] = defaultdict(list)
    for loop in loops:
        groups[_compute_signature(loop)].append(loop)
    return list(groups.values())


def _compute_signature(loop: VectorLoop) -> Hashable:
    def erase_offset(access: MemoryAccess) -> MemoryAccess:
        is_dense = cast(StridedAccess, access).stride == 1
        return access._replace(offset=is_dense and is_aligned(loop.lanes) and is_aligned(access.offset))

    ids = {expr: index for index, expr in enumerate(_list_expressions(loop))}
    nodes = ((e.op, *map(ids.get, e.args), erase_offset(e.data) if e.op == "read" else e.data) for e in ids)
    return loop.lanes, tuple(nodes), tuple((erase_offset(a), ids[value]) for a, value in loop.writes)
