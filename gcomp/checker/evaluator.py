"""Executes the statements of a spec at compile time. Each layer call is recorded in the model builder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import Parameter
from itertools import chain

from gcomp.checker import constants, groups
from gcomp.checker.binding import ArgumentNode, Binding, EvaluatedArgument, bind_arguments
from gcomp.layers import arithmetic
from gcomp.layers.framework.arguments import IntegerRange, coerce_argument
from gcomp.layers.framework.operands import SHARED, adopt_group
from gcomp.layers.framework.registry import get_enum_values, list_enum_values, load_layers
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Group, ModelBuilder, SpecValue, describe_value
from gcomp.support import limits
from gcomp.support.diagnostics import (
    DiagnosticCollector,
    Span,
    SpecError,
    format_count,
    join_words,
    suggest_name,
)
from gcomp.symbolic.groups import LATTICE_GROUPS, GroupError, lattice_group
from gcomp.symbolic.types import FeatureType
from gcomp.syntax import tree

_NAME_ALIASES = {"avg": "mean", "average": "mean", "scalar": "trivial", "regular_repr": "regular"}
# As an argument that accepts it, one of these words takes precedence over a variable of the same name. Every
# other word yields to the spec's own names, so that a new word changes the meaning of no spec.
_RESERVED_WORDS = {
    *(
        "max",
        "mean",
        "sum",
        "nearest",
        "linear",
        "zeros",
        "circular",
        "reflect",
        "replicate",
        "error",
        "zero",
    ),
    *("component", "norm", "none", "element", "path"),
    *("uuu", "uuw", "uvu", "uvv", "uvw", "uvuv", "u_lt_vw", "uvu_lt_v"),
}


class CascadedError(Exception):
    """Raised on use of a value whose error has already been reported."""


@dataclass
class LocalScope:
    """The local names of a model body or of one block call. A name is None if its definition had an error."""

    names: dict[str, SpecValue | None] = field(default_factory=dict)
    path: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()
    call_counts: Counter[str] = field(default_factory=Counter)

    def create_call_path(self, name: str) -> tuple[str, ...]:
        """Number the next call of the layer or block `name`, and return its path."""
        self.call_counts[name] += 1
        return (*self.path, f"{name}_{self.call_counts[name]}")


class Evaluator:
    """Types resolve in `group`: the spec's or, within a call, that of a preceding feature argument."""

    def __init__(self, group: Group, blocks: dict[str, tree.BlockDeclaration], models: set[str]) -> None:
        self.group, self.blocks, self.models = group, blocks, models
        self.globals: dict[str, SpecValue | None] = dict(constants.get_predefined_names())
        for name in (blocks.keys() & list_enum_values()) - _RESERVED_WORDS:
            del self.globals[name]
        self.errors = DiagnosticCollector()
        self.builder = ModelBuilder(group)
        self._depth = self._evaluation_count = 0

    @contextmanager
    def recover_from_errors(self, *nodes: tree.Expression) -> Iterator[None]:
        """Record an error raised while evaluating `nodes`, and continue. Raise once a limit is exceeded."""
        group, depth = self.group, self._depth
        try:
            yield
            return
        except SpecError as error:
            self.errors.add(error)
        except CascadedError:
            pass
        self.group, self._depth = group, depth
        if (
            self.errors.is_full
            or self._evaluation_count > limits.EVALUATIONS
            or len(self.builder.features) >= limits.LAYERS
            or self.builder.weight_tensors > limits.WEIGHTS
        ):
            self.errors.raise_errors()
        # The rest of `nodes` has no types, but its arguments can still be bound to parameters.
        for call, is_piped in chain.from_iterable(map(tree.iter_calls, nodes)):
            self._evaluation_count += 1
            try:
                self._bind_call(call, EvaluatedArgument(call.span, 0) if is_piped else None)
            except SpecError as error:
                self.errors.add(error)
            if self.errors.is_full:
                break

    def run_body(
        self, declaration: tree.BlockDeclaration | tree.ModelDeclaration, scope: LocalScope
    ) -> list[EvaluatedArgument]:
        """Execute the statements of `declaration`, and return its results."""
        if not any(isinstance(statement, tree.Return) for statement in declaration.body):
            reason = f"`{declaration.name.text}` returns nothing"
            raise SpecError(declaration.name.span, reason, "end it with `return ...`")
        *statements, last = declaration.body
        self._run_statements(statements, scope)
        assert isinstance(last, tree.Return)
        results = []
        for node in last.values:
            with self.recover_from_errors(node):
                results.append(EvaluatedArgument(node.span, self._evaluate_multiple(node, scope)))
        if len(results) < len(last.values):
            raise CascadedError
        return [EvaluatedArgument(span, item) for span, value in results for item in _as_list(value)]

    def _run_statements(self, statements: Sequence[tree.Statement], scope: LocalScope) -> None:
        for statement in statements:
            match statement:
                case tree.Assignment(span, targets, node):
                    values: Sequence[SpecValue | None] = [None] * len(targets)
                    with self.recover_from_errors(node):
                        values = _unpack_values(self._evaluate_multiple(node, scope), len(targets), span)
                    scope.names.update(zip((target.text for target in targets), values))
                case tree.Repeat(span, count, body):
                    value = self.evaluate(count, scope)
                    iteration_count = IntegerRange(0, limits.REPEATS).coerce(value, count.span, "the count")
                    self._enter_nesting(span)
                    for _ in range(iteration_count):
                        self._count_evaluation(span)
                        self._run_statements(body, scope)
                        if self.errors.diagnostics:
                            break
                    self._depth -= 1
                case tree.Return(span):
                    raise SpecError(span, "`return` must be the last statement of its block or model")

    def _count_evaluation(self, span: Span) -> None:
        self._evaluation_count += 1
        if self._evaluation_count > limits.EVALUATIONS:
            raise SpecError(span, f"the spec expands to more than {limits.EVALUATIONS:,} expressions")

    def _enter_nesting(self, span: Span) -> None:
        self._count_evaluation(span)
        self._depth += 1
        if self._depth > limits.NESTING:
            reason = f"expressions, repeats and block calls nest more than {limits.NESTING} deep"
            raise SpecError(span, reason)

    def evaluate(self, node: ArgumentNode, scope: LocalScope) -> SpecValue:
        return _require_single_value(self._evaluate_multiple(node, scope), node.span)

    def _evaluate_multiple(self, node: ArgumentNode, scope: LocalScope) -> SpecValue:
        """Return the value of `node`, or a list for a block call with several results."""
        self._enter_nesting(node.span)
        try:
            return self._evaluate_node(node, scope)
        except GroupError as error:
            raise SpecError(node.span, str(error)) from None
        finally:
            self._depth -= 1

    def _evaluate_node(self, node: ArgumentNode, scope: LocalScope) -> SpecValue:
        match node:
            case EvaluatedArgument() | tree.Number():
                return node.value
            case tree.Irreps():
                return constants.evaluate_irreps(self.group, node)
            case tree.Name():
                return self._look_up_name(node, scope)
            case tree.ListLiteral():
                items = tuple(self.evaluate(item, scope) for item in node.items)
                if any(isinstance(n, tuple) for item in items if isinstance(item, tuple) for n in item):
                    raise SpecError(node.span, "lists nest at most two deep")
                return items
            case tree.Negation():
                return self._apply_operator("*", -1, self.evaluate(node.operand, scope), node.span)
            case tree.Call():
                return self._evaluate_call(node, None, scope)
            case tree.OperatorChain():
                return self._evaluate_chain(node, scope)
        if node.name.text in ("grid", "index") and node.name.text not in scope.names | self.globals:
            fix = "it is for a model's parameters: `grid[28, 28] of T`, `index[4]`"
            raise SpecError(node.span, f"`{node.name.text}[...]` is no value", fix)
        value = self._look_up_name(node.name, scope)
        for item in node.items:
            value = constants.select_item(value, self.evaluate(item, scope), node.span)
        return value

    def _look_up_name(self, name: tree.Name, scope: LocalScope) -> SpecValue:
        for names in (scope.names, self.globals):
            if name.text in names:
                if (value := names[name.text]) is None:
                    raise CascadedError
                return self._reinterpret_type(value, name.span)
        if name.text in self.blocks or name.text in load_layers():
            raise SpecError(name.span, f"`{name.text}` is no value", f"call it: `{name.text}(x)`")
        if name.text in groups.TYPE_NAMES:
            return groups.get_named_type(self.group, name.text, name.span)
        if name.text in LATTICE_GROUPS:
            return lattice_group(name.text)
        types = () if self.group.is_spatial else groups.TYPE_NAMES
        fix = suggest_name(name.text, [*self.globals, *types, *scope.names], _NAME_ALIASES)
        raise SpecError(name.span, f"unknown name `{name.text}`", fix)

    def _reinterpret_type(self, value: SpecValue, span: Span) -> SpecValue:
        return groups.reinterpret_type(self.group, value, span) if isinstance(value, FeatureType) else value

    def _evaluate_chain(self, node: tree.OperatorChain, scope: LocalScope) -> SpecValue:
        span, result = node.first.span, self._evaluate_multiple(node.first, scope)
        for term in node.terms:
            self._count_evaluation(term.span)
            left = _require_single_value(result, span)
            if term.operator == "|>":
                assert isinstance(term.operand, tree.Call)
                result = self._evaluate_call(term.operand, EvaluatedArgument(span, left), scope)
                span = term.operand.span
            else:
                right = self.evaluate(term.operand, scope)
                result = self._apply_operator(term.operator, left, right, term.span, scope.path)
                span = span.to(term.operand.span)
        return result

    def _apply_operator(
        self, symbol: str, left: SpecValue, right: SpecValue, span: Span, path: tuple[str, ...] = ()
    ) -> SpecValue:
        if not (group := _get_common_group(symbol, span, (left, right))):
            return constants.apply_operator(symbol, left, right, span)
        site = Site(self.builder, symbol, (*path, symbol), span, acting=group)
        return arithmetic.apply_operator(site, adopt_group(site, left), adopt_group(site, right))

    def _evaluate_arguments(
        self, nodes: Mapping[str, ArgumentNode], evaluate: Callable[[str, ArgumentNode], SpecValue]
    ) -> dict[str, SpecValue]:
        outer_group, values = self.group, {}
        for name, node in nodes.items():
            values[name] = value = evaluate(name, node)
            self.group = value.group if isinstance(value, Feature) else self.group
        # A type argument may precede the feature that determines the group.
        values = {name: self._reinterpret_type(value, nodes[name].span) for name, value in values.items()}
        self.group = outer_group
        return values

    def _evaluate_call(
        self, call: tree.Call, piped: EvaluatedArgument | None, scope: LocalScope
    ) -> SpecValue:
        name, binding = call.function.text, self._bind_call(call, piped)
        if name in self.blocks:
            return self._call_block(call, binding[0], scope)
        if name in load_layers():
            return self._call_layer(call, binding, scope)
        arguments = [self.evaluate(node, scope) for node in binding[1]]
        if name in groups.FUNCTIONS:
            return groups.FUNCTIONS[name](self.group, name, arguments, call.span)
        return constants.apply_function(name, arguments, call.span)

    def _bind_call(self, call: tree.Call, piped: EvaluatedArgument | None) -> Binding:
        name = call.function.text
        if name in self.blocks:
            declared = self.blocks[name].parameters
            optional = [p.name.text for p in declared if p.default]
            return bind_arguments(call, piped, [p.name.text for p in declared], optional)
        if name in load_layers():
            parameters = load_layers()[name].parameters
            named = [p for p in parameters if p.kind != p.VAR_POSITIONAL]
            optional = [p.name for p in named if p.default is not p.empty]
            variadic = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "")
            keyword_only = [p.name for p in named if p.kind == p.KEYWORD_ONLY]
            return bind_arguments(call, piped, [p.name for p in named], optional, variadic, keyword_only)
        if name in constants.FUNCTIONS or name in groups.FUNCTIONS:
            return bind_arguments(call, piped, (), variadic="arguments")
        if name in self.models:
            raise SpecError(call.function.span, f"the model `{name}` cannot be called", "make it a `block`")
        layers = load_layers()
        aliases = {alias: layer_name for layer_name, layer in layers.items() for alias in layer.aliases}
        fix = suggest_name(name, [*layers, *constants.FUNCTIONS, *groups.FUNCTIONS, *self.blocks], aliases)
        fix = fix or f"the layers are {join_words(sorted(layers))}"
        raise SpecError(call.function.span, f"unknown layer or block `{name}`", fix)

    def _call_block(self, call: tree.Call, nodes: dict[str, ArgumentNode], scope: LocalScope) -> SpecValue:
        name, block = call.function.text, self.blocks[call.function.text]
        if name in scope.blocks:
            raise SpecError(call.function.span, f"`{name}` calls itself", "use `repeat N { ... }` for depth")
        arguments = self._evaluate_arguments(nodes, lambda _, node: self.evaluate(node, scope))
        block_scope = LocalScope(dict(arguments), scope.create_call_path(name), (*scope.blocks, name))
        previous_error_count, results = len(self.errors.diagnostics), []
        try:
            with self.recover_from_errors():
                for parameter in block.parameters:
                    if parameter.default and parameter.name.text not in nodes:
                        block_scope.names[parameter.name.text] = self.evaluate(parameter.default, block_scope)
                results = [result.value for result in self.run_body(block, block_scope)]
        finally:
            for diagnostic in self.errors.diagnostics[previous_error_count:]:
                diagnostic.calls.append((name, call.function.span))
        if not results:
            raise CascadedError
        if len(results) > limits.SUMMANDS:
            raise SpecError(call.span, f"a block may have at most {limits.SUMMANDS} results")
        return results[0] if len(results) == 1 else results

    def _call_layer(self, call: tree.Call, binding: Binding, scope: LocalScope) -> SpecValue:
        name, (nodes, extra_nodes) = call.function.text, binding
        layer = load_layers()[name]
        parameters = {p.name: p for p in layer.parameters if p.kind != p.VAR_POSITIONAL}
        variadic = [p for p in layer.parameters if p.kind == p.VAR_POSITIONAL]

        def coerce(parameter: Parameter, node: ArgumentNode) -> SpecValue:
            words = _RESERVED_WORDS.intersection(get_enum_values(parameter.annotation))
            if isinstance(node, tree.Name) and node.text in words:
                return node.text
            subject = f"{'each of the ' * (parameter in variadic)}`{parameter.name}` of `{name}`"
            return coerce_argument(parameter.annotation, self.evaluate(node, scope), node.span, subject)

        values = self._evaluate_arguments(nodes, lambda n, node: coerce(parameters[n], node))
        extras = [coerce(variadic[0], node) for node in extra_nodes]
        # A piped argument may span several lines, so its errors are reported at the call.
        spans = {n: node.span for n, node in nodes.items() if not isinstance(node, EvaluatedArgument)}
        group = _get_common_group(name, call.span, [*values.values(), *extras])
        if name in constants.FUNCTIONS and not group:
            numbers = [values[n] for n in parameters if n in values]
            return constants.apply_function(name, [*numbers, *extras], call.span)
        site = Site(self.builder, name, scope.create_call_path(name), call.span, spans, values, group)
        arguments = {n: adopt_group(site, values.get(n, p.default)) for n, p in parameters.items()}
        keywords = {n: arguments.pop(n) for n, p in parameters.items() if p.kind == p.KEYWORD_ONLY}
        return layer.rule(site, *arguments.values(), *(adopt_group(site, x) for x in extras), **keywords)


def _get_common_group(layer: str, span: Span, values: Iterable[SpecValue]) -> Group | None:
    features = [value for value in values if isinstance(value, Feature)]
    acting = list(dict.fromkeys(x.group for x in [x for x in features if x.domain != SHARED] or features[:1]))
    if len(acting) > 1:
        reason = f"`{layer}` cannot mix features of {acting[0].name} with those of {acting[1].name}"
        raise SpecError(span, reason, "take both to one subgroup with `restrict`")
    return acting[0] if acting else None


def _as_list(value: SpecValue) -> list[SpecValue]:
    return value if isinstance(value, list) else [value]


def _unpack_values(value: SpecValue, target_count: int, span: Span) -> list[SpecValue]:
    if len(values := _as_list(value)) != target_count:
        reason = f"{format_count(target_count, 'name')} cannot take {format_count(len(values), 'value')}"
        raise SpecError(span, reason)
    return values


def _require_single_value(value: SpecValue, span: Span) -> SpecValue:
    if isinstance(value, list):
        reason = f"expected one value, but this gives {describe_value(value)}"
        raise SpecError(span, reason, "name them: `a, b = ...`")
    return value
