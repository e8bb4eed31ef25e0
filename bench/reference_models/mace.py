"""MACE in e3nn, with the contraction as dense products with U tensors. Build it under the default dtype
that it will run in."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from e3nn import o3
from e3nn.nn import FullyConnectedNet
from torch import nn

from bench.reference_models.points import Convolution, compute_radial_basis, use_exact_gains

# For the irreps of one channel, an order and an output: one `[output, inputs, ..., paths]` tensor an order.
Bases = Callable[[o3.Irreps, int, o3.Irrep], Sequence[torch.Tensor]]


class Contraction(nn.Module):
    """One output irrep, by Horner's rule from the highest order down."""

    def __init__(self, tensors):
        super().__init__()
        self.counts = [tensor.shape[-1] for tensor in tensors]
        for n, tensor in enumerate(tensors):
            self.register_buffer(f"u{n}", tensor.to(torch.get_default_dtype()) / sum(self.counts) ** 0.5)

    def forward(self, x, weights):
        """x is `[nodes, channels, components]`, and the weights `[nodes, channels, paths]`."""
        *lower, (top, weight) = zip(self.buffers(), weights.split(self.counts, 2))
        out = (x[..., None] * weight[:, :, None]).flatten(2) @ top.flatten(-2).flatten(0, -2).T
        for tensor, weight in reversed(lower):
            out = out + weight @ tensor.flatten(0, -2).T
            out = torch.einsum("bcni,bci->bcn", out.unflatten(2, (-1, x.shape[2])), x)
        return out.flatten(1)


class SymmetricContraction(nn.Module):
    def __init__(self, source, target, order, elements, bases: Bases):
        super().__init__()
        self.source, self.channels = source, source[0].mul
        single = o3.Irreps([ir for _, ir in source])
        self.parts = nn.ModuleList(Contraction(bases(single, order, ir)) for _, ir in target)
        self.counts = [sum(part.counts) for part in self.parts]
        self.weight = nn.Parameter(torch.randn(elements, sum(self.counts), self.channels))

    def forward(self, x, species):
        x = torch.cat([x[:, s].unflatten(1, (self.channels, -1)) for s in self.source.slices()], 2)
        weights = self.weight.index_select(0, species).transpose(1, 2).split(self.counts, 2)
        return torch.cat([part(x, weight) for part, weight in zip(self.parts, weights)], 1)


class Interaction(nn.Module):
    def __init__(self, source, target, neighbors, bases):
        super().__init__()
        density = o3.Irreps([(source[0].mul, ir) for _, ir in o3.Irreps.spherical_harmonics(3)])
        self.neighbors, self.up = neighbors, o3.Linear(source, source)
        self.convolution = Convolution(source, 3, [10, 64, 64, 64], density, density)
        self.contraction = SymmetricContraction(density, target, 3, 2, bases)
        self.down = o3.Linear(target, target)

    def forward(self, h, species, y, basis, edge_index):
        density = self.convolution(self.up(h), y, basis, edge_index)
        return self.down(self.contraction(density / self.neighbors, species))


class SpeciesLinear(nn.Module):
    """On the scalars. For a few elements, a product with the one-hot species is the quickest way."""

    def __init__(self, channels, elements):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(elements, channels, channels))

    def forward(self, h, species):
        elements, channels, _ = self.weight.shape
        spread = F.one_hot(species, elements)[:, :, None] * h[:, None, :channels]
        return spread.flatten(1) @ self.weight.flatten(0, 1) / channels**0.5


class MACE(nn.Module):
    def __init__(self, bases: Bases, channels=128, neighbors=40):
        super().__init__()
        scalars, hidden = o3.Irreps(f"{channels}x0e"), o3.Irreps(f"{channels}x0e + {channels}x1o")
        self.embedding = nn.Embedding(2, channels)
        self.first = Interaction(scalars, hidden, neighbors, bases)
        self.second = Interaction(hidden, scalars, neighbors, bases)
        self.skip = SpeciesLinear(channels, 2)
        self.readout = o3.Linear(hidden, "0e")
        self.head = FullyConnectedNet([channels, 16, 1], F.silu)
        use_exact_gains(self)

    def forward(self, species, r, edge_index):
        y, basis = (
            o3.spherical_harmonics([0, 1, 2, 3], r, True, "component"),
            compute_radial_basis(r, 10, 6.0),
        )
        first = self.first(self.embedding(species), species, y, basis, edge_index)
        second = self.second(first, species, y, basis, edge_index) + self.skip(first, species)
        return self.readout(first) + self.head(second)
