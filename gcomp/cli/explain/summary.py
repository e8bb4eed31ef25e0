"""The data that `gcomp explain` shows. Patterns and paths that several layers share are listed once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from gcomp.checker.model import CheckedModel
from gcomp.checker.report import format_report
from gcomp.checker.spec import Spec
from gcomp.cli.explain.derivation import CouplingPath, Sharing
from gcomp.cli.explain.layers import LayerReport, describe_layers, format_total_flops
from gcomp.symbolic.groups import FiniteGroup


@dataclass(frozen=True)
class Summary:
    """Each sharing pattern and each list of paths comes with the names of the layers that have it."""

    models: list[tuple[CheckedModel, list[LayerReport]]]
    groups: list[FiniteGroup]
    sharings: list[tuple[Sharing, list[str]]]
    products: list[tuple[list[CouplingPath], list[str]]]
    couplings: list[CouplingPath]


def summarize_spec(spec: Spec) -> Summary:
    models = [(model, describe_layers(model)) for model in spec.models]
    layers = [layer for _, model_layers in models for layer in model_layers]
    groups = (feature.group.finite for model in spec.models for feature in model.features)
    uses = ((sharing, layer.name) for layer in layers for sharing in layer.derivation.sharings)
    sharings = group_by(uses, lambda use: (use[0].source, use[0].target, use[0].entries, use[0].basis))
    product_layers = (layer for layer in layers if layer.derivation.paths)
    products = group_by(product_layers, lambda layer: tuple(path[:-1] for path in layer.derivation.paths))
    paths = (path for group in products for path in group[0].derivation.paths)
    return Summary(
        models,
        [group for group in dict.fromkeys(groups) if group and group.is_listed],
        [(group[0][0], [name for _, name in group]) for group in sharings],
        [(group[0].derivation.paths, [layer.name for layer in group]) for group in products],
        [group[0] for group in group_by(paths, lambda path: (path.signature, path.coupling.tobytes()))],
    )


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def format_names(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]


def format_model_header(model: CheckedModel, layers: list[LayerReport]) -> list[str]:
    return format_report(model).split("\n") + [f"  {line}" for line in format_total_flops(layers)]
