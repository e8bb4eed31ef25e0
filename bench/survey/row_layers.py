"""The layers on nodes and edges, beside e3nn's or plain torch."""

from collections.abc import Callable
from functools import partial

import e3nn.nn
import torch
import torch.nn.functional as F
from e3nn import o3
from torch import nn

from bench.bases import build_dense_bases
from bench.reference_models import fields, mace, points
from bench.survey.subjects import Draw, Maker, OnEdgeIndex, Subject, create_layer_subject


def _create_subject(
    draw: Draw, type: object, call: str, peer: Callable, others: str = "", on: str = "edges"
) -> Subject:
    """Light layers have a row for each edge, and heavy ones a row for each node."""
    subject = create_layer_subject(
        draw, "O3", ", ".join(filter(None, [f"x: {on} of {type}", others])), call, peer
    )
    points.use_exact_gains(subject.peer)
    return subject


def _draw_harmonics(draw: Draw) -> Subject:
    lmax = draw.randint(2, 5)
    peer = o3.SphericalHarmonics(list(range(lmax + 1)), True, "component")
    return _create_subject(draw, "1o", f"harmonics(x, {lmax})", peer)


def _draw_norm(draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(
        draw,
        irreps,
        "norm(x)",
        lambda x: torch.cat([p.norm(dim=2) for p in fields.split_summands(x, irreps)], 1),
    )


def _draw_envelope(draw: Draw) -> Subject:
    return _create_subject(
        draw,
        "1o",
        "envelope(norm(x), 2.0)",
        lambda x: points.compute_envelope(x.norm(dim=1, keepdim=True) / 2),
    )


def _draw_bessel(draw: Draw) -> Subject:
    count = draw.randint(6, 16)
    return _create_subject(
        draw, "1o", f"bessel(norm(x), {count}, 2.0)", lambda x: points.compute_radial_basis(x, count, 2.0)
    )


def _draw_embed(draw: Draw) -> Subject:
    count, width = draw.randint(4, 100), draw.width(16, 128)
    return _create_subject(draw, f"index[{count}]", f"embed(x, {width}x0e)", nn.Embedding(count, width))


def _draw_point_conv(draw: Draw) -> Subject:
    irreps, depth = draw.irreps(48), draw.width(8, 64)
    harmonics = o3.Irreps.spherical_harmonics(min(irreps.lmax, 2))
    reference = points.Convolution(irreps, harmonics.lmax, [depth], harmonics, None)
    others = f"y: edges of {harmonics}, w: edges of {depth}x0e, g: graph"
    return _create_subject(
        draw, irreps, f"point_conv(x, y, w, g, {harmonics})", OnEdgeIndex(reference), others, "nodes"
    )


def _draw_linear(draw: Draw) -> Subject:
    source = draw.irreps(96)
    target = o3.Irreps([(draw.width(8, 96), ir) for _, ir in source])
    return _create_subject(draw, source, f"linear(x, {target})", o3.Linear(source, target), on="nodes")


def _draw_scalar_linear(draw: Draw) -> Subject:
    source, target = draw.width(32, 256), draw.width(32, 256)

    def peer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.addmm(bias, x, weight.view(source, target), alpha=source**-0.5)

    return _create_subject(draw, f"{source}x0e", f"linear(x, {target}x0e, true)", peer)


def _draw_species_linear(draw: Draw) -> Subject:
    irreps, count = draw.irreps(), draw.randint(2, 10)
    peer = fields.SpeciesLinear(irreps, irreps, count)
    return _create_subject(draw, irreps, "linear(x, per=s)", peer, f"s: nodes of index[{count}]", "nodes")


def _draw_mlp(draw: Draw) -> Subject:
    widths = [draw.randint(8, 16), *(draw.width(16, 128) for _ in range(draw.randint(1, 3)))]
    call = f"linear(mlp(x, {', '.join(map(str, widths[1:]))}), 0e)"
    return _create_subject(draw, f"{widths[0]}x0e", call, e3nn.nn.FullyConnectedNet([*widths, 1], F.silu))


def _draw_tensor_product(draw: Draw) -> Subject:
    irreps, other = draw.irreps(32), draw.irreps(channels=draw.randint(1, 4))[:2]
    peer = o3.FullyConnectedTensorProduct(irreps, other, irreps)
    return _create_subject(
        draw, irreps, f"tensor_product(x, y, {irreps})", peer, f"y: nodes of {other}", "nodes"
    )


def _draw_symmetric_contraction(draw: Draw) -> Subject:
    irreps, order = draw.irreps(channels=draw.width(16, 96)), draw.randint(2, 3)
    target = irreps[: draw.randint(1, 2)]
    peer = mace.SymmetricContraction(irreps, target, order, 4, build_dense_bases)
    call = f"symmetric_contraction(x, {target}, {order}, s)"
    return _create_subject(draw, irreps, call, peer, "s: nodes of index[4]", "nodes")


def _draw_gate(draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(draw, f"gated({irreps})", "gate(x)", points.create_gate(irreps))


def _draw_unary(name: str, peer: Callable[[o3.Irreps], nn.Module], draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(draw, irreps, f"{name}(x)", peer(irreps))


def _draw_scalar_layer_norm(draw: Draw) -> Subject:
    width = draw.width(32, 256)
    return _create_subject(draw, f"{width}x0e", "layer_norm(x)", nn.LayerNorm(width))


def _draw_dropout(draw: Draw) -> Subject:
    irreps = draw.irreps()

    def peer(x: torch.Tensor) -> torch.Tensor:
        return fields.scale_fields(x, F.dropout(x.new_ones(len(x), irreps.num_irreps), 0.25), irreps)

    subject = _create_subject(draw, irreps, "dropout(x, 0.25)", peer)
    subject.has_inference = False
    return subject


def _draw_binary(call: str, peer: Callable, draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(draw, irreps, call, peer, f"y: edges of {irreps}")


def _draw_scaling(draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(
        draw,
        irreps,
        "x * y",
        partial(fields.scale_fields, irreps=irreps),
        f"y: edges of {irreps.num_irreps}x0e",
    )


def _draw_select(draw: Draw) -> Subject:
    irreps = draw.irreps()
    return _create_subject(
        draw, irreps, f"select(x, {irreps[1]})", lambda x: x[:, irreps.slices()[1]].contiguous()
    )


def _draw_graph_layer(call: str, on: str, peer: Callable, draw: Draw) -> Subject:
    return _create_subject(draw, draw.irreps(), call, peer, "g: graph", on)


def _draw_graph_reduction(call: str, on: str, peer: Callable, draw: Draw) -> Subject:
    """With as many nodes as the other layers have edges."""
    subject = create_layer_subject(draw, "O3", f"x: {on}{draw.irreps()}, g: graph", call, peer)
    subject.size = subject.size._replace(batch=subject.size.nodes, nodes=subject.size.edges)
    return subject


def _draw_softmax(draw: Draw) -> Subject:
    def peer(x: torch.Tensor, g: object) -> torch.Tensor:
        return fields.edge_softmax(x, g.receivers.index, g.num_nodes)

    return _create_subject(draw, f"{draw.randint(1, 16)}x0e", "softmax(x, g)", peer, "g: graph")


MAKERS: dict[str, Maker] = {
    "harmonics": _draw_harmonics,
    "norm": _draw_norm,
    "envelope": _draw_envelope,
    "bessel": _draw_bessel,
    "embed": _draw_embed,
    "point_conv": _draw_point_conv,
    "linear": _draw_linear,
    "linear, invariants": _draw_scalar_linear,
    "linear, by species": _draw_species_linear,
    "mlp": _draw_mlp,
    "tensor_product": _draw_tensor_product,
    "symmetric_contraction": _draw_symmetric_contraction,
    "gate": _draw_gate,
    "norm_activation": partial(_draw_unary, "norm_activation", fields.NormActivation),
    "batch_norm": partial(_draw_unary, "batch_norm", e3nn.nn.BatchNorm),
    "layer_norm": partial(_draw_unary, "layer_norm", fields.LayerNorm),
    "layer_norm, invariants": _draw_scalar_layer_norm,
    "dropout": _draw_dropout,
    "+": partial(_draw_binary, "x + y", torch.add),
    "*": _draw_scaling,
    "dot": partial(
        _draw_binary, "dot(x, y)", lambda x, y: torch.linalg.vecdot(x, y)[:, None] * x.shape[1] ** -0.5
    ),
    "concat": partial(_draw_binary, "concat(x, y)", lambda x, y: torch.cat([x, y], 1)),
    "select": _draw_select,
    "sender": partial(
        _draw_graph_layer, "sender(x, g)", "nodes", lambda x, g: x.index_select(0, g.senders.index)
    ),
    "receiver": partial(
        _draw_graph_layer, "receiver(x, g)", "nodes", lambda x, g: x.index_select(0, g.receivers.index)
    ),
    "aggregate": partial(
        _draw_graph_layer,
        "aggregate(x, g)",
        "edges",
        lambda x, g: fields.sum_into(x, g.receivers.index, g.num_nodes),
    ),
    "softmax": _draw_softmax,
    "global_pool, graphs": partial(
        _draw_graph_reduction,
        "global_pool(x, sum, g)",
        "nodes of ",
        lambda x, g: fields.sum_into(x, g.batch.index, g.num_graphs),
    ),
    "broadcast": partial(
        _draw_graph_reduction, "broadcast(x, g)", "", lambda x, g: x.index_select(0, g.batch.index)
    ),
}
