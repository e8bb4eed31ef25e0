"""Translates the hosts' radial bases, envelopes and networks of scalars."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gcomp.algebra.expression import Expr, apply, if_at_most
from gcomp.interop.adapter import UnsupportedError, require_class
from gcomp.interop.modules.e3nn import lower_linear_paths, read_normalized_activation
from gcomp.interop.modules.translator import Translator
from gcomp.lowering.geometry import compute_envelope, lower_norm
from gcomp.nn.activations import Activation
from gcomp.nn.base import parse_feature_type
from gcomp.program.ir import Value

# A Bessel basis is 0/0 at the length zero. This length gives the limit, and keeps derivatives finite.
_MIN_LENGTH = 1e-12


class ComputedWeight(NamedTuple):
    """Stands for a module whose `weight` is computed in each call."""

    function: Callable[[Any], torch.Tensor]
    argument: Any

    @property
    def weight(self) -> torch.Tensor:
        return self.function(self.argument)


class DenseLayer(NamedTuple):
    """`activation(scale * x @ module.weight)`"""

    module: Any
    scale: float
    activation: Activation


def read_fully_connected_net(net: Any) -> list[DenseLayer]:
    require_class(net, "e3nn.nn._fc.FullyConnectedNet")
    return list(map(read_dense_layer, net))


def read_dense_layer(module: Any) -> DenseLayer:
    require_class(module, "e3nn.nn._fc._Layer")
    activation = read_normalized_activation(module.act)
    scaled = activation._replace(gain=activation.gain * module.var_out**0.5)
    return DenseLayer(module, (module.h_in * module.var_in) ** -0.5, scaled)


def translate_dense_layers(translator: Translator, layers: Sequence[DenseLayer], x: Value) -> Value:
    for module, scale, activation in layers:
        source, target = (parse_feature_type(f"{width}x0e") for width in module.weight.shape)
        op = lower_linear_paths(source, target, [(0, 0, scale)])
        x = translator.apply(op, x, translator.add_weight(module))
        if (activation.name, activation.gain) != ("identity", 1):
            x = translator.map_columns("activation", activation.__call__, x)
    return x


def translate_norm(translator: Translator, vectors: Value) -> Value:
    return translator.apply(lower_norm(parse_feature_type("1o")), vectors, name="length")


def compute_bessel(length: Expr, frequency: Expr) -> Expr:
    """`sin(pi * frequency * length) / length`. A table's first knots may lie at negative lengths."""
    length = if_at_most(length * length, _MIN_LENGTH**2, _MIN_LENGTH, length)
    return apply("sinpi", frequency * length) / length


def compute_polynomial_envelope(x: Expr, power: float, is_masked: bool = True) -> Expr:
    """DimeNet's envelope of `x`, the length over the cutoff. With `is_masked`, it is zero from 1 on."""
    if power != int(power):
        raise UnsupportedError(f"the power of its envelope, {power}, is no integer")
    return compute_envelope(if_at_most(1, x, 1, x) if is_masked else x, int(power))
