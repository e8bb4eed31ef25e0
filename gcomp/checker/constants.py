"""Compile-time arithmetic on numbers and types, and the predefined names."""

import math
import operator
from collections.abc import Callable
from typing import Any

from gcomp.checker.groups import suggest_types
from gcomp.layers.framework.arguments import IntegerRange
from gcomp.layers.framework.registry import list_enum_values
from gcomp.layers.framework.site import check_type_limits
from gcomp.layers.framework.values import Feature, Group, SpecValue, describe_value, is_number
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.types import FeatureType
from gcomp.syntax import tree

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    # Floating-point, so that a huge power overflows instead of allocating a huge integer.
    "**": math.pow,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "sin": math.sin,
    "cos": math.cos,
    "erf": math.erf,
    "softplus": lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
    "leaky_relu": lambda x, slope=0.01: x if x > 0 else slope * x,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": lambda number: round(number),
    "abs": abs,
    "min": min,
    "max": max,
}


def get_predefined_names() -> dict[str, SpecValue]:
    return {"true": True, "false": False, "pi": math.pi, **{value: value for value in list_enum_values()}}


def evaluate_irreps(group: Group, node: tree.Irreps) -> FeatureType:
    if not group.is_spatial:
        raise SpecError(node.span, f"`{node.span.text}` is a type of O3 and SO3", suggest_types(group))
    if node.degree > limits.DEGREE:
        raise SpecError(node.span, f"the degree may be at most {limits.DEGREE}")
    irrep = Irrep(node.degree, node.parity if group.name == "O3" else 1)
    return check_type_limits(FeatureType.of([(node.multiplicity, irrep)]), node.span)


def apply_function(name: str, arguments: list[SpecValue], span: Span) -> int | float:
    """Apply the operator or function `name` to numbers."""
    for argument in arguments:
        if not is_number(argument):
            raise SpecError(span, f"`{name}` needs numbers, not {describe_value(argument)}")
    try:
        result = (_OPERATORS.get(name) or FUNCTIONS[name])(*arguments)
    except ZeroDivisionError:
        raise SpecError(span, "division by zero") from None
    except OverflowError:
        result = math.inf
    except (ValueError, TypeError):
        raise SpecError(span, f"`{name}` has no value for ({', '.join(map(str, arguments))})") from None
    if abs(result) > limits.MAGNITUDE:
        raise SpecError(span, f"this exceeds {limits.MAGNITUDE:g}, the limit on numbers")
    return result


def select_item(value: SpecValue, index: SpecValue, span: Span) -> SpecValue:
    """Return `value[index]`. A negative `index` counts from the end."""
    if not (isinstance(value, tuple) and value):
        fix = "take fields of a feature with `select`" if isinstance(value, Feature) else ""
        raise SpecError(span, f"only a list with items can be indexed, not {describe_value(value)}", fix)
    bounds = IntegerRange(-len(value), len(value) - 1)
    return value[bounds.coerce(index, span, f"an index into {describe_value(value)}")]


def apply_operator(symbol: str, left: SpecValue, right: SpecValue, span: Span) -> SpecValue:
    """Apply the operator `symbol` to numbers or types."""
    match left, symbol, right:
        case FeatureType() as first, "+", FeatureType() as second:
            return check_type_limits(first + second, span)
        case (FeatureType() as type, "*", factor) | (factor, "*", FeatureType() as type) if is_number(factor):
            multiplicity = IntegerRange(0, limits.WIDTH).coerce(factor, span, "a multiplicity")
            return check_type_limits(multiplicity * type, span)
        case (FeatureType(), _, _) | (_, _, FeatureType()):
            reason = f"`{symbol}` cannot combine {describe_value(left)} with {describe_value(right)}"
            raise SpecError(span, reason, "types add to types, and are multiplied by integers")
    return apply_function(symbol, [left, right], span)
