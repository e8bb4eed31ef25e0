"""Seeded random row-wise operations with every kind of memory access, and arguments for any operation."""

import random

import torch

from gcomp.algebra.expression import MatmulAccess, StridedAccess, apply, if_at_most, lift, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.runtime.index import prepare_index

ACCESSES = ("row", "shared", 0, 1)
FUNCTIONS = ("sigmoid", "tanh", "sinpi", "cospi", "erf")


def draw_rowwise_op(seed, projections=True):
    """Inputs 0 to 3 and outputs 5 to 8 have one access each. Input 4 and output 9 are matrices."""
    rng = random.Random(seed)
    lane_counts = [rng.choice([1, 1, 3, 10, 16, 23, 32, 40]) for _ in range(2)]
    width = 3 * max(lane_counts) + rng.randrange(4)
    depth = rng.choice([1, 3, min(width, 17)])
    tensors = (*(OperandSpec(width, access) for access in ACCESSES), OperandSpec(depth * width, "shared"))

    def draw_strided_access(first_tensor, lanes):
        stride = rng.choice([0, 1, 1, 1, 3]) if lanes > 1 else 0
        last = width - 1 - (lanes - 1) * stride
        return StridedAccess(
            first_tensor + rng.randrange(4), rng.choice([0, last, rng.randint(0, last)]), stride
        )

    def draw_matmul_access(rows, matrix, lanes):
        return MatmulAccess(
            rows, rng.randint(0, width - depth), depth, matrix, rng.randint(0, width - lanes), width
        )

    def draw_expression(lanes, size):
        if size == 0:
            return read(
                draw_matmul_access(0, 4, lanes)
                if projections and rng.random() < 0.2
                else draw_strided_access(0, lanes)
            )
        a, b = draw_expression(lanes, size - 1), draw_expression(lanes, rng.randrange(size))
        choices = [a * b, a * b, a - 0.1 * b, a + 0.3, apply(rng.choice(FUNCTIONS), 0.5 * a)]
        choices += [if_at_most(a, 0, b, lift(0.7)), apply("maximum", a, b), b / apply("sqrt", 1 + a * a)]
        return rng.choice(choices)

    def draw_destination(lanes):
        if projections and rng.random() < 0.25:
            return draw_matmul_access(5, 4, lanes) if rng.random() < 0.5 else draw_matmul_access(0, 9, lanes)
        return draw_strided_access(5, lanes)

    loops = tuple(
        make_loop(
            lanes,
            [
                (draw_destination(lanes), draw_expression(lanes, rng.randint(1, 2)))
                for _ in range(rng.randint(1, 3))
            ],
        )
        for lanes in rng.choices(lane_counts, k=rng.randint(1, 4))
    )
    return RowwiseOp("random", tensors, tensors, loops, index_count=2).remove_unused_operands()[0]


def draw_arguments(operation, sizes, dtype=torch.float64, device="cpu"):
    """Return random arguments for the torch op of `operation`."""
    shapes = operation.shapes(sizes)[: len(operation.inputs)]
    inputs = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    indices = [
        prepare_index(torch.randint(segment_count, sizes[:1], device=device), segment_count, "index")
        for segment_count in sizes[1 : 1 + operation.index_count]
    ]
    return (*inputs, *(part for index in indices for part in index), list(sizes))
