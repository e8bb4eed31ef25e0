"""Tetris and NequIP in e3nn. Build them under the default dtype that they will run in."""

import math
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from e3nn import o3
from e3nn.math import normalize2mom
from e3nn.nn import FullyConnectedNet, Gate
from torch import nn


def compute_envelope(u):
    return (1 - 28 * u**6 + 48 * u**7 - 21 * u**8) * (u < 1)


def compute_radial_basis(r, count, cutoff):
    u = r.norm(dim=1, keepdim=True) / cutoff
    k = torch.arange(1, count + 1, dtype=r.dtype, device=r.device)
    return math.sqrt(2 / 3) * torch.sin(math.pi * k * u) / u * compute_envelope(u)


def use_exact_gains(model):
    """e3nn samples the factor that normalises an activation; the specs' models integrate it."""
    points, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(300))
    for module in model.modules():
        if isinstance(module, normalize2mom):
            module.cst = float((module.f(points) ** 2 @ weights / weights.sum()) ** -0.5)


def create_gate(irreps):
    scalars = o3.Irreps([(mul, ir) for mul, ir in irreps if ir.l == 0])
    gated = o3.Irreps([(mul, ir) for mul, ir in irreps if ir.l > 0])
    gates = o3.Irreps([(gated.num_irreps, "0e")] if gated else [])
    return Gate(scalars, [F.silu] * len(scalars), gates, [torch.sigmoid] * len(gates), gated)


def multiply_and_sum(product, gathered, y, weight, receivers, count):
    messages = product(gathered, y, weight)
    return messages.new_zeros(count, messages.shape[1]).index_add_(0, receivers, messages)


class Convolution(nn.Module):
    """The radial network, the product with the harmonics, the sum over edges, and a linear layer."""

    def __init__(self, source, lmax, radial, keep, target, parity=-1):
        super().__init__()
        harmonics, outputs, paths = o3.Irreps.spherical_harmonics(lmax, parity), [], []
        for i, (mul, a) in enumerate(source):
            for j, (_, b) in enumerate(harmonics):
                for ir in (ir for ir in a * b if ir in keep):
                    paths.append((i, j, len(outputs)))
                    outputs.append((mul, ir))
        middle, indices, _ = o3.Irreps(outputs).sort()
        instructions = [(i, j, indices[k], "uvu", True) for i, j, k in paths]
        self.product = o3.TensorProduct(source, harmonics, middle, instructions, shared_weights=False)
        self.radial = FullyConnectedNet([*radial, self.product.weight_numel], F.silu)
        self.linear = nn.Identity() if target is None else o3.Linear(middle.simplify(), target)

    def convolve(self, x, y, weight, edge_index):
        return multiply_and_sum(
            self.product, x.index_select(0, edge_index[0]), y, weight, edge_index[1], len(x)
        )

    def forward(self, h, y, basis, edge_index):
        return self.linear(self.convolve(h, y, self.radial(basis), edge_index))


class Tetris(nn.Module):
    def __init__(self):
        super().__init__()
        source, last = o3.Irreps("8x0e"), o3.Irreps("0o + 6x0e")
        self.linear, self.convolutions, self.gates = o3.Linear("0e", source), nn.ModuleList(), nn.ModuleList()
        for hidden in map(o3.Irreps, ("16x0e + 8x1o + 8x2e", "16x0e + 8x1o + 8x1e + 8x2e + 8x2o")):
            self.gates.append(create_gate(hidden))
            self.convolutions.append(Convolution(source, 3, [4, 16], hidden, self.gates[-1].irreps_in))
            source = hidden
        self.convolutions.append(Convolution(source, 3, [4, 16], last, last))
        use_exact_gains(self)

    def forward(self, one, r, edge_index):
        y, basis = o3.spherical_harmonics([0, 1, 2, 3], r, True, "component"), compute_radial_basis(r, 4, 2.5)
        h = self.linear(one)
        for convolution, gate in zip(self.convolutions, self.gates):
            h = gate(convolution(h, y, basis, edge_index))
        return self.convolutions[-1](h, y, basis, edge_index)


class Interaction(nn.Module):
    def __init__(self, source, target, neighbors, radial):
        super().__init__()
        self.scale, self.gate = neighbors**-0.5, create_gate(target)
        self.linear = o3.Linear(source, source)
        self.convolution = Convolution(source, 2, [8, radial, radial], target, self.gate.irreps_in)
        self.skip = o3.Linear(source, self.gate.irreps_in)

    def forward(self, h, y, basis, edge_index):
        return self.gate(self.convolution(self.linear(h), y, basis, edge_index) * self.scale + self.skip(h))


class NequIP(nn.Module):
    def __init__(self, neighbors=30, channels=32, depth=3, radial=64, cutoff=5.0):
        super().__init__()
        scalars, hidden = (o3.Irreps([(channels, (n, (-1) ** n)) for n in range(count)]) for count in (1, 3))
        types = [scalars, *[hidden] * depth, scalars]
        self.cutoff, self.embedding = cutoff, nn.Embedding(4, channels)
        self.interactions = nn.ModuleList(Interaction(a, b, neighbors, radial) for a, b in pairwise(types))
        self.readout = o3.Linear(scalars, "0e")
        use_exact_gains(self)

    def forward(self, species, r, edge_index):
        y, basis = (
            o3.spherical_harmonics([0, 1, 2], r, True, "component"),
            compute_radial_basis(r, 8, self.cutoff),
        )
        h = self.embedding(species)
        for interaction in self.interactions:
            h = interaction(h, y, basis, edge_index)
        return self.readout(h)
