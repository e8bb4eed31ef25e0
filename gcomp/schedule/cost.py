"""The FLOPs and bytes that an operation needs on any target."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, find_dependents, walk
from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp, varies_by_lane
from gcomp.kernel import ir
from gcomp.schedule.spectral import build_block_diagonal_form, build_profile_form

_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_INDEX_BYTES = 8


class Work(NamedTuple):
    """A multiply-add is two FLOPs, and any other function is one. `bytes` counts each buffer once."""

    dot_flops: int
    vector_flops: int
    bytes: int

    @property
    def flops(self) -> int:
        return self.dot_flops + self.vector_flops


def get_element_bytes(element: ir.Element, dtype: str) -> int:
    item_bytes = _ITEM_BYTES[dtype]
    return {"data": item_bytes, "real": max(item_bytes, 4), "half": 2, "index": _INDEX_BYTES}[element]


def estimate_work(operation: Operation, sizes: Sequence[int], dtype: str) -> Work:
    """Return the work without tile padding, with each tensor and index transferred once."""
    traffic = sum(map(prod, operation.shapes(sizes))) * _ITEM_BYTES[dtype]
    traffic += operation.index_count * sizes[0] * _INDEX_BYTES
    if isinstance(operation, RowwiseOp):
        dot_flops, vector_flops = _count_row_flops(operation)
        return Work(sizes[0] * dot_flops, sizes[0] * vector_flops, traffic)
    conv, (batch, _, target) = operation, operation.grids(sizes)
    pixel_count = batch * conv.pixels(target)
    form = build_profile_form(conv) if conv.profiles else build_block_diagonal_form(conv, conv.factorization)
    # Taps in the padding are counted. Taps that fall between source pixels are not.
    multiplications = len(conv.outputs) * form.multiplications * conv.groups * prod(conv.group_fields)
    epilogue_flops = _count_row_flops(conv.epilogue)[1] if conv.epilogue else 0
    dot_flops = 2 * pixel_count * multiplications // prod(conv.divisor)
    return Work(dot_flops, pixel_count * epilogue_flops, traffic)


def _count_row_flops(op: RowwiseOp) -> tuple[int, int]:
    """Return the matmul and vector FLOPs of one row. Common and lane-invariant subexpressions count once."""
    dot_flops = vector_flops = 0
    nodes: set[tuple[Expr, int]] = set()
    written: set[MemoryAccess] = set()
    for lanes, writes in op.loops:
        roots = [write.value for write in writes]
        varying = find_dependents(roots, varies_by_lane)
        nodes.update((expr, lanes if expr in varying else 1) for expr in walk(roots))
        for access, _ in writes:
            if isinstance(access, MatmulAccess):
                dot_flops += 2 * lanes * access.depth
            elif access in written or access.stride == 0 or op.tensors[access.tensor].access != "row":
                vector_flops += lanes
            written.add(access)
    dot_flops += sum(2 * n * expr.data.depth for expr, n in nodes if isinstance(expr.data, MatmulAccess))
    return dot_flops, vector_flops + sum(n * _count_node_flops(expr) for expr, n in nodes)


def _count_node_flops(expr: Expr) -> int:
    if expr.op == "sum":
        return len(expr.args) - 1 + sum(abs(coefficient) != 1 for coefficient in expr.data)
    return int(expr.op not in ("constant", "read"))
