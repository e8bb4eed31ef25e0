"""The built-in functions that construct finite groups, and the types of all groups that have names."""

from collections.abc import Callable
from typing import Any

from gcomp.layers.framework.arguments import IntegerRange, coerce_argument
from gcomp.layers.framework.site import check_type_limits
from gcomp.layers.framework.values import Group, SpecValue, describe_value
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic import groups, representations
from gcomp.symbolic.groups import MAX_SIZE, FiniteGroup
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep, is_polygon_group
from gcomp.symbolic.representations import (
    FiniteRepresentation,
    RepresentationSpec,
    create_planar_irrep,
    create_representation,
    get_planar_spec,
    get_vector_name,
)
from gcomp.symbolic.stencils import preserves_hexagons
from gcomp.symbolic.subgroups import format_call
from gcomp.symbolic.types import FeatureType

# A spec under a finite group cannot declare these names.
RESERVED_NAMES = ("trivial", "regular", "vector", "defining")
TYPE_NAMES = (*RESERVED_NAMES, "pseudoscalar")
_FAMILIES = {"C": groups.cyclic, "D": groups.dihedral, "S": groups.symmetric}
_ENTRY_RANGE = IntegerRange(-MAX_SIZE, MAX_SIZE)


def get_named_type(group: Group, name: str, span: Span) -> FeatureType:
    if name in ("trivial", "pseudoscalar") or (name == "regular" and group.finite):
        return _create_field_type(group, RepresentationSpec(name))
    if group.finite and name == get_vector_name(group.finite):
        return _create_field_type(group, RepresentationSpec("vector"))
    if name == "vector" and (group.is_planar or (group.finite and is_polygon_group(group.finite))):
        return _create_field_type(group, RepresentationSpec("frequency", 1))
    fix = f"its own matrices are the type `{get_vector_name(group.finite)}`" if group.finite else ""
    raise SpecError(span, f"{group.name} has no type `{name}`", fix or suggest_types(group))


def suggest_types(group: Group) -> str:
    if group.finite:
        return (
            f"under {group.name}, use `trivial`, `regular`, `{get_vector_name(group.finite)}` or `irrep(k)`"
        )
    if group.is_planar:
        return f"under {group.name}, use `trivial`, `pseudoscalar`, `vector` or `frequency(k)`"
    return "write the types of O3 and SO3 as `0e`, `1o`, `2e`, ..."


def reinterpret_type(group: Group, type: FeatureType, span: Span) -> FeatureType:
    """Return the type that has the same spelling as `type` in `group`, which may be a subgroup."""

    summands = []
    for count, original in type.summands:
        if group.finite and isinstance(original, FiniteRepresentation) and original.group != group.finite:
            original = create_representation(group.finite, original.spec)
        elif group.finite and isinstance(original, PlanarIrrep):
            original = create_representation(group.finite, get_planar_spec(original))
        summands.append((count, original))
    return check_type_limits(FeatureType.of(summands), span)


def _create_field_type(group: Group, recipe: RepresentationSpec) -> FeatureType:
    """Under O3 and SO3, `recipe` names an irrep of the stabiliser of an edge."""
    if group.finite:
        return FeatureType.of([(1, create_representation(group.finite, recipe))])
    irrep = create_planar_irrep(group.name.replace("3", "2"), recipe)
    return FeatureType.of([(1, irrep if group.is_planar or irrep.frequency else Irrep(0, irrep.parity))])


def _get_single_argument(name: str, description: str, arguments: list[SpecValue], span: Span) -> SpecValue:
    if len(arguments) != 1:
        raise SpecError(span, f"`{name}` takes one {description}")
    return arguments[0]


def _evaluate_irrep(group: Group, name: str, arguments: list[SpecValue], span: Span) -> FeatureType:
    if not group.finite:
        raise SpecError(span, f"{group.name} has no `irrep(k)`", suggest_types(group))
    argument = _get_single_argument(name, "number", arguments, span)
    indices = IntegerRange(0, len(representations.irreps(group.finite)) - 1)
    index = indices.coerce(argument, span, f"the number of an irrep of {group.name}")
    return _create_field_type(group, RepresentationSpec("irrep", index))


def _evaluate_frequency(group: Group, name: str, arguments: list[SpecValue], span: Span) -> FeatureType:
    argument = _get_single_argument(name, "number", arguments, span)
    k = IntegerRange(0, MAX_SIZE if group.finite else limits.DEGREE).coerce(argument, span, "a frequency")
    return _create_field_type(group, RepresentationSpec("frequency", k))


def _evaluate_quotient(group: Group, name: str, arguments: list[SpecValue], span: Span) -> FeatureType:
    if not group.finite:
        raise SpecError(span, f"{group.name} has no `quotient(H)`", suggest_types(group))
    argument = _get_single_argument(name, "subgroup", arguments, span)
    subgroup = coerce_argument(FiniteGroup, argument, span, "the argument of `quotient`")
    return _create_field_type(group, RepresentationSpec("quotient", subgroup.definition))


def _evaluate_family(group: Group, name: str, arguments: list[SpecValue], span: Span) -> FiniteGroup:
    point_count = _get_single_argument(name, "number", arguments, span)
    return _FAMILIES[name](IntegerRange(1, MAX_SIZE).coerce(point_count, span, f"the n of {name}(n)"))


def _evaluate_generators(group: Group, name: str, arguments: list[SpecValue], span: Span) -> FiniteGroup:
    def coerce_integers(value: SpecValue, depth: int) -> Any:
        if not depth:
            return _ENTRY_RANGE.coerce(value, span, "each entry of a generator")
        if not isinstance(value, tuple):
            example = "[[0, -1], [1, 0]]" if name == "matrices" else "[1, 2, 0]"
            reason = f"`{name}` takes generators such as {example}, not {describe_value(value)}"
            raise SpecError(span, reason)
        return [coerce_integers(item, depth - 1) for item in value]

    if len(arguments) > MAX_SIZE:
        raise SpecError(span, f"a group may have at most {MAX_SIZE} generators")
    generators = [coerce_integers(argument, 2 if name == "matrices" else 1) for argument in arguments]
    group_name = format_call(name, generators)
    if name == "permutations":
        return FiniteGroup.from_permutations(group_name, generators)
    result = FiniteGroup.from_matrices(group_name, generators)
    if result.rank > 3 or (result.is_oblique and not preserves_hexagons(result)):
        fix = "use matrices of up to 3 rows that exchange and reverse the axes, or elements of p6m"
        raise SpecError(span, f"{result} maps neither a box nor a hexagon to itself", fix)
    return result


FUNCTIONS: dict[str, Callable[[Group, str, list[SpecValue], Span], SpecValue]] = {
    "irrep": _evaluate_irrep,
    "frequency": _evaluate_frequency,
    "quotient": _evaluate_quotient,
    **dict.fromkeys(_FAMILIES, _evaluate_family),
    "matrices": _evaluate_generators,
    "permutations": _evaluate_generators,
}
