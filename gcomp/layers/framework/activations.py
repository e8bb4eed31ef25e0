"""Scalar activation functions, and the gains that give them a unit second moment."""

from collections.abc import Callable
from functools import cache
from math import erf, erfc, exp, fsum, log1p, pi, sqrt, tanh
from typing import Literal

from gcomp.algebra.expression import Expr, apply, if_at_most


def _compute_leaky_relu(x: Expr, slope: float = 0.01) -> Expr:
    return if_at_most(x, 0, slope * x, x)


# Each comparison is false for NaN, so NaN propagates.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "relu": lambda x: if_at_most(x, 0, 0, x),
    "silu": lambda x: x * apply("sigmoid", x),
    "gelu": lambda x: x * (0.5 + 0.5 * apply("erf", x / sqrt(2))),
    "elu": lambda x: if_at_most(x, 0, apply("exp", if_at_most(x, 0, x, 0)) - 1, x),
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "softplus": lambda x: apply("softplus", x),
    "leaky_relu": _compute_leaky_relu,
}
ActivationName = Literal["relu", "silu", "gelu", "elu", "tanh", "sigmoid", "softplus", "leaky_relu"]

_FLOAT_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x / (1 + exp(-x)),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "tanh": tanh,
    "gelu": lambda x: x * (0.5 + 0.5 * erf(x / sqrt(2))),
    "softplus": lambda x: log1p(exp(x)),
}
# The mean squares of the functions with a kink, on which the trapezoid rule converges slowly
_MEAN_SQUARES = {
    "relu": 0.5,
    "leaky_relu": 0.5 + 0.5 * 0.01**2,
    "elu": 1 + exp(2) * erfc(sqrt(2)) / 2 - exp(0.5) * erfc(sqrt(0.5)),
}


@cache
def compute_gain(name: str) -> float:
    """On a smooth integrand that vanishes at both ends, the trapezoid rule is exact to rounding."""
    if name in _MEAN_SQUARES:
        return 1 / sqrt(_MEAN_SQUARES[name])
    step, function = 1 / 8, _FLOAT_FUNCTIONS[name]
    points = [n * step for n in range(-96, 97)]
    return 1 / sqrt(step / sqrt(2 * pi) * fsum(function(x) ** 2 * exp(-x * x / 2) for x in points))


@cache
def get_normalized_activation(name: str) -> Callable[[Expr], Expr]:
    """Return the activation `name`, scaled to unit mean square on a standard normal input."""
    return lambda x: compute_gain(name) * FUNCTIONS[name](x)
