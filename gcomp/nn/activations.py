"""Identifies a torch callable by its values, and scales it as e3nn does."""

from collections.abc import Callable
from functools import cache, partial
from math import log, pi, sqrt
from typing import Any, NamedTuple

import numpy as np
import torch

from gcomp.algebra.expression import Expr, apply
from gcomp.algebra.functions import compute_abs
from gcomp.algebra.reference import interpret
from gcomp.layers.framework.activations import FUNCTIONS
from gcomp.layers.framework.fields import elementwise

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = FUNCTIONS | {
    "identity": lambda x: x,
    "abs": compute_abs,
    "shifted softplus": lambda x: apply("softplus", x) - log(2),
    "gelu by tanh": lambda x: x * (0.5 + 0.5 * apply("tanh", sqrt(2 / pi) * (x + 0.044715 * (x * x * x)))),
    "mish": lambda x: x * apply("tanh", apply("softplus", x)),
}

# The range distinguishes a function from a clamped one. The second half negates the first.
_PROBES = np.outer([1, -1], np.geomspace(1e-3, 1e6, 256)).ravel()
# torch's softplus is linear above a threshold, with an error of 1e-10, and shifts are often float32.
_TOLERANCE = 1e-8


class Activation(NamedTuple):
    """`parity` is 1 for an even function, -1 for an odd one, and otherwise 0."""

    name: str
    gain: float
    parity: int

    def __call__(self, x: Expr) -> Expr:
        return self.gain * ACTIVATIONS[self.name](x)


def identify_activation(function: Any, subject: str) -> Activation:
    """None is the identity, and an `Activation` keeps its gain. `subject` names the argument in an error."""
    if isinstance(function, Activation):
        return function
    if function is None:
        return Activation("identity", 1.0, -1)
    if not callable(function):
        raise TypeError(f"{subject} should be a function or None, got {type(function).__name__}")
    if isinstance(function, torch.nn.Module) and list(function.parameters()):
        raise ValueError(f"{subject} has parameters, which a gate cannot train")
    values = function(torch.tensor(_PROBES, device="cpu")).detach().numpy()
    is_close = partial(np.allclose, rtol=_TOLERANCE, atol=_TOLERANCE)
    matching = (name for name in ACTIVATIONS if is_close(values, _evaluate_probes(name)))
    if values.shape != _PROBES.shape or (name := next(matching, None)) is None:
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"{subject}, {function}, is none of the functions that have kernels: {names}")
    right, left = np.split(values, 2)
    parity = int(np.allclose(left, right)) - int(np.allclose(left, -right))
    return Activation(name, _compute_gain(name), parity)


@cache
def _evaluate_probes(name: str) -> np.ndarray:
    return _evaluate_activation(name, _PROBES)


def _evaluate_activation(name: str, points: np.ndarray) -> np.ndarray:
    operation = elementwise("activation", 1, ACTIVATIONS[name])
    return interpret(operation, [points[:, None]], [], [len(points)])[0][:, 0]


@cache
def _compute_gain(name: str) -> float:
    """e3nn estimates the second moment from exactly these samples, and drops a gain close to one."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(1_000_000, generator=generator, dtype=torch.float64, device="cpu")
    gain = float(np.mean(_evaluate_activation(name, samples.numpy()) ** 2) ** -0.5)
    return 1.0 if abs(gain - 1) < 1e-4 else gain
