"""The parameters of a model."""

from gcomp.algebra.sampling import SizeExpression
from gcomp.checker.evaluator import Evaluator, LocalScope
from gcomp.layers.framework.arguments import IntegerRange, coerce_argument
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.hexagons import pack_hexagon
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Domain, Feature, GraphInput, Grid, Group, IndexInput, Rows
from gcomp.lowering.layout import lower_relayout
from gcomp.program.ir import OBJECT, TensorType, Value
from gcomp.support import limits
from gcomp.support.diagnostics import SpecError, suggest_name
from gcomp.symbolic.groups import POINT_GROUPS, lattice_group
from gcomp.symbolic.planar import is_polygon_group
from gcomp.symbolic.steerable import classify_polygon_group
from gcomp.symbolic.types import FeatureType
from gcomp.syntax import tree

Input = Feature | IndexInput | GraphInput

_DOMAINS = ("grid", "nodes", "edges")


def declare_input(evaluator: Evaluator, port: tree.Port) -> Input:
    name, node = port.name.text, port.type
    if isinstance(node, tree.Name) and node.text == "graph" and not port.domain:
        return GraphInput(name)
    head = node.name if isinstance(node, tree.Subscript) else node
    if isinstance(head, tree.Name) and head.text in _DOMAINS and head.text not in evaluator.globals:
        raise SpecError(node.span, f"`{head.text}` of what?", f"give a type: `{node.span.text} of T`")
    domain = _parse_domain(evaluator, name, port.domain)
    if isinstance(node, tree.Subscript) and node.name.text == "index":
        if isinstance(domain, Grid) or len(node.items) != 1:
            raise SpecError(node.span, "an index is `index[n]`, on nodes, on edges or by itself")
        value = evaluator.evaluate(node.items[0], LocalScope())
        count = IntegerRange(1, limits.INDEX).coerce(value, node.span, "the count")
        return IndexInput(name, count, domain)
    value = evaluator.evaluate(node, LocalScope())
    type = coerce_argument(FeatureType, value, node.span, f"the type of `{name}`")

    def lower(emit: Emitter) -> Value:
        x = emit.arguments[name]
        if isinstance(domain, Grid):
            x = emit.call("grid_to_rows", x, type=emit.get_type(domain, type.dim))
        relayout = None if argument in emit.mul_ir_features else lower_relayout(type, to_ir_mul=True)
        return emit.map(relayout, x) if relayout else x

    site = Site(evaluator.builder, "input", (name,), port.name.span)
    argument = site.feature(type, domain, lower, any_layout=True)
    return pack_hexagon(site, argument)


def _parse_domain(evaluator: Evaluator, name: str, node: tree.Expression | None) -> Domain:
    if not node:
        return Rows("rows", name, has_leading_dimensions=True)
    head = node.name if isinstance(node, tree.Subscript) else node
    if not isinstance(head, tree.Name) or head.text not in (_DOMAINS if head is node else ("grid",)):
        fix = suggest_name(head.span.text, _DOMAINS, {"image": "grid", "points": "nodes", "atoms": "nodes"})
        raise SpecError(node.span, "expected `grid`, `grid[...]`, `nodes` or `edges` before `of`", fix)
    if head.text != "grid":
        return Rows(head.text, name)
    group = evaluator.group
    if not (group.is_steerable or (group.finite and group.finite.rank)):
        raise SpecError(node.span, f"{group.name} does not act on grids", _suggest_grid_groups(group))
    sides = (SizeExpression(),) * group.lattice.rank
    if not isinstance(node, tree.Subscript):
        return Grid(name, sides)
    if len(node.items) != len(sides):
        raise SpecError(node.span, f"a grid of {group.name} has {len(sides)} sides, not {len(node.items)}")
    bounds, scope = IntegerRange(1, limits.GRID), LocalScope()
    shape = tuple(bounds.coerce(evaluator.evaluate(item, scope), item.span, "a side") for item in node.items)
    if group.is_hexagonal and (shape[0] != shape[1] or shape[0] % 2 == 0):
        reason = f"a grid of {group.name} is the hexagon in an odd square array, which {list(shape)} is not"
        raise SpecError(node.span, reason, f"use `grid{[max(shape) | 1] * 2}`")
    return Grid(name, sides, shape)


def _suggest_grid_groups(group: Group) -> str:
    if group.finite and not is_polygon_group(group.finite):
        return "use a lattice group, such as p4m"
    steerable = f"`group steerable({group.name})`"
    for name, point_group in POINT_GROUPS.items():
        if group.finite and classify_polygon_group(group.finite) == point_group:
            grid = " on a hexagonal grid" * lattice_group(name).is_oblique
            return f"write `group {name}` for all filters{grid}, or {steerable} for band-limited ones"
    return f"write {steerable}, or `group {group.lattice}` for only the elements that map a grid to itself"


def emit_argument_check(emit: Emitter, name: str, value: Feature | IndexInput) -> None:
    """Replace the argument by its checked value, and give its domain its sizes."""
    kind = "index" if isinstance(value, IndexInput) else "grid" if isinstance(value.domain, Grid) else "rows"
    domain = value.domain.array if isinstance(value.domain, Grid) else value.domain
    is_matrix = isinstance(value, Feature) and kind == "rows"
    type = TensorType((emit.get_symbol(domain), value.type.dim)) if is_matrix else OBJECT  # type: ignore[union-attr]
    function = "check_leading_dimensions" if domain.has_leading_dimensions else f"check_{kind}"
    arguments = emit.model, name, (argument := emit.arguments[name]), emit.reference
    emit.arguments[name] = emit.measure(domain, function, *arguments, checked_type=type)
    emit.arguments[name].name = name
    if domain.has_leading_dimensions:
        shape = emit.query("get_leading_shape", argument, kind == "index", type=OBJECT, name="shape")
        emit.leading_shapes[domain] = shape
