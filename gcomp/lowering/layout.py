"""The two layouts of a summand in a row.

`mul_ir` is `[multiplicity, component]`, the layout of arguments and results. `ir_mul` is `[component,
multiplicity]`, used inside a model so that channels are adjacent lanes.
"""

from collections.abc import Callable, Iterable

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.operations import create_op
from gcomp.symbolic.types import FeatureType

# Maps an operand index, its type and a summand index to the accesses of that summand's components.
Layout = Callable[[int, FeatureType, int], list[StridedAccess]]


def access_component(operand: int, type: FeatureType, summand: int, component: int) -> StridedAccess:
    """Access one `ir_mul` component, with a lane for each channel. A single channel is broadcast."""
    channels = type.summands[summand].multiplicity
    return StridedAccess(operand, type.offsets[summand] + component * channels, int(channels > 1))


def access_ir_mul(operand: int, type: FeatureType, summand: int) -> list[StridedAccess]:
    dim = type.summands[summand].representation.dim
    return [access_component(operand, type, summand, component) for component in range(dim)]


def access_mul_ir(operand: int, type: FeatureType, summand: int) -> list[StridedAccess]:
    channels, representation = type.summands[summand]
    start, stride = type.offsets[summand], representation.dim if channels > 1 else 0
    return [StridedAccess(operand, start + component, stride) for component in range(representation.dim)]


def select_channels(accesses: Iterable[StridedAccess], first: int, step: int) -> list[StridedAccess]:
    """The same components, with lane n on channel `first + n * step`."""
    return [StridedAccess(n, offset + first * stride, step * stride) for n, offset, stride in accesses]


def has_one_layout(type: FeatureType) -> bool:
    return all(channels <= 1 or representation.dim == 1 for channels, representation in type.summands)


def lower_relayout(type: FeatureType, to_ir_mul: bool) -> RowwiseOp | None:
    """Return the conversion between `mul_ir` and `ir_mul`, or None if they are the same for `type`."""
    if has_one_layout(type):
        return None
    source, target = (access_mul_ir, access_ir_mul) if to_ir_mul else (access_ir_mul, access_mul_ir)
    loops = tuple(
        make_loop(channels, zip(target(1, type, n), map(read, source(0, type, n))))
        for n, (channels, _) in enumerate(type.summands)
        if channels
    )
    return create_op("to_inner" if to_ir_mul else "to_public", [type.dim], type.dim, loops)
