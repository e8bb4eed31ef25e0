"""Radial network, harmonics and convolution together, from edge vectors to each node's sum."""

from collections.abc import Iterator

import torch
from e3nn import o3
from torch import nn

import gcomp
from bench.inputs import Atoms, create_system, randn
from bench.measure import Case, Settings, Work
from bench.products import PRODUCTS, Product
from bench.reference_models import copy_weights, list_weights, points

_CUTOFF = 6.0

_SPEC = """
group {group}
model Interaction(x: nodes of {features}, r: edges of 1o, g: graph) {{
    radial = mlp(bessel(norm(r), {basis}, {cutoff}), {widths})
    return point_conv(x, harmonics(r, {lmax}), radial, g, keep={harmonics})
}}
"""


class _ReferenceModel(nn.Module):
    def __init__(self, product: Product) -> None:
        super().__init__()
        harmonics, self.basis = o3.Irreps(product.harmonics), product.radial[0]
        self.degrees = harmonics.ls
        features, parity = o3.Irreps(product.features), harmonics[1].ir.p
        self.convolution = points.Convolution(
            features, harmonics.lmax, product.radial, harmonics, None, parity
        )
        points.use_exact_gains(self)

    def forward(self, x, r, edge_index):
        y = o3.spherical_harmonics(self.degrees, r, True, "component")
        return self.convolution(x, y, points.compute_radial_basis(r, self.basis, _CUTOFF), edge_index)


def _generate_cases(product: Product, system: Atoms, settings: Settings) -> Iterator[Case]:
    features, harmonics = o3.Irreps(product.features), o3.Irreps(product.harmonics)
    group = "SO3" if all(ir.p == 1 for _, ir in harmonics) else "O3"
    widths = ", ".join(map(str, product.radial[1:]))
    spec = _SPEC.format(
        group=group,
        features=features,
        harmonics=harmonics,
        lmax=harmonics.lmax,
        basis=product.radial[0],
        widths=widths,
        cutoff=_CUTOFF,
    )
    ours, reference = gcomp.loads(spec).Interaction(), _ReferenceModel(product)
    copy_weights(ours, reference)
    ours, reference = (model.to(settings.device, settings.dtype) for model in (ours, reference))
    x, r = (
        randn(settings, system.count, features.dim).requires_grad_(),
        system.vectors.clone().requires_grad_(),
    )
    grad_output = randn(settings, system.count, ours.outputs[0].width)

    def backward(model: nn.Module, graph: object) -> Work:
        return lambda: torch.autograd.grad(model(x, r, graph), (x, r), grad_output)

    def double_backward(model: nn.Module, graph: object) -> Work:
        def step() -> list[torch.Tensor]:
            (forces,) = torch.autograd.grad(model(x, r, graph), r, grad_output, create_graph=True)
            return torch.autograd.grad(forces.square().sum(), [x, *list_weights(model)])

        return step

    graph = gcomp.Graph(system.edge_index, system.count)
    for work, step in (("with backward", backward), ("with double backward", double_backward)):
        peers = {"e3nn": step(reference, system.edge_index)}
        shape = f"{product.name}, {system}"
        yield Case(
            f"radial network and convolution, {work}", shape, step(ours, graph), peers, compare_memory=True
        )


def generate_cases(settings: Settings) -> Iterator[Case]:
    for product in PRODUCTS[4:]:
        yield from _generate_cases(product, create_system(216, _CUTOFF, settings), settings)
