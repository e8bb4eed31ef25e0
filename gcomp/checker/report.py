"""The output of `gcomp check` for a model: its types, its parameter count and its preserved symmetry."""

from gcomp.checker.model import CheckedModel
from gcomp.checker.symmetry import find_point_symmetry, find_translations
from gcomp.layers.framework.values import Feature, Grid, list_approximate_layers
from gcomp.support.diagnostics import format_count, join_words
from gcomp.symbolic.quadrature import SAMPLE_SYMMETRIES


def format_report(model: CheckedModel) -> str:
    inputs = ", ".join(f"{name}: {value}" for name, value in model.inputs.items())
    lines = [format_count(model.parameter_count, "parameter"), f"symmetry: {_describe_point_symmetry(model)}"]
    if any(isinstance(feature.domain, Grid) for feature in model.features):
        lines.append(f"translations: {_describe_translations(model)}")
    if model.builder.group.finite:
        lines.append(f"widths: {_describe_widths(model)}")
    return "\n  ".join([f"{model.name}({inputs}) -> {', '.join(map(str, model.outputs))}", *lines])


def _describe_widths(model: CheckedModel) -> str:
    """Return the channel count of one field of each type. A name such as `irrep(1)` does not show it."""
    widths: dict[str, int] = {}
    for feature in model.features:
        suffix = f" of {feature.group.name}" * (feature.group != model.features[0].group)
        widths |= {f"{rep}{suffix}": rep.dim for _, rep in feature.type.summands}
    return ", ".join(f"{name} = {width}" for name, width in widths.items())


def _describe_point_symmetry(model: CheckedModel) -> str:
    declared_group, preserved = model.builder.group, find_point_symmetry(model.builder.group, model.features)
    is_invariant = all(
        output.domain.kind != "grid" and output.type == output.group.invariants(output.type.dim)
        for output in model.outputs
    )
    adjective = "invariant" if is_invariant else "equivariant"
    if not preserved.group and (sampling_layers := list_approximate_layers(model.features)):
        rest = f"approximately under the rest of {preserved.name}, through {join_words(sampling_layers)}"
        return f"{adjective} under {SAMPLE_SYMMETRIES[preserved.name]}; {rest}"
    relation = f"{adjective} under {preserved.name}"
    if preserved.group and (preserved.is_complete or preserved.approximate):
        relation += f" ({format_count(len(preserved.element_indices), 'element')})"
    if preserved.approximate:
        relation = f"exactly {relation}, and approximately under the rest of {preserved.approximate}"
    if preserved.is_complete:
        return relation
    layer_names = dict.fromkeys(".".join(f.site.path) for f in model.features if _loses_symmetry(f))
    domains = (feature.domain for feature in model.features if feature.site.broken)
    has_declared_sizes = all(domain.declared for domain in domains if isinstance(domain, Grid))
    verb = "lost" if has_declared_sizes else "lost, unless the size of the grid happens to fit,"
    relation += "" if preserved.approximate else " only"
    return f"{relation}; the rest of {declared_group.name} is {verb} in {join_words(layer_names)}"


def _loses_symmetry(feature: Feature) -> bool:
    return bool(feature.site.broken) or any(x.group != feature.group for x in feature.inputs)


def _describe_translations(model: CheckedModel) -> str:
    if not (preserved := find_translations(model)):
        if anchored := [".".join(f.site.path) for f in model.features if f.site.depends_on_position]:
            return f"none, since the position of a pixel matters in {join_words(dict.fromkeys(anchored))}"
        return "none, since grids of different strides are mixed"
    steps = "any" if set(preserved.period) == {1} else f"multiples of {preserved.period}"
    return f"{steps}, {'cyclically' if preserved.cyclic else 'away from the border'}"
