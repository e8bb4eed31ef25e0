"""Sums, differences, products, quotients and powers of features and numbers."""

import operator
from collections.abc import Callable
from functools import partial
from math import log

from gcomp.algebra.expression import Expr, apply
from gcomp.algebra.functions import compute_power
from gcomp.layers.framework.fields import count_fields, lower_fieldwise
from gcomp.layers.framework.operands import (
    SHARED,
    apply_pointwise,
    create_type_mismatch,
    map_features,
    require_matching_types,
    require_symmetric_function,
)
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, SpecValue, describe_value, is_number
from gcomp.lowering.layout import access_ir_mul
from gcomp.support import limits

_OPERATORS: dict[str, tuple[str, Callable[..., Expr]]] = {
    "+": ("add", operator.add),
    "-": ("subtract", operator.sub),
    "*": ("multiply", operator.mul),
    "/": ("divide", operator.truediv),
    "**": ("power", compute_power),
}
# A checkpoint's schema records a number on the left of these operators under a name of its own.
_LEFT_OPERAND_NAMES = {"-": "minuend", "/": "numerator", "**": "base"}


def apply_operator(site: Site, left: SpecValue, right: SpecValue) -> Feature:
    """Apply the operator `site.layer`. At least one operand is a feature."""
    symbol = site.layer
    if symbol in _OPERATORS and isinstance(left, Feature) and isinstance(right, Feature):
        if SHARED not in (left.domain, right.domain):
            site.require_one_domain(left, right)
        if symbol in ("*", "/"):
            return _multiply_features(site, left, right)
        return _combine_features(site, left, right)
    x, number = (left, right) if isinstance(left, Feature) else (right, left)
    if (
        symbol in _OPERATORS
        and isinstance(x, Feature)
        and isinstance(number, int | float)
        and is_number(number)
    ):
        site.arguments[_LEFT_OPERAND_NAMES.get(symbol, "constant") if x is right else "constant"] = number
        return _apply_number(site, x, number, is_number_first=x is right)
    fix = "features and numbers combine by `+`, `-`, `*`, `/` and `**`"
    raise site.error(f"`{symbol}` cannot combine {describe_value(left)} with {describe_value(right)}", fix)


def _apply_number(site: Site, x: Feature, number: float, is_number_first: bool) -> Feature:
    match site.layer, is_number_first:
        case "*", _:
            return _scale_feature(site, x, number)
        case "/", False:
            if abs(number) < 1 / limits.MAGNITUDE:
                raise site.error("division by zero, or by a number too close to it")
            return _scale_feature(site, x, 1 / number)
        case "/", True:
            if not all(rep.is_signed_permutation for _, rep in x.type.summands):
                site.require_permutation(x, "a reciprocal", "divide by its `norm`")
            reciprocal = apply_pointwise(
                site, "reciprocal", lambda y: (number or 1) * compute_power(y, -1), x
            )
            return reciprocal if number else _scale_feature(site, reciprocal, 0)
        case "**", True:
            if number <= 0:
                reason = f"a power with a feature as its exponent needs a positive base, not {number:g}"
                raise site.error(reason, "raise the absolute value of the base instead")
            require_symmetric_function(site, x, "`**`")
            return apply_pointwise(site, "power", lambda y: apply("exp", log(number) * y), x)
        case "**", False:
            if number % 2 != 1:
                site.require_permutation(x, f"the power {number:g}", "take the power of its `norm`")
            elif not all(rep.is_signed_permutation for _, rep in x.type.summands):
                site.require_permutation(x, "a power", "take the power of its `norm`")
        case _:
            fix = "add a feature of the same type, or `select` the invariants first"
            site.require_permutation(x, "adding a number", fix)
    return apply_pointwise(site, *_OPERATORS[site.layer], *((number, x) if is_number_first else (x, number)))


def _scale_feature(site: Site, x: Feature, factor: float) -> Feature:
    if factor == 0:
        return site.feature(x.type, x.domain, lambda emit: emit.call("multiply_by_zero", x), x)
    return apply_pointwise(site, "scale", operator.mul, x, factor)


def _combine_features(site: Site, left: Feature, right: Feature) -> Feature:
    """A `parameter` of one invariant adds as a number does."""
    has_number = any(x.domain == SHARED and x.type.dim == 1 for x in (left, right))
    if site.layer == "**" or has_number:
        require_matching_types(site, left, right)
    elif left.type != right.type:
        raise create_type_mismatch(site, left.type, right.type)
    return apply_pointwise(site, *_OPERATORS[site.layer], left, right)


def _multiply_features(site: Site, x: Feature, factor: Feature) -> Feature:
    def can_scale(scaled: Feature, by: Feature) -> bool:
        return by.type in (site.group.invariants(1), site.group.invariants(count_fields(scaled.type)))

    name, function = _OPERATORS[site.layer]
    if site.layer == "*" and not can_scale(x, factor) and can_scale(factor, x):
        x, factor = factor, x
    if can_scale(x, factor) and factor.type.dim > 1:
        lower = partial(lower_fieldwise, name, x.type, access_ir_mul, lambda x, _, by: function(x, by))
        return map_features(site, x.type, lower, x, factor)
    if not can_scale(x, factor):
        if x.type not in (factor.type, site.group.invariants(1)):
            fix = f"scale by one invariant (`{site.group.trivial}`), or by one for each field"
            raise site.error(f"`{site.layer}` cannot scale `{x.type}` by `{factor.type}`", fix)
        fix = "use `dot` or `tensor_product`" if site.layer == "*" else "divide by its `norm`"
        site.require_permutation(factor, f"`{site.layer}` of each component", fix)
    return apply_pointwise(site, name, function, x, factor)
