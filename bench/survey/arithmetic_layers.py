"""Pointwise formulas, tables and radial bases, beside plain torch."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import gcomp
from bench.bases import build_dense_bases
from bench.inputs import EXAMPLES
from bench.reference_models import mace_zbl
from bench.reference_models.points import compute_envelope
from bench.survey.subjects import Draw, Maker, OnEdgeIndex, Subject, create_layer_subject, create_sampler

_SILU_GAIN = 1.6765324703310909


def _draw_formula(call: str, peer: Callable, draw: Draw, is_positive: bool = False) -> Subject:
    subject = create_layer_subject(draw, "O3", f"x: edges of {draw.width(16, 128)}x0e", call, peer)
    if is_positive:
        draw_arguments = subject.arguments
        subject.arguments = lambda size: [x.abs() + 0.1 for x in draw_arguments(size)]
    return subject


def _draw_softmax(low: int, high: int, draw: Draw) -> Subject:
    ports = f"x: edges of {draw.randint(low, high)}x0e"
    return create_layer_subject(draw, "O3", ports, "softmax(x)", lambda x: x.softmax(1))


def _draw_lookup(draw: Draw) -> Subject:
    values = [round(draw.uniform(-9, 9), 2) for _ in range(draw.randint(4, 100))]
    table, ports = torch.tensor(values)[:, None], f"s: edges of index[{len(values)}], x: edges of 0e"
    subject = create_layer_subject(
        draw, "O3", ports, f"lookup(s, {values}) * x", lambda s, x: table.index_select(0, s) * x
    )
    subject.shape = f"`lookup(s, [...]) * x` of `index[{len(values)}]`"
    return subject


def _draw_gaussian(draw: Draw) -> Subject:
    centres = torch.linspace(0, 2, count := draw.width(16, 64))

    def peer(x: torch.Tensor) -> torch.Tensor:
        return torch.exp(-0.5 * ((count - 1) / 2) ** 2 * (x.norm(dim=1, keepdim=True) - centres).square())

    return create_layer_subject(draw, "O3", "x: edges of 1o", f"gaussian(norm(x), {count}, 2.0)", peer)


def _draw_trainable_bessel(draw: Draw) -> Subject:
    frequencies = torch.arange(1.0, 1 + (count := draw.randint(6, 16)))

    def peer(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        u = x.norm(dim=1, keepdim=True) / 2
        return torch.sin(math.pi * (frequencies + offsets) * u) * (math.sqrt(2 / 3) / u * compute_envelope(u))

    call = f"bessel(norm(x), {count}, 2.0, trainable=true)"
    return create_layer_subject(draw, "O3", "x: edges of 1o", call, peer)


def _draw_biased_mlp(draw: Draw) -> Subject:
    widths = [draw.width(8, 64), draw.width(16, 128), draw.width(16, 128)]

    def peer(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        gain = 1.0
        for weight, bias in zip(weights[:2], weights[2:4]):
            x = F.silu(torch.addmm(bias, x, weight.view(-1, len(bias)), alpha=gain * x.shape[1] ** -0.5))
            gain = _SILU_GAIN
        return x @ (weights[4][:, None] * (gain * x.shape[1] ** -0.5))

    call = f"linear(mlp(x, {widths[1]}, {widths[2]}, bias=true), 0e)"
    return create_layer_subject(draw, "O3", f"x: edges of {widths[0]}x0e", call, peer)


def _draw_reverse(draw: Draw) -> Subject:
    def peer(x: torch.Tensor, r: torch.Tensor, g: object) -> torch.Tensor:
        """It sorts by the ends and the first component, and checks nothing."""
        order, ends = r[:, 0].argsort(), (g.senders.index, g.receivers.index)
        forward, backward = (
            edges[(a * g.num_nodes + b)[edges].argsort(stable=True)]
            for edges, (a, b) in ((order, ends), (order.flip(0), ends[::-1]))
        )
        return x.index_select(0, torch.empty_like(order).scatter_(0, forward, backward)) * r.norm(
            dim=1, keepdim=True
        )

    ports = f"x: edges of {draw.irreps()}, r: edges of 1o, g: graph"
    return create_layer_subject(draw, "O3", ports, "reverse(x, r, g) * norm(r)", peer)


def _draw_mace_with_repulsion(draw: Draw) -> Subject:
    channels, size = draw.width(16, 64), draw.size()
    ours = gcomp.load(EXAMPLES / "mace_zbl.geq", channels=channels).Potential()
    for weight in ours.parameters():  # The readouts start at zero.
        weight.normal_()
    peer = OnEdgeIndex(mace_zbl.Potential(build_dense_bases, channels))
    size = size._replace(nodes=size.nodes // 3, edges=size.edges // 3)
    return Subject(f"`Potential`, channels={channels}", ours, peer, create_sampler(ours), size, is_model=True)


MAKERS: dict[str, Maker] = {
    **{
        name: partial(_draw_formula, f"{name}(x)", function, is_positive=name in ("log", "sqrt"))
        for name, function in {
            **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "sin", "cos", "erf", "abs")},
            **{name: getattr(F, name) for name in ("softplus", "leaky_relu")},
        }.items()
    },
    "min": partial(_draw_formula, "min(x, 0.5)", lambda x: x.clamp(max=0.5)),
    "max": partial(_draw_formula, "max(x, -x, 0.5)", lambda x: x.maximum(-x).clamp(min=0.5)),
    "+, number": partial(_draw_formula, "1 - x", lambda x: 1 - x),
    "**": partial(_draw_formula, "x ** 0.23", lambda x: x**0.23, is_positive=True),
    "**, formula": partial(
        _draw_formula, "exp(-x ** 2) / (1 + x ** 4)", lambda x: (-(x**2)).exp() / (1 + x**4)
    ),
    "parameter": partial(_draw_formula, "x * parameter(0e)", torch.mul),
    "softmax, narrow rows": partial(_draw_softmax, 2, 16),
    "softmax, wide rows": partial(_draw_softmax, 17, 200),
    "lookup": _draw_lookup,
    "gaussian": _draw_gaussian,
    "bessel, trainable": _draw_trainable_bessel,
    "mlp, biases": _draw_biased_mlp,
    "reverse": _draw_reverse,
    "mace_zbl.geq": _draw_mace_with_repulsion,
}
