"""Scalar functions that are composed of the primitive expressions."""

from math import pi

from gcomp.algebra.expression import ONE, Expr, apply, if_at_most, lift


def compute_power(base: Expr | float, exponent: Expr | float) -> Expr:
    """A constant integer `exponent` is expanded into products, so only then may `base` be negative."""
    base, exponent = lift(base), lift(exponent)
    if exponent.op != "constant" or not exponent.data.is_integer():
        return apply("power", base, exponent)
    factor, result = apply("reciprocal", base) if exponent.data < 0 else base, ONE
    for bit in f"{abs(int(exponent.data)):b}":
        result = result * result * (factor if bit == "1" else 1)
    return result


def compute_maximum(first: Expr | float, second: Expr | float) -> Expr:
    """At a tie, the gradient goes to `first`."""
    return apply("maximum", first, second)


def compute_minimum(first: Expr | float, second: Expr | float) -> Expr:
    return -compute_maximum(-first, -second)


def compute_abs(x: Expr) -> Expr:
    """The derivative at zero is zero, as in torch."""
    return if_at_most(x, 0, if_at_most(0, x, 0, -x), x)


def compute_sin(x: Expr) -> Expr:
    return apply("sinpi", x / pi)


def compute_cos(x: Expr) -> Expr:
    return apply("cospi", x / pi)
