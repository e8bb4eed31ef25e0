"""`examples/allegro.geq` in e3nn, with every product on the edges."""

from itertools import product

import torch
import torch.nn.functional as F
from e3nn import o3
from e3nn.nn import FullyConnectedNet
from torch import nn

from bench.reference_models.points import compute_radial_basis, use_exact_gains

_HARMONICS = o3.Irreps.spherical_harmonics(2)


def _create_mlp(source, target):
    return FullyConnectedNet([source, target], F.silu, out_act=True)


def _sum_edges(x, receivers, count, neighbors):
    return x.new_zeros(count, x.shape[1]).index_add_(0, receivers, x) / neighbors**0.5


class Product(nn.Module):
    def __init__(self, width, tensors, target, neighbors):
        super().__init__()
        triples = product(enumerate(tensors), enumerate(tensors), enumerate(target))
        paths = [(i, j, k, "uuu", True) for (i, a), (j, b), (k, c) in triples if c.ir in a.ir * b.ir]
        self.neighbors, self.weighting = (
            neighbors,
            o3.FullyConnectedTensorProduct(f"{width}x0e", _HARMONICS, tensors),
        )
        self.product = o3.TensorProduct(tensors, tensors, target, paths)

    def forward(self, v, x, y, receivers, count):
        environment = _sum_edges(self.weighting(x, y), receivers, count, self.neighbors)
        return self.product(v, environment.index_select(0, receivers))


class Allegro(nn.Module):
    def __init__(self, channels=16, width=32, neighbors=7, cutoff=4.0):
        super().__init__()
        tensors = o3.Irreps([(channels, ir) for _, ir in _HARMONICS])
        self.channels, self.neighbors, self.cutoff = channels, neighbors, cutoff
        self.centers, self.ends = nn.Embedding(4, width // 2), nn.Embedding(4, width // 2)
        self.basis, self.mlp0 = o3.Linear("8x0e", f"{width}x0e"), _create_mlp(width, width)
        self.weighting = o3.FullyConnectedTensorProduct(f"{width}x0e", _HARMONICS, tensors)
        self.product1 = Product(width, tensors, tensors, neighbors)
        self.mlp1 = _create_mlp(width + channels, width)
        self.product2 = Product(width, tensors, tensors[:1], neighbors)
        self.mlp2 = _create_mlp(2 * width + channels, width)
        self.mlp3, self.readout = _create_mlp(3 * width, width), o3.Linear(f"{width}x0e", "0e")
        use_exact_gains(self)

    def forward(self, species, r, edge_index):
        (senders, receivers), count = edge_index, len(species)
        y = o3.spherical_harmonics([0, 1, 2], r, True, "component")
        pair = torch.cat([self.centers(species[receivers]), self.ends(species[senders])], 1)
        x0 = self.mlp0(pair * self.basis(compute_radial_basis(r, 8, self.cutoff)))
        v = self.product1(self.weighting(x0, y), x0, y, receivers, count)
        x1 = self.mlp1(torch.cat([x0, v[:, : self.channels]], 1))
        x2 = self.mlp2(torch.cat([x0, x1, self.product2(v, x1, y, receivers, count)], 1))
        energy = self.readout(self.mlp3(torch.cat([x0, x1, x2], 1)))
        return _sum_edges(energy, receivers, count, self.neighbors)
