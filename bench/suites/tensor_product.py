"""`gcomp.nn.TensorProductConv` beside e3nn, on a bare edge index, so that its sorting is timed too."""

from collections.abc import Callable, Iterator

import torch
from e3nn import o3

import gcomp
from bench.inputs import Atoms, create_system, randn
from bench.measure import Case, Settings, Work
from bench.peers import create_e3nn_convolutions
from bench.products import PRODUCTS, Product

_CUTOFF = 6.0


def _generate_cases(product: Product, system: Atoms, settings: Settings) -> Iterator[Case]:
    arguments = product.arguments()
    ours = gcomp.nn.TensorProductConv(*arguments)
    theirs = o3.TensorProduct(*arguments, shared_weights=False).to(settings.device, settings.dtype)
    peers = create_e3nn_convolutions(theirs, settings)
    edges = system.edge_index.shape[1]
    shapes = [(system.count, arguments[0].dim), (edges, arguments[1].dim), (edges, ours.weight_numel)]
    inputs = [randn(settings, *shape).requires_grad_() for shape in shapes]
    grad_output = randn(settings, system.count, arguments[2].dim)

    def forward(convolve: Callable) -> Work:
        return torch.no_grad()(lambda: [convolve(*inputs, system.edge_index)])

    def backward(convolve: Callable) -> Work:
        return lambda: torch.autograd.grad(convolve(*inputs, system.edge_index), inputs, grad_output)

    for work, step in (("forward", forward), ("with backward", backward)):
        steps = {name: step(peer) for name, peer in peers.items()}
        yield Case(f"TensorProductConv, {work}", f"{product.name}, {system}", step(ours), steps)


def generate_cases(settings: Settings) -> Iterator[Case]:
    for product in PRODUCTS:
        yield from _generate_cases(product, create_system(216, _CUTOFF, settings), settings)
    for count in (21, 2000):
        yield from _generate_cases(PRODUCTS[-1], create_system(count, _CUTOFF, settings), settings)
