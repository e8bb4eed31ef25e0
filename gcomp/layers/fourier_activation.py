"""`fourier_activation`: a pointwise function of the signals whose Fourier coefficients are the fields."""

from functools import cache, partial
from math import lcm
from typing import Annotated

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.layers.framework.activations import FUNCTIONS, ActivationName
from gcomp.layers.framework.arguments import IntegerRange
from gcomp.layers.framework.frames import is_frame_type
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.fourier_activation import Band, lower_fourier_activation
from gcomp.lowering.layout import access_ir_mul, select_channels
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep, list_planar_elements
from gcomp.symbolic.quadrature import SPHERE_SAMPLE_COUNTS, create_circle_rule, derive_sphere_rule
from gcomp.symbolic.representations import as_finite
from gcomp.symbolic.types import FeatureType, Representation

SampleCount = Annotated[int, IntegerRange(1, SPHERE_SAMPLE_COUNTS[-1])]

# By default, a polynomial function of this degree is projected without aliasing.
_EXACT_POWER = 4
# The degree of each band and whether it is mirrored, with its summand's index and its first channel there
_Bands = tuple[tuple[int, bool, int, int], ...]


@layer("fourier_activation", aliases=("FourierPointwise", "FourierELU", "S2Activation"))
def fourier_activation(
    site: Site, x: Feature, function: ActivationName = "silu", samples: SampleCount | None = None
) -> Feature:
    if is_frame_type(site.group, x.type):
        reason = f"`{site.layer}` in an edge frame would depend on the arbitrary rotation about the edge"
        raise site.error(reason, "use `gate` there, or apply it after `from_edge_frame`")
    channel_count, bands = _list_bands(site, x.type)
    degree = max(degree for degree, *_ in bands)
    is_sphere = site.group.is_spatial and degree > 0
    sample_count = (_count_sphere_samples if is_sphere else _count_circle_samples)(site, degree, samples)
    site.arguments["samples"] = sample_count
    site.is_approximate = degree > 0 and not site.group.finite
    return site.map_rows(
        x.type, partial(_lower_activation, x.type, channel_count, bands, is_sphere, sample_count, function), x
    )


def _list_bands(site: Site, type: FeatureType) -> tuple[int, _Bands]:
    """Return the number of signals, and their bands. In the plane, a second set of channels is mirrored."""
    channel_count, bands = min(count for count, _ in type.summands), dict[tuple[int, bool], tuple[int, int]]()
    for index, (count, representation) in enumerate(type.summands):
        degree, is_mirrored = _get_degree(site, representation)
        can_mirror = representation.dim == 2 and (0, True) in bands
        keys = [(degree, is_mirrored), (degree, True)][: 1 + (can_mirror and count == 2 * channel_count)]
        if count != len(keys) * channel_count or keys[0] in bands:
            example = "(0e + 1o + 2e)" if site.group.is_spatial else "(trivial + frequency(1) + frequency(2))"
            reason = f"`{site.layer}` needs each irrep once, with equal multiplicities, not `{type}`"
            raise site.error(reason, f"have the layer before it make a type such as `16 * {example}`", "x")
        bands |= {key: (index, n * channel_count) for n, key in enumerate(keys)}
    return channel_count, tuple((*key, *position) for key, position in bands.items())


def _get_degree(site: Site, representation: Representation) -> tuple[int, bool]:
    """Return the degree or frequency, and whether reflections act with another sign than on the harmonics."""
    if isinstance(representation, Irrep):
        degree = representation.degree
        return degree, site.group.name == "O3" and representation.parity != (-1) ** degree
    if isinstance(representation, PlanarIrrep):
        return representation.frequency, representation.parity < 0
    finite = as_finite(representation)
    if finite.spec.kind == "frequency" or (finite.spec.kind == "vector" and finite.group.rank == 2):
        return finite.spec.argument or 1, False
    if finite.is_trivial or finite.spec.kind == "pseudoscalar":
        return 0, not finite.is_trivial
    fix = "write `silu(x)`" if finite.is_permutation else "use `gate`, on a layer that makes `gated(T)`"
    raise site.error(f"`{site.layer}` takes `trivial` and `frequency(k)`, not `{finite}`", fix, "x")


def _count_circle_samples(site: Site, frequency: int, samples: int | None) -> int:
    """Round up, so that the samples keep the symmetry of a finite group, or of a square grid."""
    if samples and samples <= 2 * frequency:
        reason = f"{samples} samples cannot resolve frequency {frequency}"
        raise site.error(reason, f"take at least {2 * frequency + 1}", "samples")
    elements = list_planar_elements(site.group.finite) if site.group.finite and frequency else ()
    has_grid = any(feature.domain.kind == "grid" for feature in site.builder.features)
    step = lcm(4 if has_grid else 2, *(angle.denominator for angle, _ in elements))
    return -(-(samples or (_EXACT_POWER + 1) * frequency + 1) // step) * step


def _count_sphere_samples(site: Site, degree: int, samples: int | None) -> int:
    exact_degrees = {count: 6 * level + 5 for level, count in enumerate(SPHERE_SAMPLE_COUNTS)}
    usable = [count for count, exact in exact_degrees.items() if exact >= 2 * degree]
    if not usable:
        reason = f"`{site.layer}` takes degrees up to {max(exact_degrees.values()) // 2}, not {degree}"
        raise site.error(reason, "use `gate`, on a layer that makes `gated(T)`", "x")
    if not samples:
        return next((n for n in usable if exact_degrees[n] >= (_EXACT_POWER + 1) * degree), usable[-1])
    if (count := next(n for n in SPHERE_SAMPLE_COUNTS if n >= samples)) not in usable:
        raise site.error(f"{samples} samples cannot resolve degree {degree}", f"take {usable[0]}", "samples")
    return count


@cache
def _lower_activation(
    type: FeatureType, channel_count: int, bands: _Bands, is_sphere: bool, sample_count: int, function: str
) -> RowwiseOp:
    located = [
        Band(
            degree, is_mirrored, select_channels(access_ir_mul(0, type, index), first, int(channel_count > 1))
        )
        for degree, is_mirrored, index, first in bands
    ]
    rule = derive_sphere_rule(sample_count) if is_sphere else create_circle_rule(sample_count)
    return lower_fourier_activation(type.dim, channel_count, located, rule, FUNCTIONS[function])
