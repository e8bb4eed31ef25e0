"""Edge frames, the planar groups and `fourier_activation`, beside plain torch."""

from functools import partial

import torch
import torch.nn.functional as F
from e3nn import o3

from bench.reference_models import fields, frames
from bench.survey.examples import build_package
from bench.survey.subjects import Draw, Maker, OnEdgeIndex, Subject, create_layer_subject, create_sampler
from gcomp.symbolic.quadrature import derive_sphere_rule


def _draw_frame_layer(is_entering: bool, draw: Draw) -> Subject:
    """Only invariants can leave a frame: the result is order 0, or is made from it."""
    irreps = draw.irreps(channels=draw.width(8, 64))
    rotation, axial = frames.Frames(irreps.lmax, 0), f"{irreps.num_irreps}x0e"

    def enter_frame(x: torch.Tensor, r: torch.Tensor) -> torch.Tensor:
        components = torch.cat([part.mT for part in fields.split_summands(x, irreps)], 1)
        return (rotation(r) @ components).flatten(1)

    def leave_frame(x: torch.Tensor, r: torch.Tensor) -> torch.Tensor:
        degrees = rotation.from_frame(rotation(r), [x]).split([ir.dim for _, ir in irreps], 1)
        return fields.join_summands(part.mT for part in degrees)

    if is_entering:
        return create_layer_subject(
            draw, "O3", f"x: edges of {irreps}, r: edges of 1o", "to_edge_frame(x, r, 0)", enter_frame
        )
    return create_layer_subject(
        draw, "O3", f"x: edges of {axial}, r: edges of 1o", f"from_edge_frame(x, r, {irreps})", leave_frame
    )


def _activate_samples(
    x: torch.Tensor, dims: list[int], harmonics: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`harmonics` is `[samples, components]`, and `weights` has a sum of 1."""
    channel_count, scale = x.shape[1] // sum(dims), sum(dims) ** 0.5
    parts = x.split([channel_count * dim for dim in dims], 1)
    coefficients = torch.cat([part.unflatten(1, (channel_count, -1)) for part in parts], 2)
    result = F.silu(coefficients @ (harmonics.T / scale)) @ (scale * weights[:, None] * harmonics)
    return fields.join_summands(result.split(dims, 2))


def _draw_circle_activation(draw: Draw) -> Subject:
    frequencies, sample_count = range(1, draw.randint(2, 4) + 1), draw.choice([16, 24])
    angles = torch.arange(sample_count) * 2 * torch.pi / sample_count
    waves = [2**0.5 * f(k * angles) for k in frequencies for f in (torch.cos, torch.sin)]
    harmonics, weights = (
        torch.stack([torch.ones_like(angles), *waves], 1),
        torch.full_like(angles, 1 / sample_count),
    )
    peer = partial(_activate_samples, dims=[1] + [2] * len(frequencies), harmonics=harmonics, weights=weights)
    type = f"{draw.width(8, 64)} * (trivial + {' + '.join(f'frequency({k})' for k in frequencies)})"
    return create_layer_subject(
        draw, "SO2", f"x: edges of {type}", f"fourier_activation(x, silu, {sample_count})", peer
    )


def _draw_sphere_activation(draw: Draw) -> Subject:
    irreps = draw.irreps(channels=draw.width(8, 64))
    sample_count = 12 * irreps.lmax**2 + 2
    octant, octant_weights = map(torch.tensor, derive_sphere_rule(sample_count))
    images = (octant[:, None] * torch.cartesian_prod(*[torch.tensor([1, -1])] * 3)).flatten(0, 1) + 0.0
    points, indices = images.unique(dim=0, return_inverse=True)
    weights = points.new_empty(len(points)).index_put((indices,), octant_weights.repeat_interleave(8))
    harmonics = o3.spherical_harmonics(list(range(irreps.lmax + 1)), points, False, "component")
    harmonics, weights = (x.to(torch.get_default_dtype()) for x in (harmonics, weights))
    peer = partial(_activate_samples, dims=[ir.dim for _, ir in irreps], harmonics=harmonics, weights=weights)
    return create_layer_subject(
        draw, "O3", f"x: nodes of {irreps}", f"fourier_activation(x, silu, {sample_count})", peer
    )


def _draw_example(spec: str, reference: type[frames.FramePotential], draw: Draw) -> Subject:
    channels, size = draw.width(8, 32), draw.size()
    ours = build_package(spec, channels=channels).Potential()
    size = size._replace(nodes=size.nodes // 3, edges=size.edges // 3)
    peer = OnEdgeIndex(reference(ours, channels))
    return Subject(f"`Potential`, channels={channels}", ours, peer, create_sampler(ours), size, is_model=True)


MAKERS: dict[str, Maker] = {
    "to_edge_frame": partial(_draw_frame_layer, True),
    "from_edge_frame": partial(_draw_frame_layer, False),
    "fourier_activation, circle": _draw_circle_activation,
    "fourier_activation, sphere": _draw_sphere_activation,
    "esen.geq": partial(_draw_example, "esen.geq", frames.ESEN),
    "equiformer.geq": partial(_draw_example, "equiformer.geq", frames.Equiformer),
}
