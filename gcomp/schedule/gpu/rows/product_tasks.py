"""Merges matrix products, and tiles them for the tensor cores."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from gcomp.algebra.expression import StridedAccess
from gcomp.schedule.gpu.indexing import MAX_REGISTERS, count_tiles
from gcomp.schedule.gpu.rows.products import Products, Term
from gcomp.schedule.gpu.rows.task import ProductTiling, Region, Task, Tile, choose_dot_extent, is_aligned
from gcomp.schedule.gpu.target import GpuTarget

# A shorter slice would spend most of its time on storing its partial sums.
_MIN_SLICE_ROWS = 256
# The compile time of a loop around a dot, in plain statements.
_LOOP_STATEMENTS = 120
# The maximum tile of the matrix that a persistent program keeps.
_MAX_RESIDENT_ELEMENTS = 64 * 128

# For each copy of a task, terms that differ only in their offsets. One loop iterates over them.
TermGroup = Sequence[list[Term]]


@dataclass(eq=False)
class ProductTask(Task):
    term_groups: list[TermGroup]
    step: int
    split_float16: bool

    @property
    def presplit_operand(self) -> tuple[StridedAccess, int, int] | None:
        """The per-row operand with its depth and its padded depth, if a separate kernel splits it."""
        term = self.term_groups[0][0][0]
        return (term.left, term.depth, self.step) if self.is_persistent and self.split_float16 else None


def create_product_tasks(
    products: Products, target: GpuTarget, row_tiling: ProductTiling, shared_tiling: ProductTiling
) -> Iterator[ProductTask]:
    by_signature: dict[Hashable, list[tuple[Region, list[list[Term]]]]] = defaultdict(list)
    for region, terms in _merge_columns(products):
        groups: dict[Term, list[Term]] = defaultdict(list)
        for term in _merge_depths(terms):
            key = _set_offsets(term, is_aligned(term.left.offset), is_aligned(term.right.offset))
            groups[key].append(term)
        signature = region._replace(offset=is_aligned(region.offset)), *((t, len(groups[t])) for t in groups)
        by_signature[signature].append((region, list(groups.values())))

    for copies in by_signature.values():
        region = copies[0][0]
        term_groups: list[TermGroup] = list(zip(*(groups for _, groups in copies)))
        tiling = shared_tiling if region.pitch else row_tiling
        if target.precision == "ieee" or target.backend != "cuda":
            # Larger tiles were measured only on NVIDIA's tensor cores, and float64 has twice the bytes.
            tiling = ProductTiling(step=16 if target.double else 32, stages=min(tiling.stages, 2))
        depth, step, max_columns = term_groups[0][0][0].depth, tiling.step, tiling.columns
        # A persistent task has one term, with the same per-row operand in every copy.
        left_operands = {term.left for term, *_ in term_groups[0]}
        is_single_term = len(term_groups) == len(term_groups[0][0]) == len(left_operands) == 1
        if is_persistent := is_single_term and 0 < depth <= tiling.resident_depth:
            step = choose_dot_extent(depth, tiling.resident_depth)
            max_columns = min(max_columns, _MAX_RESIDENT_ELEMENTS // step)
        column_count = choose_dot_extent(region.lanes, max_columns)
        row_tile_count = count_tiles(region.depth, choose_dot_extent(region.depth))
        yield ProductTask(
            access="shared" if region.pitch else "row",
            tile=Tile(_MIN_SLICE_ROWS if region.pitch else tiling.rows, column_count, tiling.warps),
            regions=[[region] for region, _ in copies],
            tile_count=count_tiles(region.lanes, column_count) * row_tile_count,
            statement_count=_LOOP_STATEMENTS * len(term_groups),
            stages=tiling.stages,
            is_persistent=is_persistent,
            max_registers=MAX_REGISTERS,
            term_groups=term_groups,
            step=step,
            split_float16=tiling.split_float16 and target.precision == "tf32x3",
        )


def _set_offsets(term: Term, left: int, right: int) -> Term:
    return term._replace(left=term.left._replace(offset=left), right=term.right._replace(offset=right))


def _merge_columns(products: Products) -> list[tuple[Region, list[Term]]]:
    """Merge products whose output columns and matrix columns are both adjacent."""
    successors: dict[Hashable, int] = {}
    merged: list[tuple[Region, list[Term]]] = []
    for region, terms in products.items():
        index = successors.pop((region._replace(lanes=0), *terms), len(merged))
        # The rows of a matrix must not overlap.
        if index == len(merged) or 0 < region.pitch < merged[index][0].lanes + region.lanes:
            index = len(merged)
            merged.append((region._replace(lanes=0), terms))
        first, first_terms = merged[index]
        merged[index] = first._replace(lanes=first.lanes + region.lanes), first_terms
        next_region = region._replace(offset=region.offset + region.lanes * region.stride, lanes=0)
        shifts = (region.lanes * term.right.stride for term in terms)
        next_terms = (_set_offsets(t, t.left.offset, t.right.offset + n) for t, n in zip(terms, shifts))
        successors[next_region, *next_terms] = index
    return merged


def _merge_depths(terms: Sequence[Term]) -> list[Term]:
    """Merge terms that are adjacent along the contracted axis."""
    successors: dict[Term, int] = {}
    merged: list[Term] = []
    for term in terms:
        (_, left, right, depth, pitch), empty = term, term._replace(depth=0)
        index = successors.pop(empty, len(merged))
        if index == len(merged):
            merged.append(empty)
        merged[index] = merged[index]._replace(depth=merged[index].depth + depth)
        if depth:
            successor = _set_offsets(empty, left.offset + depth * left.stride, right.offset + depth * pitch)
            successors[successor] = index
    return merged
