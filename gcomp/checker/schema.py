"""The types and constants that give a model's weights their meaning, as its `state_dict` records them.

A layer with weights is labelled by its path. Any other is labelled by the first such layer that depends on
it, so that renaming, reordering statements or returning a further feature changes no label.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from gcomp.checker.model import CheckedModel
from gcomp.layers.framework.registry import load_layers
from gcomp.layers.framework.values import Feature, GraphInput, IndexInput, LayerCall, is_number
from gcomp.support.traversal import postorder

# These select an approximation, disable a check, or are implied by the result type or the weight names.
_IGNORED_ARGUMENTS = {"tabulate", "knots", "tolerance", "inexact", "unreached", "T", "keep", "bias", "init"}
# The identity in `eval()` mode
_IGNORED_LAYERS = {"dropout", "drop_path"}
_MAX_SOURCE_LENGTH = 80


def describe_schema(model: CheckedModel) -> dict[str, Any]:
    """Return the keyword arguments of the runtime's `Schema`."""
    site_results = {feature.site: feature for feature in model.features}
    producers: dict[LayerCall, list[LayerCall]] = {site: [] for site in site_results}
    for feature in model.features:
        producers[feature.site] += (x.site for x in feature.inputs if x.site is not feature.site)
    expression_ids = _number_expressions(producers)
    weighted_sites = sorted((site for site in producers if site.weights), key=lambda site: site.path)

    required: dict[str, Any] = {"the spec": {"group": model.builder.group.name}}
    optional: dict[str, Any] = {}
    sources: dict[str, str] = {}
    label_counts: Counter[str] = Counter()
    described_ids: set[int] = set()

    def add_entry(entries: dict[str, Any], site: LayerCall, label: str, fields: dict[str, Any]) -> None:
        if site.layer not in _IGNORED_LAYERS and expression_ids[site] not in described_ids:
            described_ids.add(expression_ids[site])
            label_counts[label] += 1
            label += f" #{label_counts[label]}" * (label_counts[label] > 1)
            entries[label] = fields | _describe_constants(site)
            sources[label] = _quote_source(site)

    visited_sites = set(weighted_sites)
    for weighted_site in weighted_sites:
        path = ".".join(weighted_site.path)
        for site in postorder(producers[weighted_site], producers.__getitem__, visited_sites):
            visited_sites.add(site)
            add_entry(required, site, f"{site.layer} before {path}", _describe_result(site_results[site]))
        input_types = {
            f"type of {name}": str(value.type)
            for name, value in weighted_site.arguments.items()
            if isinstance(value, Feature)
        }
        add_entry(required, weighted_site, path, input_types | _describe_result(site_results[weighted_site]))

    # The remaining layers feed no weights. Each is labelled by a layer with weights that it depends on.
    origins: dict[LayerCall, str] = {}
    for site in postorder((output.site for output in model.outputs), producers.__getitem__):
        last_origin = max((origins[producer] for producer in producers[site]), default="")
        origins[site] = ".".join(site.path) if site.weights else last_origin
        if site not in visited_sites and _describe_constants(site):
            add_entry(optional, site, f"{site.layer} after {origins[site] or 'the arguments'}", {})
    return {"required": required, "optional": optional, "sources": sources}


def _number_expressions(producers: dict[LayerCall, list[LayerCall]]) -> dict[LayerCall, int]:
    """Value numbering: calls that compute the same value, such as `norm(r)` written twice, get one id."""
    numbers: dict[Hashable, int] = {}
    expression_ids: dict[LayerCall, int] = {}
    for site in postorder(producers, producers.__getitem__):
        arguments = {name: str(value) for name, value in site.arguments.items()}
        operand_ids = tuple(expression_ids[producer] for producer in producers[site])
        is_unique = site.weights or not operand_ids
        key = site if is_unique else (site.layer, frozenset(arguments.items()), operand_ids)
        is_identity = site.layer in _IGNORED_LAYERS
        expression_ids[site] = operand_ids[0] if is_identity else numbers.setdefault(key, len(numbers))
    return expression_ids


def _quote_source(site: LayerCall) -> str:
    """An operator's span covers its symbol alone, so the rest of its line is added."""
    source, start, end = site.span
    text = source.text[start : start + _MAX_SOURCE_LENGTH]
    return " ".join((text[: end - start] if site.layer.isidentifier() else text.partition("\n")[0]).split())


def _describe_result(result: Feature) -> dict[str, str]:
    subgroup = {} if result.group.name == result.site.builder.group.name else {"group": result.group.name}
    return {"type": str(result.type), **subgroup}


def _describe_constants(site: LayerCall) -> dict[str, str | float]:
    """Return the constant arguments, without defaults, so that a new optional parameter changes no schema."""
    parameters = load_layers()[site.layer].parameters if site.layer in load_layers() else ()
    defaults = {parameter.name: _describe_constant(parameter.default) for parameter in parameters}
    constants = {
        name: _describe_constant(value)
        for name, value in sorted(site.arguments.items())
        if name not in _IGNORED_ARGUMENTS and not isinstance(value, Feature | GraphInput | IndexInput)
    }
    if site.layer == "pool" and not str(constants["size"]).startswith("[["):
        defaults["stride"] = constants["size"]
    return {name: value for name, value in constants.items() if value != defaults.get(name)}


def _describe_constant(value: Any) -> str | float:
    """A list with the same number for each axis is normalised to that number."""
    if isinstance(value, tuple):
        if len(set(value)) == 1 and is_number(value[0]):
            return value[0]
        return str([list(item) if isinstance(item, tuple) else item for item in value])
    if isinstance(value, bool):
        return str(value).lower()
    return value if is_number(value) else str(value)
