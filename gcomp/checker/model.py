"""A checked model, and its translation into a program."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain

from gcomp.checker.evaluator import CascadedError, Evaluator, LocalScope
from gcomp.checker.inputs import Input, declare_input, emit_argument_check
from gcomp.layers.framework.arguments import coerce_argument
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.frames import refuse_frame_type
from gcomp.layers.framework.layouts import find_mul_ir_features
from gcomp.layers.framework.values import Feature, GraphInput, Grid, LayerCall, ModelBuilder, Weight, Windows
from gcomp.lowering.layout import lower_relayout
from gcomp.program.ir import Program, Value
from gcomp.support.diagnostics import Diagnostic, DiagnosticCollector, SpecError
from gcomp.support.traversal import postorder
from gcomp.syntax import tree


@dataclass(frozen=True)
class CheckedModel:
    name: str
    inputs: dict[str, Input]
    outputs: tuple[Feature, ...]
    builder: ModelBuilder

    @cached_property
    def features(self) -> list[Feature]:
        """The features that an output depends on, in the order of the spec."""
        needed = set(postorder(self.outputs, lambda feature: feature.inputs))
        return [feature for feature in self.builder.features if feature in needed]

    @property
    def weights(self) -> list[Weight]:
        return [weight for site in dict.fromkeys(f.site for f in self.features) for weight in site.weights]

    @property
    def parameter_count(self) -> int:
        return sum(weight.count for weight in self.weights if weight.trained)

    @property
    def warnings(self) -> list[Diagnostic]:
        heads = postorder(self.outputs, _list_summed_inputs)
        bounded = "this `mlp` ends in SiLU, so the prediction is bounded below", "add a `linear` after it"
        mlps = (head.site for head in heads if head.site.layer == "mlp")
        warnings = [(site.span, *bounded) for site in mlps if "activation" not in site.arguments]
        used = {feature.site for feature in self.features}
        warnings += [
            (site.span, f"no result of `{self.name}` depends on this `{site.layer}`, so it is left out", "")
            for site in (feature.site for feature in self.builder.features)
            if site.weights and site not in used
        ]
        return [Diagnostic(*warning, severity="warning") for warning in dict.fromkeys(warnings)]

    def build_program(self) -> Program:
        """Return the program before any pass. It also sets the deviations of the filters."""
        emit = Emitter(self.inputs, find_mul_ir_features(self.features))
        tensors = (emit.arguments[name] for name, value in self.inputs.items() if isinstance(value, Feature))
        # A running statistic may be removed from its module, so it cannot be the reference.
        weights = (emit.get_value(weight) for weight in self.weights if weight.trained)
        emit.reference = next(chain(weights, tensors))
        for name, value in self.inputs.items():
            if not isinstance(value, GraphInput):
                emit_argument_check(emit, name, value)
        for feature in self.features:
            emit.lower(feature)
        emit.layers = ()
        return emit.build(self.name, [_emit_result(emit, output) for output in self.outputs])


def _list_summed_inputs(feature: Feature) -> tuple[Feature, ...]:
    """The inputs of a layer that only adds, joins or scales them."""
    is_scaling = feature.site.layer in ("*", "/") and len(feature.inputs) == 1
    return feature.inputs if is_scaling or feature.site.layer in ("+", "concat", "global_pool") else ()


def _emit_result(emit: Emitter, output: Feature) -> Value:
    relayout = None if output in emit.mul_ir_features else lower_relayout(output.type, to_ir_mul=False)
    x = emit.map(relayout, output) if relayout else emit.get_value(output)
    if output.domain.has_leading_dimensions:
        return emit.call("restore_leading_dimensions", x, emit.get_leading_shape(output.domain))
    if not isinstance(output.domain, Grid):
        return x
    shape = emit.get_shape(output.domain.array)
    x = emit.call("unpack_hexagon", x, shape) if output.domain.hexagonal else x
    return emit.call("rows_to_grid", x, shape)


def _list_all_windows(evaluator: Evaluator, declaration: tree.ModelDeclaration) -> Windows:
    """Check the model again without its declared sizes, to get the constraints after a violated one."""
    ports = (
        replace(port, domain=port.domain.name) if isinstance(port.domain, tree.Subscript) else port
        for port in declaration.ports
    )
    evaluator.errors = DiagnosticCollector()
    with suppress(SpecError, CascadedError):
        check_model(evaluator, replace(declaration, ports=tuple(ports)))
    return evaluator.builder.windows


def check_model(evaluator: Evaluator, declaration: tree.ModelDeclaration) -> CheckedModel:
    list_all_windows = cache(partial(_list_all_windows, copy(evaluator), declaration))
    evaluator.builder = ModelBuilder(evaluator.group, list_all_windows=list_all_windows)
    inputs, scope = {}, LocalScope(dict.fromkeys(port.name.text for port in declaration.ports))
    for port in declaration.ports:
        with evaluator.recover_from_errors():
            inputs[port.name.text] = scope.names[port.name.text] = declare_input(evaluator, port)
    results = evaluator.run_body(declaration, scope)
    outputs = tuple(coerce_argument(Feature, value, span, "a model's result") for span, value in results)
    for (span, _), output in zip(results, outputs):
        refuse_frame_type(LayerCall(evaluator.builder, "return", (), span), output.type)
    model = CheckedModel(declaration.name.text, inputs, outputs, evaluator.builder)
    if not (model.weights or any(isinstance(value, Feature) for value in inputs.values())):
        reason = f"`{model.name}` has neither weights nor a feature argument to take its dtype from"
        raise SpecError(declaration.name.span, reason, "multiply the result by a `parameter`")
    return model
