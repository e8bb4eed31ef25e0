"""`harmonics`, `norm`, `bessel`, `gaussian` and `envelope`: from edge vectors to a convolution's inputs."""

from functools import cache, partial
from typing import Annotated

from gcomp.layers.framework.arguments import IntegerRange, Length
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import count_fields
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering import geometry
from gcomp.lowering.circular_harmonics import lower_circular_harmonics
from gcomp.program.ir import Value
from gcomp.support import limits
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.types import FeatureType

Power = Annotated[int, IntegerRange(1, 64)]

_lower_harmonics = cache(geometry.lower_harmonics)


@layer("harmonics", aliases=("spherical_harmonics", "sh"))
def harmonics(site: Site, r: Feature, lmax: Annotated[int, IntegerRange(0, limits.DEGREE)]) -> Feature:
    if site.group.is_planar:
        return _declare_circular_harmonics(site, r, lmax)
    site.require_o3()
    (fields, irrep), *others = r.type.summands
    if others or fields != 1 or not isinstance(irrep, Irrep) or irrep.degree != 1:
        raise site.error(f"`harmonics` needs one vector (`1o`), not `{r.type}`", at="r")
    type = FeatureType.of((1, Irrep(degree, irrep.parity**degree)) for degree in range(lmax + 1))
    return site.map_rows(type, partial(_lower_harmonics, lmax), r)


def _declare_circular_harmonics(site: Site, r: Feature, lmax: int) -> Feature:
    if r.type.summands != ((1, PlanarIrrep(site.group.name, 1)),):
        raise site.error(f"`harmonics` needs one `vector`, not `{r.type}`", at="r")
    type = FeatureType.of((1, PlanarIrrep(site.group.name, k)) for k in range(lmax + 1))
    return site.map_rows(type, partial(lower_circular_harmonics, lmax), r)


@layer("norm", aliases=("length", "NormPool"))
def norm(site: Site, x: Feature) -> Feature:
    return site.map_rows(site.group.invariants(count_fields(x.type)), partial(geometry.lower_norm, x.type), x)


@layer("bessel", aliases=("BesselBasis", "soft_one_hot_linspace", "radial_basis"))
def bessel(
    site: Site,
    d: Feature,
    n: Annotated[int, IntegerRange(1, limits.BASIS)],
    cutoff: Length,
    p: Power = 6,
    trainable: bool = False,
) -> Feature:
    _require_length(site, d)
    if not trainable:
        return site.map_rows(site.group.invariants(n), partial(geometry.lower_bessel, n, cutoff, p), d)
    offsets = site.weight("frequency_offset", n, deviation=0)

    def lower(emit: Emitter) -> Value:
        return emit.map(geometry.lower_trainable_bessel(n, cutoff, p), d, offsets)

    return site.feature(site.group.invariants(n), d.domain, lower, d)


@layer("gaussian", aliases=("GaussianSmearing", "GaussianBasis", "rbf"))
def gaussian(
    site: Site,
    d: Feature,
    n: Annotated[int, IntegerRange(2, limits.BASIS)],
    cutoff: Length,
    width: Length = 1.0,
) -> Feature:
    _require_length(site, d)
    return site.map_rows(site.group.invariants(n), partial(geometry.lower_gaussian, n, cutoff, width), d)


@layer("envelope", aliases=("PolynomialCutoff", "cutoff"))
def envelope(site: Site, d: Feature, cutoff: Length, p: Power = 6) -> Feature:
    _require_length(site, d)
    return site.map_rows(d.type, partial(geometry.lower_envelope, cutoff, p), d)


def _require_length(site: Site, d: Feature) -> None:
    if d.type != site.group.invariants(1):
        reason = f"`{site.layer}` needs one length (`{site.group.trivial}`), not `{d.type}`"
        raise site.error(reason, "take the length of a vector with `norm`", "d")
