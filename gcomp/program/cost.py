"""The cost estimate by which passes choose between equivalent programs."""

from functools import cache

from gcomp.algebra.operation import Operation
from gcomp.schedule.cost import estimate_work

# The FLOPs that take one core about as long as moving one number to or from memory, and as launching a kernel
FLOPS_PER_ELEMENT, LAUNCH_FLOPS = 64, 1_000_000
# A typical count, by which work on nodes is compared with work on edges
EDGES_PER_NODE = 30


@cache
def estimate_row_flops(op: Operation, vector_factor: int = 1) -> int:
    """Return the FLOPs for one row of `op`. One outside a matrix product counts `vector_factor` times."""
    work = estimate_work(op, [1] * len(op.size_names), "float32")
    return work.dot_flops + vector_factor * work.vector_flops
