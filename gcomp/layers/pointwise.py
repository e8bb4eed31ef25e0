"""Activations, elementary functions, `min` and `max`, on each component."""

import math
from collections.abc import Callable
from functools import partial, reduce

from gcomp.algebra import functions
from gcomp.algebra.expression import Expr, apply
from gcomp.layers.framework.activations import FUNCTIONS
from gcomp.layers.framework.operands import (
    Number,
    Operand,
    apply_pointwise,
    require_matching_types,
    require_symmetric_function,
)
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, describe_value

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: function for name, function in FUNCTIONS.items() if name != "leaky_relu"},
    **{name: partial(apply, name) for name in ("exp", "sqrt", "erf")},
    "sin": functions.compute_sin,
    "cos": functions.compute_cos,
    "abs": functions.compute_abs,
}
_ODD_FUNCTIONS = {"tanh", "sin", "erf"}
_ALIASES = {"silu": ("swish",), "sigmoid": ("logistic",)}


def apply_function(site: Site, x: Operand) -> Feature:
    name = site.layer
    # The evaluator computes those functions that are defined on numbers.
    if not isinstance(x, Feature):
        raise site.error(f"`x` of `{name}` should be a feature, not {describe_value(x)}", at="x")
    require_symmetric_function(site, x, f"`{name}`", name in _ODD_FUNCTIONS)
    return apply_pointwise(site, name, _FUNCTIONS[name], x)


for _name in _FUNCTIONS:
    layer(_name, _ALIASES.get(_name, ()))(apply_function)


@layer("log", aliases=("ln",))
def log(site: Site, x: Operand, base: Number = math.e) -> Feature:
    if base <= 0 or base == 1:
        raise site.error(f"`base` of `log` should be positive and not 1, got {base}", at="base")
    require_symmetric_function(site, x, "`log`")
    return apply_pointwise(site, "log", lambda x: apply("log", x) * (1 / math.log(base)), x)


@layer("leaky_relu", aliases=("LeakyReLU",))
def leaky_relu(site: Site, x: Operand, slope: Number = 0.01) -> Feature:
    require_symmetric_function(site, x, "`leaky_relu`")
    return apply_pointwise(site, "leaky_relu", FUNCTIONS["leaky_relu"], x, slope)


@layer("min", aliases=("minimum",))
@layer("max", aliases=("maximum", "clamp", "clip"))
def select_extremum(site: Site, a: Operand, b: Operand, *others: Operand) -> Feature:
    require_matching_types(site, a, b, *others)
    if constants := tuple(x for x in others if not isinstance(x, Feature)):
        site.arguments["others"] = constants
    function = functions.compute_maximum if site.layer == "max" else functions.compute_minimum
    return apply_pointwise(site, site.layer, lambda *values: reduce(function, values), a, b, *others)
