"""Moves the matrix products inside a row-wise op's arithmetic into separate kernels.

A `MatmulAccess` that is read is computed beforehand, into a workspace. A value that is written to one is
stored in a workspace and multiplied afterwards. The arithmetic in between needs no tensor core or barrier.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, read, substitute
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp, VectorLoop, Write
from gcomp.schedule.gpu.indexing import round_up
from gcomp.schedule.gpu.rows.passes import Passes, group_into_passes, has_matmul
from gcomp.schedule.gpu.rows.products import Products, add_product, extract_products

# Rows of a workspace start on a 32-byte sector in float32, and on 16 bytes in the half types.
_ROW_ALIGNMENT = 8

# The workspace access that replaces each `MatmulAccess` of a loop with that many lanes.
_Replacements = dict[tuple[MemoryAccess, int], StridedAccess]


@dataclass
class Stage:
    """Kernels that process the same rows: in chunks if they use workspaces, sorted by `sort_index` if given.

    The `passes` read the `input_workspaces` and write the `output_workspace`, which the `products` read.
    """

    sort_index: int | None = None
    passes: Passes = field(default_factory=dict)
    products: Products = field(default_factory=lambda: defaultdict(list))
    input_workspaces: list[int] = field(default_factory=list)
    output_workspace: int | None = None


class Projection(NamedTuple):
    """The `products` of input `rows` with input `matrix`, which fill one workspace."""

    rows: int
    matrix: int
    products: Products


class StagedOp(NamedTuple):
    """`operands` has the workspaces after the op's own operands. The first stage uses no workspace."""

    operands: list[OperandSpec]
    projections: dict[int, Projection]
    stages: list[Stage]


def build_stages(op: RowwiseOp) -> StagedOp:
    products, loops = extract_products(op)
    staged = StagedOp(list(op.tensors), {}, [Stage(products=products)])
    replacements = _allocate_projections(staged, loops)
    by_sort_index: dict[int | None, Stage] = {}
    for access, group in group_into_passes(loops, op.tensors).items():
        stage, sort_index = staged.stages[0], access if isinstance(access, int) else None
        if any(map(has_matmul, group)):
            stage = by_sort_index.setdefault(sort_index, Stage(sort_index))
        stage.passes[access] = group
    for stage in by_sort_index.values():
        _redirect_writes(staged.operands, stage)
        _redirect_reads(stage, replacements)
        staged.stages.append(stage)
    return staged


def _allocate_projections(staged: StagedOp, loops: Iterable[VectorLoop]) -> _Replacements:
    """Columns are in the matrix's order, so that adjacent products can be merged."""
    by_operands: dict[tuple[int, ...], set[tuple[MatmulAccess, int]]] = defaultdict(set)
    for loop in loops:
        for access in loop.reads:
            if isinstance(access, MatmulAccess):
                by_operands[access.tensors].add((access, loop.lanes))
    replacements: _Replacements = {}
    for (rows, matrix), reads in sorted(by_operands.items()):
        keys = sorted(reads)
        staged.projections[len(staged.operands)] = projection = Projection(rows, matrix, defaultdict(list))
        for (access, lanes), output in zip(keys, _append_workspace(staged.operands, [n for _, n in keys])):
            replacements[access, lanes] = output
            add_product(staged.operands, projection.products, lanes, Write(output, read(access)))
    return replacements


def _append_workspace(operands: list[OperandSpec], lane_counts: Sequence[int]) -> list[StridedAccess]:
    """Append an operand with a range of columns for each lane count, and return an access to each range."""
    *offsets, width = accumulate(lane_counts, initial=0)
    operands.append(OperandSpec(round_up(width, _ROW_ALIGNMENT)))
    return [StridedAccess(len(operands) - 1, offset) for offset in offsets]


def _redirect_writes(operands: list[OperandSpec], stage: Stage) -> None:
    """Store each value once, although both gradients of a matrix product use it."""
    users: dict[tuple[RowAccess, int, Expr], list[MatmulAccess]] = defaultdict(list)
    for row_access, loops in stage.passes.items():
        for index, (lanes, writes) in enumerate(loops):
            for access, value in writes:
                if isinstance(access, MatmulAccess):
                    users[row_access, index, value].append(access)
            loops[index] = VectorLoop(lanes, tuple(w for w in writes if not isinstance(w[0], MatmulAccess)))
    if not users:
        return
    stage.output_workspace = len(operands)
    keys = sorted(users, key=lambda key: (sorted(access.tensors for access in users[key]), min(users[key])))
    lane_counts = [stage.passes[row_access][index].lanes for row_access, index, _ in keys]
    for (row_access, index, value), output in zip(keys, _append_workspace(operands, lane_counts)):
        lanes, writes = stage.passes[row_access][index]
        stage.passes[row_access][index] = VectorLoop(lanes, (*writes, Write(output, value)))
        for access in users[row_access, index, value]:
            add_product(operands, stage.products, lanes, Write(access, read(output)))


def _redirect_reads(stage: Stage, replacements: _Replacements) -> None:
    def redirect(loop: VectorLoop) -> VectorLoop:
        outputs, values = zip(*loop.writes)
        new_values = substitute(values, lambda access: read(replacements.get((access, loop.lanes), access)))
        return VectorLoop(loop.lanes, tuple(map(Write, outputs, new_values)))

    keys = {(a, loop.lanes) for loops in stage.passes.values() for loop in loops for a in loop.reads}
    stage.input_workspaces = sorted({replacements[key].tensor for key in keys & replacements.keys()})
    stage.passes = {access: [*map(redirect, loops)] for access, loops in stage.passes.items()}
