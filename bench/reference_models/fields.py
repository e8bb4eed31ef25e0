"""Layers on irreps that e3nn lacks, in plain torch."""

import torch
import torch.nn.functional as F
from e3nn import o3
from scipy.stats import chi
from torch import nn


def split_summands(x, irreps):
    """Each as `[rows, channels, components]`."""
    parts = x.split([mul * ir.dim for mul, ir in irreps], 1)
    return [part.unflatten(1, (mul, ir.dim)) for part, (mul, ir) in zip(parts, irreps)]


def join_summands(parts):
    return torch.cat([part.flatten(1) for part in parts], 1)


def scale_fields(x, factors, irreps):
    factors = factors.split([mul for mul, _ in irreps], 1)
    return join_summands(part * factor[..., None] for part, factor in zip(split_summands(x, irreps), factors))


def edge_softmax(logits, receivers, nodes, weight=None):
    spread = receivers[:, None].expand_as(logits)
    largest = logits.new_full((nodes, logits.shape[1]), -torch.inf).scatter_reduce(
        0, spread, logits.detach(), "amax"
    )
    terms = (logits - largest.index_select(0, receivers)).exp()
    terms = terms if weight is None else terms * weight
    return terms / (sum_into(terms, receivers, nodes) + 1e-30).index_select(0, receivers)


def sum_into(x, index, targets):
    return x.new_zeros(targets, x.shape[1]).index_add_(0, index, x)


class LayerNorm(nn.Module):
    """For irreps that are all different, with the scalars first."""

    def __init__(self, irreps):
        super().__init__()
        self.irreps, self.channels = irreps, [mul for mul, _ in irreps]
        self.weight = nn.Parameter(torch.ones(sum(self.channels)))
        self.bias = nn.Parameter(torch.zeros(self.channels[0]))

    def forward(self, x):
        (scalars, scale), *others = zip(split_summands(x, self.irreps), self.weight.split(self.channels))
        rest = [F.rms_norm(part, part.shape[1:], eps=1e-5) * weight[:, None] for part, weight in others]
        return join_summands([F.layer_norm(scalars[..., 0], scale.shape, scale, self.bias), *rest])


class NormActivation(nn.Module):
    def __init__(self, irreps):
        super().__init__()
        self.irreps, self.channels = irreps, [mul for mul, _ in irreps]
        self.bias = nn.Parameter(torch.zeros(sum(self.channels)))
        squares = (
            chi(ir.dim, scale=ir.dim**-0.5).expect(lambda u: (u / (1 + torch.e**-u)) ** 2) for _, ir in irreps
        )
        self.gains = [float(square) ** -0.5 for square in squares]

    def forward(self, x):
        return join_summands(
            part * (gain * torch.sigmoid(part.norm(dim=2) * part.shape[2] ** -0.5 + bias))[..., None]
            for part, bias, gain in zip(
                split_summands(x, self.irreps), self.bias.split(self.channels), self.gains
            )
        )


class SpeciesLinear(nn.Module):
    """As in MACE: a tensor product with the one-hot species."""

    def __init__(self, source, target, elements):
        super().__init__()
        self.elements = elements
        self.product = o3.FullyConnectedTensorProduct(
            source, f"{elements}x0e", target, internal_weights=False
        )
        shapes = [(elements, *path.path_shape[::2]) for path in self.product.instructions]
        indices = (
            torch.arange(self.product.weight_numel).view(elements, -1).split([u * w for _, u, w in shapes], 1)
        )
        order = [part.reshape(shape).transpose(0, 1).flatten() for part, shape in zip(indices, shapes)]
        self.register_buffer("order", torch.cat(order))
        self.weight = nn.Parameter(torch.randn(self.product.weight_numel))

    def forward(self, x, species):
        one_hot = F.one_hot(species, self.elements).to(x.dtype) * self.elements**0.5
        return self.product(x, one_hot, self.weight.index_select(0, self.order))
