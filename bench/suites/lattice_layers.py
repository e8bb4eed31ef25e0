"""Single convolutions of the shapes that suit the method least, beside torch's on the expanded filter."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

import gcomp
from bench.grids import generate_grid_cases
from bench.measure import Case, Settings
from bench.reference_models.lattice import GroupConv

_ORDERS = {"p1": 1, "p4": 4, "p4m": 8}


class _Layer(NamedTuple):
    group: str
    source: int
    target: int
    batch: int = 8
    side: int = 33
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    lifting: bool = False
    double: bool = False


_LAYERS = {
    "lifting": _Layer("p4m", 3, 16, lifting=True),
    "lifting 7x7, stride 2": _Layer("p4", 3, 16, side=65, kernel=7, stride=2, lifting=True),
    "1x1": _Layer("p4", 32, 32, kernel=1),
    "stride 2": _Layer("p4", 16, 32, stride=2),
    "batch 1": _Layer("p4m", 32, 32, batch=1, side=8),
    "narrow": _Layer("p4", 3, 3),
    "grouped": _Layer("p4m", 32, 32, groups=4),
    "depthwise": _Layer("p4m", 32, 32, groups=32),
    "float64": _Layer("p4m", 11, 11, double=True),
    "no symmetry": _Layer("p1", 64, 64),
    "no symmetry, depthwise": _Layer("p1", 64, 64, groups=64),
    "no symmetry, depthwise 5x5": _Layer("p1", 144, 144, side=28, kernel=5, groups=144),
    "no symmetry, 7x7, stride 2": _Layer("p1", 3, 64, side=65, kernel=7, stride=2),
}

_SPEC = """
group {0.group}
model Layer(x: grid of {0.source} * {1}) {{
    return conv(x, {0.target} * regular, {0.kernel}, {0.stride}, padding={2}, groups={0.groups})
}}
"""


def generate_cases(settings: Settings) -> Iterator[Case]:
    for name, layer in _LAYERS.items():
        order, padding = _ORDERS[layer.group], layer.kernel // 2
        ours = gcomp.loads(_SPEC.format(layer, "trivial" if layer.lifting else "regular", padding)).Layer()
        options = {"lifting": layer.lifting, "stride": layer.stride, "groups": layer.groups}
        reference = GroupConv(order, layer.source, layer.target, layer.kernel, padding, **options)
        size = (layer.batch, layer.source * (1 if layer.lifting else order), layer.side, layer.side)
        shape = f"{layer.source} to {layer.target} fields, {layer.batch}x{layer.side}x{layer.side}"
        layer_settings = settings._replace(dtype=torch.float64) if layer.double else settings
        yield from generate_grid_cases(
            f"{layer.group} layer, {name}", shape, ours, reference, size, layer_settings
        )
