"""The layers of modern image models, and two such models, beside torch's."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import gcomp
from bench.inputs import EXAMPLES
from bench.reference_models import vision
from bench.survey.subjects import Draw, Maker, Subject, create_layer_subject, create_sampler
from gcomp.symbolic.groups import lattice_group


def _draw_fields(draw: Draw, groups: int = 1) -> tuple[str, int, int]:
    """A group, its order and a number of fields that `groups` divides."""
    group = draw.choice(["p4", "p4m"])
    return group, lattice_group(group).order, -(-draw.width(8, 32) // groups) * groups


def _draw_blur_pool(draw: Draw) -> Subject:
    (group, order, fields), stride = _draw_fields(draw), draw.choice([1, 2, 2])
    line = torch.signal.windows.gaussian(5, std=0.66)
    kernel = (torch.outer(line, line) / line.sum() ** 2).repeat(order * fields, 1, 1, 1)
    peer = partial(F.conv2d, weight=kernel, stride=stride, padding=2, groups=len(kernel))
    return create_layer_subject(
        draw, group, f"x: grid of {fields} * regular", f"blur_pool(x, {stride})", peer
    )


def _draw_disk_mask(draw: Draw) -> Subject:
    @cache
    def get_mask(side: int, dtype: torch.dtype) -> torch.Tensor:
        squares = (torch.arange(side, dtype=dtype) - (side - 1) / 2).square()
        mask = ((squares[0] - squares[:, None] - squares).clamp(max=0) / 4).exp()
        return F.threshold(mask, 1e-17, 0)

    ports = f"x: grid of {draw.choice([1, 3, 32])} * trivial"
    return create_layer_subject(
        draw, "p4m", ports, "disk_mask(x)", lambda x: x * get_mask(x.shape[2], x.dtype)
    )


def _draw_group_norm(domain: str, draw: Draw) -> Subject:
    group, order, fields = _draw_fields(draw, groups := draw.choice([2, 4, 8]))
    ports, call = f"x: {domain} of {fields} * regular", f"group_norm(x, {groups})"
    return create_layer_subject(draw, group, ports, call, vision.Norm(fields, order, groups))


def _draw_drop_path(draw: Draw) -> Subject:
    group, _, fields = _draw_fields(draw)
    ports, peer = f"x: grid of {fields} * regular", partial(vision.drop_path, p=0.25)
    return create_layer_subject(draw, group, ports, "drop_path(x, 0.25)", peer, has_inference=False)


def _draw_attention(draw: Draw) -> Subject:
    group, _, fields = _draw_fields(draw, heads := draw.choice([1, 2, 4]))

    def peer(*grids: torch.Tensor) -> torch.Tensor:
        tokens = (vision.convert_to_tokens(grid).contiguous() for grid in grids)
        return vision.convert_to_grid(vision.attend(*tokens, heads), grids[0].shape[2:])

    ports = ", ".join(f"{name}: grid of {fields} * regular" for name in "qkv")
    subject = create_layer_subject(draw, group, ports, f"attention(q, k, v, {heads})", peer)
    subject.size = subject.size._replace(side=subject.size.side // 2)
    return subject


def _draw_film(draw: Draw) -> Subject:
    def peer(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(shift[..., None, None], x, 1 + scale[..., None, None])

    group, _, fields = _draw_fields(draw)
    ports = f"x: grid of {fields} * regular, scale: {fields} * regular, shift: {fields} * regular"
    return create_layer_subject(
        draw, group, ports, "x * (1 + broadcast(scale, x)) + broadcast(shift, x)", peer
    )


def create_model_subject(spec: str, name: str, draw: Draw, **constants: int) -> Subject:
    ours = getattr(gcomp.load(EXAMPLES / spec, **constants), name)()
    # Weights that start at zero would hide a difference between the two models.
    for weight in ours.parameters():
        weight.add_(0.02 * torch.randn_like(weight))
    peer = getattr(vision, name)(lattice_group("p4m").elements, **constants)
    shape = ", ".join([f"`{name}`", *(f"{constant}={value}" for constant, value in constants.items())])
    return Subject(shape, ours, peer, create_sampler(ours), draw.size(), is_model=True)


MAKERS: dict[str, Maker] = {
    "blur_pool": _draw_blur_pool,
    "disk_mask": _draw_disk_mask,
    "group_norm, grid": partial(_draw_group_norm, "grid"),
    "group_norm, rows": partial(_draw_group_norm, "edges"),
    "drop_path": _draw_drop_path,
    "attention": _draw_attention,
    "broadcast, FiLM": _draw_film,
    "vit_p4m.geq": partial(create_model_subject, "vit_p4m.geq", "ViT"),
    "diffusion.geq": partial(create_model_subject, "diffusion.geq", "Denoiser"),
}
