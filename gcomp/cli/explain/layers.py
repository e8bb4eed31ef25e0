"""The facts about each layer of a model."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from math import prod

from gcomp.algebra.operation import Operation
from gcomp.checker.model import CheckedModel
from gcomp.checker.symmetry import find_point_symmetry
from gcomp.cli.explain.attribution import attribute_nodes, runs_on_rows
from gcomp.cli.explain.derivation import Derivation, describe_derivation
from gcomp.layers.framework.values import Domain, Feature, Grid, LayerCall
from gcomp.program.cost import EDGES_PER_NODE
from gcomp.program.ir import KernelNode
from gcomp.program.printer import get_kernel_name
from gcomp.schedule.cost import estimate_work

_UNITS = {"grid": "pixel", "nodes": "node", "edges": "edge", "rows": "row", "shared": "call"}


@dataclass(frozen=True)
class LayerReport:
    """`flops` is for one row of `domain`. `symmetry` is what is preserved up to this layer."""

    name: str
    kind: str
    line: int
    inputs: tuple[str, ...]
    output: str
    channels: int
    resolution: str
    parameters: int
    flops: int
    domain: Domain
    symmetry: str
    kernels: tuple[Operation, ...]
    runs_in: str
    derivation: Derivation

    @property
    def unit(self) -> str:
        return _UNITS[self.domain.kind]


def describe_layers(model: CheckedModel) -> list[LayerReport]:
    lowered, features = attribute_nodes(model), defaultdict(list)
    for feature in model.features:
        features[feature.site].append(feature)
    layers = []
    restrictions: dict[LayerCall, frozenset[Feature]] = {}

    @cache
    def get_symmetry(narrowing: frozenset[Feature]) -> str:
        return find_point_symmetry(model.builder.group, [f for f in model.features if f in narrowing]).name

    for site, outputs in features.items():
        inputs = [x for feature in outputs for x in feature.inputs if x.site is not site]
        # Only these few features affect the symmetry, which keeps the cost linear in the depth.
        narrowing = {f for f in outputs if site.broken or not f.inputs or f.group != f.inputs[0].group}
        restrictions[site] = frozenset(narrowing).union(*(restrictions[x.site] for x in inputs))
        if site.layer == "input":
            continue
        nodes, kernels, torch_calls, node_kernels = lowered[".".join(site.path)]
        domain = _find_work_domain(outputs[-1], inputs)
        divisors = dict.fromkeys(node_kernels, EDGES_PER_NODE if domain.kind == "edges" else 1)
        calls = [*map(get_kernel_name, kernels), *(f"torch ({name})" for name in torch_calls)]
        layers.append(
            LayerReport(
                name=".".join(site.path),
                kind=site.layer,
                line=site.span.line,
                inputs=tuple(str(x.type) for x in inputs),
                output=str(outputs[-1]),
                channels=outputs[-1].type.dim,
                resolution=grid.format_sides() if isinstance(grid := outputs[-1].domain, Grid) else "",
                parameters=sum(weight.count for weight in site.weights if weight.trained),
                flops=sum(_count_row_flops(node) // divisors.get(node, 1) for node in nodes),
                domain=domain,
                symmetry=get_symmetry(restrictions[site]),
                kernels=tuple(kernels),
                runs_in=", ".join(calls),
                derivation=describe_derivation(site, outputs[-1], nodes),
            )
        )
    return layers


def _count_row_flops(node: KernelNode) -> int:
    return estimate_work(node.operation, [1] * len(node.sizes), "float32").flops * runs_on_rows(node)


def _find_work_domain(result: Feature, inputs: list[Feature]) -> Domain:
    """A reduction's cost is counted on its input domain."""
    domains = [result.domain, *(x.domain for x in inputs)]
    return next(d for kind in ("grid", "edges", "nodes", "rows", "shared") for d in domains if d.kind == kind)


def format_total_flops(layers: list[LayerReport]) -> list[str]:
    """Return a line for each unit of size, with the total FLOPs and the dense equivalent."""
    totals: Counter[str] = Counter()
    dense: Counter[str] = Counter()
    for layer in layers:
        unit, rows = layer.unit, 1.0
        if isinstance(grid := layer.domain, Grid):
            unit = "sample" if grid.shape else "input pixel"
            rows = prod(grid.shape) if grid.shape else float(1 / prod(side.spacing for side in grid.sides))
        totals[unit] += round(rows * layer.flops)
        dense[unit] += round(rows * (layer.derivation.dense_flops or layer.flops))
    return [f"{totals[unit]:,} FLOPs for each {unit} (dense: {dense[unit]:,})" for unit in +totals]
