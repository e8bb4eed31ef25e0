"""Convolutions to test with."""

from dataclasses import replace

from gcomp.algebra.expression import StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.convolution import lower_convolution
from gcomp.symbolic.representations import regular
from gcomp.symbolic.types import Summand
from tests.symbolic.groups_under_test import GROUPS

BOTH = ("target", "filter")


def create_convolution(
    name,
    source_fields,
    target_fields,
    kernel=3,
    stride=1,
    padding=1,
    representations=(regular, regular),
    outputs=BOTH,
    groups=1,
):
    group = GROUPS[name]
    source, target = (
        Summand(fields, create(group))
        for fields, create in zip((source_fields, target_fields), representations)
    )
    window = ((size,) * group.rank for size in (kernel, stride, padding, 1))
    return replace(lower_convolution(group, source, target, *window), outputs=outputs, groups=groups)


def add_epilogue(conv):
    """A bias, a residual sum and a ReLU, read from wider tensors."""
    width = conv.target.width
    value = apply(
        "maximum", read(StridedAccess(0, 0)) + read(StridedAccess(1, 2)) + read(StridedAccess(2, 1)), 0
    )
    inputs = (OperandSpec(width), OperandSpec(width + 2, "shared"), OperandSpec(width + 1))
    epilogue = RowwiseOp(
        "end", inputs, (OperandSpec(width),), (make_loop(width, [(StridedAccess(3, 0), value)]),)
    )
    return replace(conv, outputs=("target",), epilogue=epilogue)


def add_relayout_epilogue(conv):
    """A bias and a ReLU, and then the layout that users see."""
    (components, fields), width = conv.target, conv.target.width
    sums = (
        read(StridedAccess(0, c * fields)) + read(StridedAccess(1, c * fields)) for c in range(components)
    )
    writes = [(StridedAccess(2, c, components), apply("maximum", value, 0)) for c, value in enumerate(sums)]
    inputs = (OperandSpec(width), OperandSpec(width, "shared"))
    epilogue = RowwiseOp("end", inputs, (OperandSpec(width),), (make_loop(fields, writes),))
    return replace(conv, outputs=("target",), epilogue=epilogue)
