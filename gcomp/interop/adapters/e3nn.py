"""e3nn 0.4.4 and later: each module runs as the module of `gcomp.nn` with the same name.

Adapters call that `forward` directly, so that global module hooks run only for the host's modules.
"""

from collections.abc import Callable
from typing import Any

import torch

from gcomp import nn
from gcomp.interop.adapter import Adapter, Random, UnsupportedError, get_class_path
from gcomp.interop.modules import e3nn
from gcomp.interop.modules.compiled import CompiledProgram, compile_node_function
from gcomp.interop.modules.species import create_check_attributes, find_one_hot_species
from gcomp.interop.operands import Operand, Shape

_CHECK_ROW_COUNT = 5
# With fewer attributes, testing whether they are one-hot costs more than it saves.
_MIN_SPECIES_COUNT = 4


def _get_weight(argument: Any, module: Any, name: str) -> Any:
    """Return `argument`, or else the module's parameter. A missing parameter is an empty buffer."""
    weight = getattr(module, name)
    return weight if argument is None and weight.numel() else argument


def _list_weight_operands(module: Any, weight: Any, leading_shape: Shape) -> list[Operand]:
    if weight is None and not module.weight_numel:
        return []
    weight = module.weight if weight is None else weight
    return [Operand("weight", weight, (*leading_shape, module.weight_numel))]


def _draw_weights(module: Any, random: Random) -> list[torch.Tensor]:
    rows = () if module.shared_weights else (_CHECK_ROW_COUNT,)
    return [] if module.internal_weights or not module.weight_numel else [random(*rows, module.weight_numel)]


class TensorProductAdapter(Adapter):
    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        x, y, out = e3nn.read_operands(module)
        self.product = nn.TensorProduct(
            x, y, out, e3nn.read_paths(module), internal_weights=False, shared_weights=module.shared_weights
        )
        self.species_linear: CompiledProgram | None = None
        is_plain = get_class_path(type(module)) in e3nn.PRODUCTS
        if is_plain and e3nn.is_species_linear(module) and y.dim >= _MIN_SPECIES_COUNT:
            self.species_linear = compile_node_function(e3nn.translate_species_linear, module, x.dim)

    def list_operands(self, x: Any, y: Any, weight: Any = None) -> list[Operand]:
        x_width, y_width = self.product.irreps_in1.dim, self.product.irreps_in2.dim
        inputs = [Operand("x", x, (..., x_width)), Operand("y", y, (..., y_width))]
        leading_shape: Shape = () if self.module.shared_weights else (..., "rows")
        return inputs + _list_weight_operands(self.module, weight, leading_shape)

    def __call__(self, x: torch.Tensor, y: torch.Tensor, weight: Any = None) -> torch.Tensor:
        may_select = self.species_linear and weight is None and x.dim() == 2 and x.shape[:-1] == y.shape[:-1]
        if self.species_linear and may_select and (species := find_one_hot_species(y)):
            return self.species_linear.run({"x": x}, species=species)["y"]
        return self.product.forward(x, y, _get_weight(weight, self.module, "weight"))

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        x, y = (random(_CHECK_ROW_COUNT, irreps.dim) for irreps in e3nn.read_operands(self.module)[:2])
        inputs = [y, create_check_attributes(len(y), y.shape[1], y)] if self.species_linear else [y]
        return [call(x, second, *_draw_weights(self.module, random)) for second in inputs]


class TensorSquareAdapter(TensorProductAdapter):
    def list_operands(self, x: Any, weight: Any = None) -> list[Operand]:  # type: ignore[override]
        return super().list_operands(x, x, weight)

    def __call__(self, x: torch.Tensor, weight: Any = None) -> torch.Tensor:  # type: ignore[override]
        return super().__call__(x, x, weight)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        return call(random(_CHECK_ROW_COUNT, self.module.irreps_in1.dim), *_draw_weights(self.module, random))


class LinearAdapter(Adapter):
    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        # The module keeps neither `f_in` and `f_out` nor its normalisation, but shows them in its weights.
        self.copies = tuple(module.weight.shape[:-1])
        paths = [path for path in module.instructions if path.i_in >= 0]
        biased = {path.i_out for path in module.instructions if path.i_in < 0}
        for normalization in ("element", "path"):
            self.linear = nn.Linear(
                module.irreps_in,
                module.irreps_out,
                **dict(zip(("f_in", "f_out"), self.copies)),
                internal_weights=False,
                shared_weights=module.shared_weights,
                instructions=[path[:2] for path in paths],
                biases=[number in biased for number in range(len(module.irreps_out))],
                path_normalization=normalization,
            )
            if all(a.path_weight == b.path_weight for a, b in zip(self.linear.instructions, paths)):
                return
        raise UnsupportedError("its paths have scales of their own")

    def list_operands(self, features: Any, weight: Any = None, bias: Any = None) -> list[Operand]:
        module, copies = self.module, self.copies
        operands = [Operand("features", features, (..., *copies[:1], self.linear.irreps_in.dim))]
        if bias is not None or module.bias_numel:
            bias = module.bias if bias is None else bias
            operands.append(Operand("bias", bias, (*copies[1:], module.bias_numel)))
        # e3nn flattens the leading axes of unshared weights, and does not broadcast them.
        has_rows = not module.shared_weights and isinstance(features, torch.Tensor)
        rows = features.shape[: -1 - len(copies[:1])] if has_rows else ()
        return operands + _list_weight_operands(module, weight, (*rows, *copies))

    def __call__(self, features: torch.Tensor, weight: Any = None, bias: Any = None) -> torch.Tensor:
        weights = _get_weight(weight, self.module, "weight"), _get_weight(bias, self.module, "bias")
        return self.linear.forward(features, *weights)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        module = self.module
        biases = {"bias": random(module.bias_numel)} if module.bias_numel > module.bias.numel() else {}
        x = random(_CHECK_ROW_COUNT, *self.copies[:1], module.irreps_in.dim)
        return call(x, *_draw_weights(module, random), **biases)


class SphericalHarmonicsAdapter(Adapter):
    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.harmonics = e3nn.convert_harmonics(module)

    def list_operands(self, x: Any) -> list[Operand]:
        return [Operand("x", x, (..., 3))]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.harmonics.forward(x)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        return call(random(_CHECK_ROW_COUNT, 3))


class GateAdapter(Adapter):
    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.gate = e3nn.convert_gate(module)

    def list_operands(self, features: Any) -> list[Operand]:
        return [Operand("features", features, (..., self.gate.irreps_in.dim))]

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return self.gate.forward(features)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        return call(random(_CHECK_ROW_COUNT, self.module.irreps_in.dim))
