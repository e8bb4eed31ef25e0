"""`examples/mace_zbl.geq` in e3nn. Build it under the default dtype that it will run in."""

import torch
import torch.nn.functional as F
from e3nn import o3
from e3nn.nn import FullyConnectedNet
from torch import nn

from bench.reference_models.fields import sum_into
from bench.reference_models.mace import Bases, SpeciesLinear, SymmetricContraction
from bench.reference_models.points import Convolution, compute_envelope, compute_radial_basis, use_exact_gains


class Interaction(nn.Module):
    def __init__(self, source, target, bases):
        super().__init__()
        density = o3.Irreps([(source[0].mul, ir) for _, ir in o3.Irreps.spherical_harmonics(2)])
        self.up, self.convolution = (
            o3.Linear(source, source),
            Convolution(source, 2, [8, 32, 32], density, density),
        )
        self.density = o3.Linear("8x0e", "0e")
        self.contraction = SymmetricContraction(density, target, 3, 4, bases)
        self.down = o3.Linear(target, target)

    def forward(self, h, species, y, basis, edge_index):
        message = self.convolution(self.up(h), y, basis, edge_index)
        density = sum_into(self.density(basis).square().tanh(), edge_index[1], len(h))
        return self.down(self.contraction(message / (density + 1), species))


class Potential(nn.Module):
    def __init__(self, bases: Bases, channels=16):
        super().__init__()
        scalars, hidden = o3.Irreps(f"{channels}x0e"), o3.Irreps(f"{channels}x0e + {channels}x1o")
        self.embedding = nn.Embedding(4, channels)
        self.first, self.second = Interaction(scalars, hidden, bases), Interaction(hidden, scalars, bases)
        self.skip, self.readout = SpeciesLinear(channels, 4), o3.Linear(hidden, "0e")
        self.head = FullyConnectedNet([channels, 16, 1], F.silu)
        self.register_buffer("table", torch.tensor([[6, 0.76], [1, 0.31], [7, 0.71], [8, 0.66]]))
        self.register_buffer(
            "terms", torch.tensor([[0.1818, 0.5099, 0.2802, 0.02817], [3.2, 0.9423, 0.4028, 0.2016]])
        )
        use_exact_gains(self)

    def compute_repulsion(self, species, r, edge_index):
        z, radius = self.table[species].unbind(1)
        (senders, receivers), d, screening = edge_index, r.norm(dim=1), z**0.3 / (0.4543 * 0.529)
        phi = (
            torch.exp(-(d * (screening[senders] + screening[receivers]))[:, None] * self.terms[1])
            @ self.terms[0]
        )
        envelope = compute_envelope(d / (radius[senders] + radius[receivers]))
        return sum_into(
            (14.3996 / 2 * z[senders] * z[receivers] / d * phi * envelope)[:, None], receivers, len(z)
        )

    def forward(self, species, r, edge_index):
        y, basis = o3.spherical_harmonics([0, 1, 2], r, True, "component"), compute_radial_basis(r, 8, 4.0)
        first = self.first(self.embedding(species), species, y, basis, edge_index)
        second = self.second(first, species, y, basis, edge_index) + self.skip(first, species)
        return self.compute_repulsion(species, r, edge_index) + self.readout(first) + self.head(second)
