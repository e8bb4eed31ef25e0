"""The dipole and polarizability models of `examples/`, in e3nn."""

import torch
from e3nn import o3
from torch import nn

from bench.reference_models.fields import (
    LayerNorm,
    NormActivation,
    SpeciesLinear,
    edge_softmax,
    scale_fields,
    sum_into,
)
from bench.reference_models.points import Convolution, compute_envelope, compute_radial_basis, use_exact_gains

_HIDDEN, _KEY = o3.Irreps("16x0e + 16x1o"), o3.Irreps("8x0e + 4x1o")


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.value, self.radial = (
            LayerNorm(_HIDDEN),
            o3.Linear(_HIDDEN, _HIDDEN),
            o3.Linear("8x0e", "32x0e"),
        )
        self.factor, self.geometry = o3.Linear(_HIDDEN, "32x0e"), o3.Linear("8x0e + 1o", _HIDDEN)
        self.query, self.key = o3.Linear(_HIDDEN, _KEY), o3.Linear(_HIDDEN, _KEY)
        self.update = nn.Sequential(
            o3.Linear(_HIDDEN + _HIDDEN, _HIDDEN), NormActivation(_HIDDEN), o3.Linear(_HIDDEN, _HIDDEN)
        )

    def forward(self, h, direction, basis, fade, senders, receivers):
        x = self.norm(h)
        geometry = self.geometry(torch.cat([basis, direction * fade], 1))
        edge = scale_fields(self.value(x).index_select(0, senders), self.radial(basis), _HIDDEN)
        edge = edge + scale_fields(geometry, self.factor(x).index_select(0, senders), _HIDDEN)
        logit = (self.query(x).index_select(0, receivers) * self.key(edge)).sum(
            1, keepdim=True
        ) / _KEY.dim**0.5
        message = sum_into(edge_softmax(logit, receivers, len(h), fade) * edge, receivers, len(h))
        return h + self.update(torch.cat([x, message], 1))


class Dipole(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.widen = nn.Embedding(4, 16), o3.Linear("16x0e", _HIDDEN)
        self.layers, self.readout = nn.ModuleList([Attend(), Attend()]), o3.Linear(_HIDDEN, "1o")

    def forward(self, species, r, edge_index, batch, graphs):
        direction, basis = o3.spherical_harmonics(1, r, True, "component"), compute_radial_basis(r, 8, 3.0)
        h, fade = self.widen(self.embedding(species)), compute_envelope(r.norm(dim=1, keepdim=True) / 3.0)
        for layer in self.layers:
            h = layer(h, direction, basis, fade, *edge_index)
        return sum_into(self.readout(h), batch, graphs)


class Polarizability(nn.Module):
    def __init__(self, channels):
        super().__init__()
        hidden, field = o3.Irreps(f"{channels}x0e + {channels}x1o + {channels}x2e"), o3.Irreps("0e + 1o")
        convolution = Convolution(hidden[:1], 2, [8, 32], hidden, None)
        paths = [
            (i, j, k, "uvu", True)
            for i, (_, a) in enumerate(hidden)
            for j, (_, b) in enumerate(field)
            for k, (_, c) in enumerate(hidden)
            if c in a * b
        ]
        self.hidden_radial, self.embedding = convolution.radial[0], nn.Embedding(4, channels)
        self.convolution, self.mix = convolution, SpeciesLinear(hidden, hidden, 4)
        self.field, self.kinds = o3.Linear(hidden, field), nn.Embedding(4, 8)
        self.polarize = o3.TensorProduct(hidden, field, hidden, paths, shared_weights=False)
        self.weights = o3.Linear("8x0e", f"{self.polarize.weight_numel}x0e")
        self.product = o3.FullyConnectedTensorProduct(hidden, field, "8x0e + 8x2e")
        self.readout = o3.Linear("8x0e + 8x2e", "0e + 2e")
        use_exact_gains(self)

    def forward(self, species, r, edge_index):
        y, basis = o3.spherical_harmonics([0, 1, 2], r, True, "component"), compute_radial_basis(r, 8, 5.0)
        h = self.mix(self.convolution(self.embedding(species), y, basis, edge_index), species)
        field = self.field(h)
        return self.readout(
            self.product(h + self.polarize(h, field, self.weights(self.kinds(species))), field)
        )
