"""`esen.geq` and `equiformer.geq` in plain torch, in the manner of fairchem: a Wigner matrix for each edge,
batched matrix products, and one matrix product for each order.

A feature in the global axes is `[rows, components, channels]`. One in a frame is a list, by order, of
`[rows, 1 or 2, fields]`.
"""

from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from e3nn import o3
from torch import nn

from bench.hosts import use_default_dtype
from bench.reference_models.fields import edge_softmax
from bench.reference_models.points import compute_envelope


def compute_gain(function):
    points, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(300))
    return float((function(points) ** 2 @ weights / weights.sum()) ** -0.5)


SILU_GAIN, SIGMOID_GAIN = compute_gain(F.silu), compute_gain(torch.sigmoid)


class Frames(nn.Module):
    """Returns the rows of each edge's Wigner matrix: by order, then cosines and sines, then by degree."""

    def __init__(self, lmax, mmax):
        super().__init__()
        degrees = range(lmax + 1)
        with use_default_dtype(torch.float64):
            swap = o3.Irreps([(1, (n, 1)) for n in degrees]).D_from_matrix(
                torch.tensor([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
            )
            generator = torch.block_diag(*(o3.so3_generators(n)[1] for n in degrees))
        self.register_buffer("swap", swap.to(torch.get_default_dtype()))
        self.register_buffer("generator", generator.round().to(self.swap))
        self.register_buffer("orders", self.generator.abs().sum(1))
        signs = [(m, (1, -1) if m else (1,)) for m in range(mmax + 1)]
        self.rows = [n * n + n + sign * m for m, pair in signs for sign in pair for n in degrees[m:]]
        self.row_counts = [len(pair) * len(degrees[m:]) for m, pair in signs]

    def rotate_about_pole(self, angles):
        cosines = torch.diag_embed(torch.cos(angles[:, None] * self.orders))
        return cosines + torch.sin(angles[:, None, None] * self.generator)

    def forward(self, r):
        alpha, beta = o3.xyz_to_angles(r)
        return (
            self.swap[self.rows] @ self.rotate_about_pole(-beta) @ self.swap @ self.rotate_about_pole(-alpha)
        )

    def to_frame(self, matrices, *features):
        parts = zip(*((matrices @ x).split(self.row_counts, 1) for x in features))
        return [
            torch.cat([x.reshape(len(x), 2 if m else 1, -1) for x in part], 2) for m, part in enumerate(parts)
        ]

    def from_frame(self, matrices, orders):
        z = torch.cat([x.reshape(len(x), count, -1) for x, count in zip(orders, self.row_counts)], 1)
        return matrices[:, : z.shape[1]].mT @ z


def apply_dense(x, weight, bias=None):
    y = x @ (weight.view(x.shape[-1], -1) / sqrt(x.shape[-1]))
    return y if bias is None else y + bias


def apply_planar_linear(orders, widths, weight, bias=None, is_complex=False):
    """`widths` are the output's field counts. Under SO2, each order above 0 has a complex matrix."""
    counts = [
        x.shape[2] * width * (2 if is_complex and m else 1)
        for m, (x, width) in enumerate(zip(orders, widths))
    ]
    results = []
    for m, (x, matrix) in enumerate(zip(orders, weight.split(counts))):
        if not (is_complex and m):
            results.append(apply_dense(x, matrix, None if m else bias))
            continue
        both = x @ (torch.cat(matrix.view(2, x.shape[2], -1).unbind(), 1) / sqrt(2 * x.shape[2]))
        (cos_real, cos_imaginary), (sin_real, sin_imaginary) = (y.chunk(2, 1) for y in both.unbind(1))
        results.append(torch.stack([cos_real + sin_imaginary, sin_real - cos_imaginary], 1))
    return results


def apply_gate(orders):
    scalars, *others = orders
    widths = [x.shape[2] for x in others]
    scalars, *gates = scalars.split([scalars.shape[2] - sum(widths), *widths], 2)
    return [SILU_GAIN * F.silu(scalars), *(SIGMOID_GAIN * g.sigmoid() * x for g, x in zip(gates, others))]


def scale_orders(orders, factors):
    return [x * f[:, None] for x, f in zip(orders, factors.split([x.shape[2] for x in orders], 1))]


class FramePotential(nn.Module):
    """What both models share. It copies the weights of `built`, and finds them by name."""

    lmax: int

    def __init__(self, built, channels=16, cutoff=4.0, neighbors=7, layers=2):
        super().__init__()
        self.channels, self.cutoff, self.scale, self.layers = channels, cutoff, neighbors**-0.5, layers
        self.names = [name for name, _ in built.named_parameters()]
        self.weights = nn.ParameterList(weight.detach().clone() for weight in built.parameters())
        self.frames = Frames(self.lmax, 2)
        self.dims = [2 * n + 1 for n in range(self.lmax + 1)]

    def get_weights(self, path):
        return [weight for name, weight in zip(self.names, self.weights) if name.rpartition(".")[0] == path]

    def apply_dense(self, x, path):
        return apply_dense(x, *self.get_weights(path))

    def apply_mlp(self, x, path):
        return SILU_GAIN * F.silu(self.apply_dense(x, path))

    def apply_normed_layer(self, x, path, norm_path):
        return F.silu(
            F.layer_norm(y := self.apply_dense(x, path), y.shape[-1:], *self.get_weights(norm_path))
        )

    def normalize(self, h, index):
        scales = self.get_weights(f"Norm_{index}.parameter_1")[0].view(len(self.dims), -1)
        rows = [degree for degree, dim in enumerate(self.dims) for _ in range(dim)]
        return F.rms_norm(h, h.shape[1:], eps=1e-5) * scales[rows]

    def mix_channels(self, degrees, path, is_gated=False):
        widths = [self.channels * (len(degrees) if is_gated else 1), *[self.channels] * self.lmax]
        return apply_planar_linear(degrees, widths, *self.get_weights(path))

    def apply_message_network(self, pair, first_path, second_path, is_complex):
        widths = [self.channels * (self.lmax + 1 - m) for m in range(3)]
        gated = apply_planar_linear(
            pair, [sum(widths), *widths[1:]], *self.get_weights(first_path), is_complex=is_complex
        )
        return apply_planar_linear(
            apply_gate(gated), widths, *self.get_weights(second_path), is_complex=is_complex
        )

    def forward(self, species, r, edge_index):
        d, matrices = r.norm(dim=1, keepdim=True), self.frames(r)
        fade, scalars = compute_envelope(d / self.cutoff), self.get_weights("embed_1")[0][species]
        basis = torch.exp(-0.5 * ((15 * d / self.cutoff - torch.arange(16).to(d)) / 2) ** 2)
        edge = torch.cat([basis, *(scalars.index_select(0, ends) for ends in edge_index)], 1)

        def aggregate(messages):
            return messages.new_zeros(len(species), *messages.shape[1:]).index_add_(
                0, edge_index[1], messages
            )

        axial, first = self.embed_edges(edge)
        h = self.scale * aggregate(self.frames.from_frame(matrices, [(axial * fade)[:, None]]))
        h = h + F.pad(self.apply_dense(scalars, f"linear_{first}")[:, None], (0, 0, 0, h.shape[1] - 1))
        for index in range(1, self.layers + 1):
            x = self.normalize(h, 2 * index - 1)
            pair = self.frames.to_frame(matrices, *(x.index_select(0, ends) for ends in edge_index))
            h = h + self.pass_messages(index, pair, matrices, edge, fade, aggregate, edge_index[1], len(h))
            degrees = self.normalize(h, 2 * index).split(self.dims, 1)
            hidden = apply_gate(self.mix_channels(degrees, f"linear_{first + 2 * index - 1}", is_gated=True))
            h = h + torch.cat(self.mix_channels(hidden, f"linear_{first + 2 * index}"), 1)
        hidden = self.apply_mlp(self.normalize(h, 2 * self.layers + 1)[:, 0], f"mlp_{first}")
        return self.apply_dense(hidden, f"linear_{first + 2 * self.layers + 1}")


class ESEN(FramePotential):
    lmax = 2

    def apply_radial(self, edge, path):
        hidden = self.apply_normed_layer(edge, f"{path}.linear_1", f"{path}.layer_norm_1")
        return self.apply_dense(hidden, f"{path}.linear_2")

    def embed_edges(self, edge):
        """Return the fields of order 0, and the number of the next `linear` and `mlp` in the spec."""
        return self.apply_radial(edge, "Radial_1"), 1

    def pass_messages(self, index, pair, matrices, edge, fade, aggregate, receivers, node_count):
        path = f"Interaction_{index}"
        pair = scale_orders(pair, self.apply_radial(edge, f"{path}.Radial_1"))
        message = self.apply_message_network(pair, f"{path}.linear_1", f"{path}.linear_2", is_complex=True)
        return self.scale * aggregate(self.frames.from_frame(matrices * fade[:, None], message))


class Equiformer(FramePotential):
    lmax = 3

    def embed_edges(self, edge):
        return self.apply_dense(self.apply_mlp(edge, "mlp_1"), "linear_1"), 2

    def pass_messages(self, index, pair, matrices, edge, fade, aggregate, receivers, node_count):
        path = f"Attend_{index}"
        pair = scale_orders(pair, self.apply_dense(self.apply_mlp(edge, f"{path}.mlp_1"), f"{path}.linear_1"))
        hidden = self.apply_normed_layer(pair[0][:, 0], f"{path}.linear_2", f"{path}.layer_norm_1")
        weight = (
            edge_softmax(self.apply_dense(hidden, f"{path}.linear_3"), receivers, node_count, fade) * fade
        )
        value = self.apply_message_network(pair, f"{path}.linear_4", f"{path}.linear_5", is_complex=False)
        degrees = aggregate(self.frames.from_frame(matrices, value) * weight[:, None]).split(self.dims, 1)
        return torch.cat(self.mix_channels(degrees, f"{path}.linear_6"), 1)
