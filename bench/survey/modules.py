"""The modules of `gcomp.nn`, and e3nn models under `gcomp.accelerate`, beside e3nn's own."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import e3nn.nn
import torch
import torch.nn.functional as F
from e3nn import o3
from torch import nn

import gcomp
from bench.products import Product
from bench.reference_models.points import multiply_and_sum
from bench.suites.modules import list_input_widths
from bench.survey import examples
from bench.survey.subjects import Draw, Maker, Subject
from gcomp.runtime.samples import SampleSizes

# A description of the shape, the constructor's arguments, and its keyword arguments
_ModuleConfig = tuple[object, tuple, dict]


def _draw_linear(draw: Draw) -> _ModuleConfig:
    irreps = draw.irreps(96)
    return irreps, (irreps, irreps), {}


def _draw_scalar_linear(draw: Draw) -> _ModuleConfig:
    irreps = f"{draw.width(64, 256)}x0e"
    return irreps, (irreps, irreps), {"biases": True}


def _draw_fully_connected(draw: Draw) -> _ModuleConfig:
    irreps, harmonics = draw.irreps(32), o3.Irreps.spherical_harmonics(draw.randint(1, 2))
    return f"{irreps}` and `{harmonics}", (irreps, harmonics, irreps), {}


def _draw_channelwise(draw: Draw) -> _ModuleConfig:
    irreps, harmonics = draw.irreps(48), o3.Irreps.spherical_harmonics(draw.randint(1, 2))
    arguments = Product("", str(irreps), str(harmonics), ()).arguments()
    return f"{irreps}` and `{harmonics}", arguments, {"shared_weights": False}


def _draw_harmonics(draw: Draw) -> _ModuleConfig:
    harmonics = o3.Irreps.spherical_harmonics(draw.randint(2, 5))
    return harmonics, (harmonics, True, "component"), {}


def _draw_gate(draw: Draw) -> _ModuleConfig:
    irreps = draw.irreps()
    return irreps, (irreps[:1], [F.silu], f"{irreps[1:].num_irreps}x0e", [torch.sigmoid], irreps[1:]), {}


def _create_module_subject(
    class_name: str, choose: Callable[[Draw], _ModuleConfig], accelerates: bool, draw: Draw
) -> Subject:
    shape, arguments, options = choose(draw)
    peer = getattr(e3nn.nn if class_name == "Gate" else o3, class_name)(*arguments, **options)
    ours = (
        gcomp.accelerate(deepcopy(peer))
        if accelerates
        else getattr(gcomp.nn, class_name)(*arguments, **options)
    )

    def inputs(size: SampleSizes) -> list[torch.Tensor]:
        return [torch.randn(size.nodes, width) for width in list_input_widths(peer)]

    size = draw.size()
    return Subject(f"`{shape}`", ours, peer, inputs, size._replace(nodes=size.edges // 4))


class _Convolution(nn.Module):
    def __init__(self, product: o3.TensorProduct) -> None:
        super().__init__()
        self.product = product

    def forward(
        self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor, edges: torch.Tensor
    ) -> torch.Tensor:
        return multiply_and_sum(self.product, x.index_select(0, edges[0]), y, weight, edges[1], len(x))


def _draw_convolution(draw: Draw) -> Subject:
    shape, arguments, options = _draw_channelwise(draw)
    product = o3.TensorProduct(*arguments, **options)

    def inputs(size: SampleSizes) -> list[torch.Tensor]:
        features = map(torch.randn, (size.nodes, size.edges, size.edges), list_input_widths(product))
        return [*features, torch.randint(size.nodes, (2, size.edges))]

    return Subject(
        f"`{shape}`", gcomp.nn.TensorProductConv(*arguments), _Convolution(product), inputs, draw.size()
    )


def _draw_accelerated_model(draw: Draw) -> Subject:
    subject = examples.MAKERS["potential.geq"](draw)
    subject.ours, subject.command = gcomp.accelerate(deepcopy(subject.peer)), ()
    return subject


_MODULES = {
    "Linear": _draw_linear,
    "Linear, scalars": _draw_scalar_linear,
    "FullyConnectedTensorProduct": _draw_fully_connected,
    "TensorProduct": _draw_channelwise,
    "SphericalHarmonics": _draw_harmonics,
    "Gate": _draw_gate,
}
MAKERS: dict[str, Maker] = {
    **{
        f"nn.{name}": partial(_create_module_subject, name.split(",")[0], choose, False)
        for name, choose in _MODULES.items()
    },
    "nn.TensorProductConv": _draw_convolution,
    **{
        f"accelerate {name}": partial(_create_module_subject, name, choose, True)
        for name, choose in _MODULES.items()
        if "," not in name
    },
    "accelerate potential.geq's reference model": _draw_accelerated_model,
}
