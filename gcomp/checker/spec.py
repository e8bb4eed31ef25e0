"""Checks the declarations of a spec."""

import keyword
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from gcomp.checker import groups
from gcomp.checker.evaluator import Evaluator, LocalScope
from gcomp.checker.model import CheckedModel, check_model
from gcomp.layers.framework.arguments import coerce_argument
from gcomp.layers.framework.registry import list_enum_values
from gcomp.layers.framework.values import Group, SpecValue, describe_value
from gcomp.support import limits
from gcomp.support.diagnostics import Diagnostic, Source, Span, SpecError, join_words, suggest_name
from gcomp.symbolic.groups import LATTICE_GROUPS, FiniteGroup, lattice_group
from gcomp.symbolic.planar import is_polygon_group
from gcomp.symbolic.subgroups import as_polygon_group
from gcomp.symbolic.types import FeatureType
from gcomp.syntax import tree

_GROUPS = (*LATTICE_GROUPS, "O3", "SO3", "O2", "SO2")
_OTHER_GROUPS = ("C(n)", "D(n)", "S(n)", "matrices(...)", "permutations(...)", "steerable(G)")
_GROUP_ALIASES = {"E3": "O3", "SE3": "SO3", "C4": "p4", "D4": "p4m", "C2": "p2", "D2": "pmm", "Z2": "p1"}


@dataclass(frozen=True)
class Spec:
    source: Source
    overrides: dict[str, SpecValue]
    models: tuple[CheckedModel, ...]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [warning for model in self.models for warning in model.warnings]


def check_spec(
    source: Source, declarations: Sequence[tree.Declaration], overrides: Mapping[str, object]
) -> Spec:
    group = _evaluate_group(source, declarations, overrides)
    named = [d for d in declarations if not isinstance(d, tree.GroupDeclaration)]
    _check_names(group, named)
    definitions = [d for d in named if isinstance(d, tree.Definition)]
    models = [d for d in named if isinstance(d, tree.ModelDeclaration)]
    blocks = {d.name.text: d for d in named if isinstance(d, tree.BlockDeclaration)}
    _check_override_names(source, overrides, [d.name.text for d in definitions if d.keyword == "const"])

    evaluator = Evaluator(group, blocks, {model.name.text for model in models})
    overridden = [definition.name for definition in definitions if definition.name.text in overrides]
    settings = {name.text: _coerce_override(name, overrides[name.text]) for name in overridden}
    for definition in definitions:
        value = None
        with evaluator.recover_from_errors(definition.value):
            value = settings.get(definition.name.text, _evaluate_definition(evaluator, definition))
        evaluator.globals[definition.name.text] = value
    checked = []
    for model in models:
        with evaluator.recover_from_errors():
            checked.append(check_model(evaluator, model))
    evaluator.errors.raise_errors()
    if not models:
        raise SpecError(declarations[-1].span, "the spec has no model", "add `model Name(x: ...) { ... }`")
    return Spec(source, settings, tuple(checked))


def _evaluate_group(
    source: Source, declarations: Sequence[tree.Declaration], overrides: Mapping[str, object]
) -> Group:
    if not declarations or not isinstance(declarations[0], tree.GroupDeclaration):
        span = declarations[0].span if declarations else Span(source, 0, 0)
        fix = "begin with, for example, `group p4m` or `group O3`"
        raise SpecError(span, "a spec starts with its group", fix)
    for other in declarations[1:]:
        if isinstance(other, tree.GroupDeclaration):
            raise SpecError(other.span, "a spec has only one group", "give each group a file of its own")
    node, create_evaluator = (
        declarations[0].value,
        partial(_create_constant_evaluator, declarations, overrides),
    )
    if not (isinstance(node, tree.Call) and node.function.text == "steerable"):
        return _evaluate_group_expression(node, create_evaluator)
    fix = "write `steerable(G)`, where G is C(n), D(n), SO2, O2, SO3 or O3"
    if len(node.arguments) != 1 or node.arguments[0].keyword:
        raise SpecError(node.span, "`steerable` takes one group", fix)
    group = _evaluate_group_expression(node.arguments[0].value, create_evaluator)
    if group.finite and not is_polygon_group(group.finite):
        if (polygon := as_polygon_group(group.finite)) != group.finite:
            fix = f"write `steerable({polygon})` for band-limited filters, or `group {group.name}` for all"
        raise SpecError(node.arguments[0].value.span, f"{group.name} has no steerable form", fix)
    return replace(group, is_steerable=True)


def _evaluate_group_expression(node: tree.Expression, create_evaluator: Callable[[], Evaluator]) -> Group:
    span = node.span
    if isinstance(node, tree.Call) and node.function.text in groups.FUNCTIONS:
        value = create_evaluator().evaluate(node, LocalScope())
        finite = coerce_argument(FiniteGroup, value, span, "the group")
        return Group(finite.name, finite)
    if span.text not in _GROUPS:
        fix = suggest_name(span.text.replace("(", "").replace(")", ""), _GROUPS, _GROUP_ALIASES)
        fix = fix or f"choose {join_words([*_GROUPS, *_OTHER_GROUPS], 'or')}"
        raise SpecError(span, f"unknown group `{span.text}`", fix)
    return Group(span.text, lattice_group(span.text) if span.text in LATTICE_GROUPS else None)


def _create_constant_evaluator(
    declarations: Sequence[tree.Declaration], overrides: Mapping[str, object]
) -> Evaluator:
    """Evaluate the constants early, for `group S(n)`. Their errors are reported in the main pass."""
    evaluator = Evaluator(Group("O3"), {}, set())
    for d in declarations:
        if isinstance(d, tree.Definition) and d.name.text in overrides:
            evaluator.globals[d.name.text] = _coerce_override(d.name, overrides[d.name.text])
        elif isinstance(d, tree.Definition) and d.keyword == "const":
            with suppress(SpecError):
                evaluator.globals[d.name.text] = evaluator.evaluate(d.value, LocalScope())
    return evaluator


def _check_names(
    group: Group, declarations: Sequence[tree.Definition | tree.BlockDeclaration | tree.ModelDeclaration]
) -> None:
    _check_distinct_names(declaration.name for declaration in declarations)
    reserved_names = {"true", "false", *(groups.RESERVED_NAMES if group.finite else ())}
    for declaration in declarations:
        name = declaration.name
        match declaration:
            case tree.Definition() if name.text in reserved_names:
                raise SpecError(name.span, f"`{name.text}` already has a meaning", "choose another name")
            case tree.BlockDeclaration():
                _check_distinct_names(parameter.name for parameter in declaration.parameters)
                _check_public_names([name])
            case tree.ModelDeclaration():
                _check_distinct_names(port.name for port in declaration.ports)
                _check_public_names([name, *(port.name for port in declaration.ports)])
                # `kernels` is a module of the built package.
                if keyword.iskeyword(name.text) or name.text == "kernels":
                    reason = f"Python could not import a model called `{name.text}`"
                    raise SpecError(name.span, reason, "choose another name")


def _check_distinct_names(names: Iterable[tree.Name]) -> None:
    first_uses: dict[str, tree.Name] = {}
    for name in names:
        if (first := first_uses.setdefault(name.text, name)) is not name:
            raise SpecError(name.span, f"`{name.text}` is already declared, on line {first.span.line}")


def _check_public_names(names: Iterable[tree.Name]) -> None:
    """These names appear in the built package, which reserves names with a leading underscore."""
    for name in names:
        if name.text.startswith("_"):
            raise SpecError(name.span, "the name of a block, a model or its parameter cannot start with `_`")


def _evaluate_definition(evaluator: Evaluator, definition: tree.Definition) -> SpecValue:
    value = evaluator.evaluate(definition.value, LocalScope())
    if isinstance(value, FeatureType) != (definition.keyword == "feature"):
        reason = f"a `{definition.keyword}` cannot be {describe_value(value)}"
        fix = "declare types with `feature`, and the rest with `const`"
        raise SpecError(definition.value.span, reason, fix)
    return value


def _check_override_names(source: Source, names: Iterable[str], constants: Sequence[str]) -> None:
    for name in names:
        if name not in constants:
            fix = suggest_name(name, constants) or (f"it has {join_words(constants)}" if constants else "")
            raise SpecError(source.name, f"the spec has no constant `{name}` to set", fix)


def _coerce_override(name: tree.Name, value: object, depth: int = 0) -> SpecValue:
    # Hyperparameter sweeps often pass numpy or torch scalars.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and depth < 2:
        return tuple(_coerce_override(name, item, depth + 1) for item in value)
    if isinstance(value, int | float) and abs(value) <= limits.MAGNITUDE:
        return value
    if isinstance(value, str) and value in list_enum_values():
        return value
    fix = f"give a number up to {limits.MAGNITUDE:g}, true, false, a word such as max, or a list of these"
    raise SpecError(name.span, f"`{name.text}` cannot be set to {reprlib.repr(value)}", fix)
