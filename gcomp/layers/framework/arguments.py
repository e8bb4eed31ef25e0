"""The argument types that a layer can declare in its annotations."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from gcomp.layers.framework.registry import SAME, get_enum_values, load_layers
from gcomp.layers.framework.values import (
    Feature,
    GraphInput,
    IndexInput,
    SpecValue,
    describe_value,
    is_number,
)
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError, join_words, suggest_name
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.types import FeatureType


class IntegerRange(NamedTuple):
    minimum: int
    maximum: int

    def coerce(self, value: Any, span: Span, subject: str) -> int:
        if not (is_number(value) and value == int(value) and self.minimum <= value <= self.maximum):
            expected = f"an integer from {self.minimum} to {self.maximum:,}"
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}")
        return int(value)


class PerAxis(NamedTuple):
    minimum: int

    def coerce(self, value: SpecValue, span: Span, subject: str) -> int | tuple[int, ...]:
        bounds = IntegerRange(self.minimum, limits.WINDOW)
        if isinstance(value, tuple):
            return tuple(bounds.coerce(item, span, f"each entry of {subject}") for item in value)
        return bounds.coerce(value, span, subject)


class PerAxisOrSame:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> object:
        return value if value == SAME else PerAxis(0).coerce(value, span, subject)


class Taps:
    """The sides of a box, or a list of offsets."""

    def coerce(self, value: SpecValue, span: Span, subject: str) -> object:
        if not (isinstance(value, tuple) and value and all(isinstance(item, tuple) for item in value)):
            return PerAxis(1).coerce(value, span, subject)
        bounds, entry = IntegerRange(-limits.TAPS, limits.TAPS), f"each entry of an offset in {subject}"
        offsets = (item for item in value if isinstance(item, tuple))
        return tuple(tuple(bounds.coerce(n, span, entry) for n in offset) for offset in offsets)


class Positive:
    def coerce(self, value: Any, span: Span, subject: str) -> float:
        if not (is_number(value) and value >= 1 / limits.MAGNITUDE):
            raise SpecError(span, f"{subject} should be a positive number, not {describe_value(value)}")
        return float(value)


class HalfOpenRange(NamedTuple):
    """The numbers from 0 up to, but excluding, `limit`."""

    limit: int

    def coerce(self, value: Any, span: Span, subject: str) -> float:
        if not (is_number(value) and 0 <= value < self.limit):
            expected = f"at least 0 and below {self.limit}"
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}")
        return float(value)


Probability = Annotated[float, HalfOpenRange(1)]
Width = Annotated[int, IntegerRange(1, limits.WIDTH)]
Length = Annotated[float, Positive()]
# One number for all axes, or a list with one for each
Extent = Annotated[int | tuple[int, ...], PerAxis(1)]
Padding = Annotated[int | tuple[int, ...], PerAxis(0)]
PaddingOrSame = Annotated[int | tuple[int, ...] | Literal["same"], PerAxisOrSame()]
Origin = Annotated[int | tuple[int, ...], PerAxis(-limits.WINDOW)]
Kernel = Annotated[Any, Taps()]

_ENUM_ALIASES = {"avg": "mean", "average": "mean"}
_TYPE_DESCRIPTIONS = {
    Feature: "a feature",
    FeatureType: "a type",
    FiniteGroup: "a group",
    GraphInput: "a graph",
    IndexInput: "an index",
    bool: "`true` or `false`",
}


def coerce_argument(annotation: Any, value: SpecValue, span: Span, subject: str) -> Any:
    """Validate `value` against `annotation`, and convert it. `subject` names the argument in an error."""
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = set(get_args(annotation)) - {NoneType}
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1].coerce(value, span, subject)
    if choices := get_enum_values(annotation):
        if value not in choices:
            expected = join_words((f"`{choice}`" for choice in choices), "or")
            fix = suggest_name(value, choices, _ENUM_ALIASES) if isinstance(value, str) else ""
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}", fix)
    elif not isinstance(value, annotation):
        fix = "turn it into a feature with `embed` or `lookup`" if isinstance(value, IndexInput) else ""
        fix = f"call it: `{value}(x)`" if isinstance(value, str) and value in load_layers() else fix
        expected = _TYPE_DESCRIPTIONS[annotation]
        raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}", fix)
    elif isinstance(value, Feature) and value.domain.kind == "shared":
        fix = "give it the rows of a feature `x` with `broadcast(..., x)`"
        raise SpecError(span, f"{subject} should have rows, but depends on parameters alone", fix)
    elif isinstance(value, FeatureType) and not value.dim:
        raise SpecError(span, f"{subject} is an empty type")
    return value
