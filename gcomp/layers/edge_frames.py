"""`to_edge_frame`, `from_edge_frame` and `edge_type`: features with the edge as polar axis."""

from functools import cache
from typing import Annotated

from gcomp.layers.framework.arguments import IntegerRange
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.frames import describe_frames, has_global_axes, is_frame_type
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site, check_type_limits
from gcomp.layers.framework.values import Feature
from gcomp.lowering import edge_frames as lowering
from gcomp.program.ir import Value
from gcomp.support import limits
from gcomp.symbolic.edge_frames import list_frame_summands
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.types import FeatureType

Order = Annotated[int, IntegerRange(0, limits.DEGREE)]

_lower_to_edge_frame = cache(lowering.lower_to_edge_frame)
_lower_from_edge_frame = cache(lowering.lower_from_edge_frame)


@layer("edge_type")
def edge_type(site: Site, T: FeatureType, mmax: Order = limits.DEGREE) -> FeatureType:
    if not site.group.is_spatial:
        raise site.error(f"`{site.layer}` needs the group O3 or SO3, not {site.group.name}")
    if is_frame_type(site.group, T):
        reason = f"`{site.layer}` needs irreps of {site.group.name}, but `{T}` is already in an edge frame"
        fix = "name the type that the result has in the global axes" if "T" in site.arguments else ""
        raise site.error(reason, fix or "rotate it back with `from_edge_frame` first", "T")
    stabilizer = "O2" if site.group.name == "O3" else "SO2"
    type = FeatureType.of(
        (count, PlanarIrrep(stabilizer, frequency) if frequency else Irrep(0, -1 if is_sign else 1))
        for count, frequency, is_sign in list_frame_summands(T, mmax, stabilizer == "O2")
    )
    return check_type_limits(type, site.span)


@layer("to_edge_frame", aliases=("rotate", "wigner", "SO3_Rotation"))
def to_edge_frame(site: Site, x: Feature, r: Feature, mmax: Order = limits.DEGREE) -> Feature:
    type = edge_type(site, x.type, mmax)
    _require_axis(site, x, r)

    def lower(emit: Emitter) -> Value:
        rotation = emit.map(lowering.lower_edge_rotation(x.type, mmax), r, name="rotation")
        return emit.map(_lower_to_edge_frame(x.type, mmax, site.group.name == "O3"), x, rotation)

    return site.feature(type, x.domain, lower, x, r, frame=r)


@layer("from_edge_frame", aliases=("rotate_inv", "wigner_inv"))
def from_edge_frame(site: Site, y: Feature, r: Feature, T: FeatureType) -> Feature:
    mmax = max((rep.frequency for _, rep in y.type.summands if isinstance(rep, PlanarIrrep)), default=0)
    expected = edge_type(site, T, mmax)
    _require_axis(site, y, r)
    if has_global_axes(y.type):
        raise site.error(f"`{y.type}` is in no edge frame", "rotate it with `to_edge_frame` first", "y")
    if y.frame and y.frame is not r:
        reason = f"`{site.layer}` cannot mix the frames of {describe_frames(y.frame, r)}"
        raise site.error(reason, "name one vector, and pass it to `to_edge_frame` too", "r")
    if y.type != expected:
        reason = f"`{site.layer}` needs `{expected}` to make `{T}`, not `{y.type}`"
        raise site.error(reason, f"have the layer before it make `edge_type(T, {mmax})`", "T")

    def lower(emit: Emitter) -> Value:
        rotation = emit.map(lowering.lower_edge_rotation(T, mmax), r, name="rotation")
        return emit.map(_lower_from_edge_frame(T, mmax, site.group.name == "O3"), y, rotation)

    return site.feature(T, y.domain, lower, y, r, frame=r)


def _require_axis(site: Site, x: Feature, r: Feature) -> None:
    """Under O3 a pseudovector would have another stabiliser, which holds the inversion."""
    vector = FeatureType.of([(1, Irrep(1, -1 if site.group.name == "O3" else 1))])
    if r.type != vector:
        reason = f"`{site.layer}` needs one vector (`{vector}`) as `r`, not `{r.type}`"
        raise site.error(reason, "pass the vector of each edge", "r")
    if (x.domain.kind, r.domain.kind) == ("nodes", "edges"):
        reason = f"`{site.layer}` needs a feature on edges, as `r` is, not `{x}`"
        raise site.error(reason, "move it there with `sender` or `receiver`")
    site.require_one_domain(x, r)
