"""The layers on grids, beside torch's."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

from bench.reference_models.images import create_hexagon_mask
from bench.reference_models.steerable import Conv, TransposedConv
from bench.survey.subjects import Draw, Maker, Subject, create_layer_subject
from gcomp.symbolic.groups import lattice_group


def _draw_planar_group(draw: Draw) -> tuple[str, int, int]:
    """A group, its order and a number of fields."""
    group = draw.choice(["p4", "p4m"])
    return group, lattice_group(group).order, draw.width(8, 32)


def _create_regular_subject(draw: Draw, group: str, fields: int, call: str, peer: Callable) -> Subject:
    return create_layer_subject(draw, group, f"x: grid of {fields} * regular", call, peer)


def _create_conv(
    draw: Draw, group: str, source: tuple[int, str], fields: int, kernel: int, stride: int
) -> Subject:
    peer = Conv(
        lattice_group(group).elements, source, (fields, "regular"), kernel, stride=stride, padding=kernel // 2
    )
    call = f"conv(x, {fields} * regular, {kernel}, {stride}, {kernel // 2})"
    return create_layer_subject(draw, group, f"x: grid of {source[0]} * {source[1]}", call, peer)


def _draw_group_conv(draw: Draw) -> Subject:
    group, _, fields = _draw_planar_group(draw)
    return _create_conv(
        draw, group, (fields, "regular"), draw.width(8, 32), draw.choice([1, 3, 3, 5]), draw.randint(1, 2)
    )


def _draw_lifting(draw: Draw) -> Subject:
    group, _, fields = _draw_planar_group(draw)
    return _create_conv(
        draw, group, (draw.randint(1, 4), "trivial"), fields, draw.choice([3, 5, 7]), draw.randint(1, 2)
    )


def _draw_cubic_conv(draw: Draw) -> Subject:
    subject = _create_conv(draw, "p432", (draw.randint(3, 8), "regular"), draw.randint(3, 8), 3, 1)
    subject.size = subject.size._replace(batch=2, side=draw.randint(9, 13))
    return subject


class _OnHexagon(nn.Module):
    """Zeros outside the hexagon, before a convolution and after it."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv, self.outside = conv, cache(lambda side: ~create_hexagon_mask(side))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outside = self.outside(x.shape[-1])
        return self.conv(x.masked_fill(outside, 0)).masked_fill_(outside, 0)


def _draw_hexagonal_conv(kind: str, draw: Draw) -> Subject:
    source = draw.randint(1, 4) if kind == "trivial" else draw.width(8, 16)
    subject = _create_conv(draw, draw.choice(["p6", "p6m"]), (source, kind), draw.width(8, 16), 3, 1)
    subject.peer = _OnHexagon(subject.peer)
    return subject


def _draw_conv_transpose(draw: Draw) -> Subject:
    (group, _, source), target, kernel = _draw_planar_group(draw), draw.width(8, 16), draw.choice([2, 4])
    types, padding = ((source, "regular"), (target, "regular")), kernel // 2 - 1
    peer = TransposedConv(lattice_group(group).elements, *types, kernel, stride=2, padding=padding)
    subject = _create_regular_subject(
        draw, group, source, f"conv_transpose(x, {target} * regular, {kernel}, 2, {padding})", peer
    )
    subject.size = subject.size._replace(side=subject.size.side // 2)
    return subject


def _draw_pool(mode: str, draw: Draw) -> Subject:
    (group, _, fields), window = _draw_planar_group(draw), draw.choice([(2, 2, 0), (2, 2, 0), (3, 2, 1)])
    peer = (nn.MaxPool2d if mode == "max" else nn.AvgPool2d)(*window)
    return _create_regular_subject(
        draw, group, fields, f"pool(x, {mode}, {', '.join(map(str, window))})", peer
    )


def _draw_upsample(mode: str, draw: Draw) -> Subject:
    (group, _, fields), factor = _draw_planar_group(draw), draw.randint(2, 3)
    peer = nn.Upsample(scale_factor=factor, mode=mode.replace("linear", "bilinear"))
    subject = _create_regular_subject(draw, group, fields, f"upsample(x, {factor}, {mode})", peer)
    subject.size = subject.size._replace(side=subject.size.side // factor)
    return subject


def _reduce_axes(x: torch.Tensor, mode: str, axes: tuple[int, ...]) -> torch.Tensor:
    return x.amax(axes) if mode == "max" else x.mean(axes)


def _draw_group_pool(mode: str, draw: Draw) -> Subject:
    group, order, fields = _draw_planar_group(draw)
    call = f"group_pool(x, {mode})"
    return _create_regular_subject(
        draw, group, fields, call, lambda x: _reduce_axes(x.unflatten(1, (-1, order)), mode, (2,))
    )


def _draw_global_pool(mode: str, draw: Draw) -> Subject:
    group, _, fields = _draw_planar_group(draw)
    return _create_regular_subject(
        draw, group, fields, f"global_pool(x, {mode})", lambda x: _reduce_axes(x, mode, (2, 3))
    )


class _ByField(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x.unflatten(1, (self.norm.num_features, -1))).flatten(1, 2)


def _draw_norm(name: str, kind: type[nn.Module], draw: Draw) -> Subject:
    group, _, fields = _draw_planar_group(draw)
    return _create_regular_subject(draw, group, fields, f"{name}(x)", _ByField(kind(fields, affine=True)))


def _draw_restrict(draw: Draw) -> Subject:
    def peer(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (-1, 2, 2)).transpose(2, 3).flatten(1, 3)

    return _create_regular_subject(draw, "p4", draw.width(8, 48), "restrict(x, p2)", peer)


def _draw_sample(draw: Draw) -> Subject:
    def peer(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (-1, 8))[:, :, :4].flatten(1, 2)

    return _create_regular_subject(draw, "p4m", draw.width(8, 32), "sample(x, p4)", peer)


def _draw_pointwise(name: str, draw: Draw) -> Subject:
    group, _, fields = _draw_planar_group(draw)
    return _create_regular_subject(draw, group, fields, f"{name}(x)", getattr(F, name))


MAKERS: dict[str, Maker] = {
    "conv": _draw_group_conv,
    "conv, lifting": _draw_lifting,
    "conv, 3D": _draw_cubic_conv,
    "conv, hexagonal": partial(_draw_hexagonal_conv, "regular"),
    "conv, hexagonal lifting": partial(_draw_hexagonal_conv, "trivial"),
    "conv_transpose": _draw_conv_transpose,
    **{f"upsample, {mode}": partial(_draw_upsample, mode) for mode in ("nearest", "linear")},
    **{
        f"{name}, {mode}": partial(make, mode)
        for name, make in (
            ("pool", _draw_pool),
            ("group_pool", _draw_group_pool),
            ("global_pool", _draw_global_pool),
        )
        for mode in ("max", "mean")
    },
    "batch_norm, grid": partial(_draw_norm, "batch_norm", nn.BatchNorm3d),
    "instance_norm, grid": partial(_draw_norm, "instance_norm", nn.InstanceNorm3d),
    "restrict": _draw_restrict,
    "sample": _draw_sample,
    **{name: partial(_draw_pointwise, name) for name in ("relu", "silu", "gelu", "elu", "tanh", "sigmoid")},
}
