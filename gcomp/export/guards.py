"""The checks of a model's arguments, as assertions on symbolic sizes."""

import operator
from functools import reduce
from itertools import count
from math import prod
from typing import Any

from gcomp.algebra.sampling import SizeConstraint, get_axis_names
from gcomp.runtime.ports import FeatureSpec
from gcomp.support.torch_internals import trace_assertion


def check_rows(model: Any, name: str, x: Any, reference: Any) -> Any:
    port = model.inputs[name]
    _check_shape(port, x, ["rows", str(port.width)])
    return x, x.size(0)


def check_leading_dimensions(model: Any, name: str, x: Any, reference: Any) -> Any:
    width = model.inputs[name].width
    trace_assertion(x.size(-1) == width, f"{name} should have the shape [..., {width}]")
    return (rows := x.reshape(-1, width)), rows.size(0)


def restore_leading_dimensions(x: Any, shape: Any) -> Any:
    return x.reshape(shape + x.shape[1:])


def check_grid(model: Any, input_name: str, x: Any, reference: Any) -> tuple[Any, ...]:
    port = model.inputs[input_name]
    names = get_axis_names(len(port.windows))
    _check_shape(port, x, ["batch", str(port.width), *names])
    batch, *sides = (x.size(axis) for axis in (0, *range(2, 2 + len(names))))
    if port.shapes:
        shapes = [s for s in port.shapes if all(w.fits(n) for ws, n in zip(port.windows, s) for w in ws)]
        matches = reduce(operator.or_, (_are_equal(sides, shape) for shape in shapes))
        expected = " or ".join(str(list(shape)) for shape in shapes)
        trace_assertion(matches, f"{port.name} should have the sides {expected}")
    else:
        for name, windows, side in zip(names, port.windows, sides):
            _check_side(f"the {name} of {port.name}", windows, side)
        if port.hexagonal:
            is_odd_square = _are_equal((sides[0], sides[0] % 2), (sides[1], 1))
            trace_assertion(is_odd_square, f"{port.name} is no odd square")
    return (x, batch * prod(sides), batch, *sides)


def check_same_size(layer: str, kind: str, first: str, second: str, size: Any, other: Any) -> None:
    equal = _are_equal(size, other) if kind == "grid" else size == other
    trace_assertion(equal, f"`{layer}` gets different sizes from {first} and {second}")


def _are_equal(first: Any, second: Any) -> Any:
    return reduce(operator.and_, map(operator.eq, first, second))


def _check_shape(port: FeatureSpec, x: Any, axes: list[str]) -> None:
    message = f"{port.name} should have the shape [{', '.join(axes)}]"
    trace_assertion(x.dim() == len(axes), message)
    trace_assertion(x.size(1) == port.width, message)


def _check_side(subject: str, windows: tuple[SizeConstraint, ...], side: Any) -> None:
    minimum = next(n for n in count(1) if all(w.side.length(n) >= w.min_length for w in windows))
    if minimum > 1:
        trace_assertion(side >= minimum, f"{subject} should be at least {minimum}")
    for window in windows:
        if window.centred and (window.stride > 1 or window.remainder):
            message = f"{subject} puts the samples of `{window.layer}` off centre, which breaks the symmetry"
            trace_assertion(window.get_remainder(side) == window.remainder, message)
