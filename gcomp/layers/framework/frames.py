"""Tracks the edge frame of each feature, so that no result depends on the rotation about the edge.

Under O3 and SO3, a `frequency(k)` field is expressed in the frame of an edge. Fields of degree 0 are the same
in all frames. Every feature is declared through `infer_frame`, which refuses a layer that it does not know.
"""

from collections.abc import Sequence

from gcomp.layers.framework.values import Feature, Group, LayerCall
from gcomp.support.diagnostics import SpecError
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.types import FeatureType

# These combine rows only through invariants. Any layer that uses `Site.map_rows` is accepted too.
_FRAME_LAYERS = {
    *("*", "linear", "gate", "concat", "tensor_product", "norm_activation", "dropout", "drop_path"),
    *("layer_norm", "batch_norm", "instance_norm", "group_norm"),
}
LEAVE_FRAME_FIX = "rotate it back with `from_edge_frame`, or make invariants with `norm`, `dot` or `select`"


def is_frame_type(group: Group, type: FeatureType) -> bool:
    return group.is_spatial and any(isinstance(rep, PlanarIrrep) for _, rep in type.summands)


def has_global_axes(type: FeatureType) -> bool:
    return any(isinstance(rep, Irrep) and rep.degree for _, rep in type.summands)


def refuse_frame_type(site: LayerCall, type: FeatureType, at: str = "") -> None:
    if is_frame_type(site.group, type):
        reason = f"`{site.layer}` cannot take `{type}` in an edge frame, whose rotation about the edge"
        raise SpecError(site.spans.get(at, site.span), f"{reason} is arbitrary", LEAVE_FRAME_FIX)


def infer_frame(
    site: LayerCall, type: FeatureType, inputs: Sequence[Feature], is_rowwise: bool
) -> Feature | None:
    """Return the frame of a result of `type`. A result of invariants alone has none: its orders are zero."""
    if not inputs and is_frame_type(site.group, type):
        reason = f"under {site.group.name}, `{type}` exists only in an edge frame"
        raise SpecError(site.span, reason, "declare a type such as `1o`, and rotate it with `to_edge_frame`")
    types = [*(x.type for x in inputs), type]
    if not any(is_frame_type(site.group, other) for other in types):
        return None
    if not (is_rowwise or site.layer in _FRAME_LAYERS):
        for other in types:
            refuse_frame_type(site, other)
    if global_type := next(filter(has_global_axes, types), None):
        reason = f"`{site.layer}` cannot mix an edge frame with `{global_type}`, which has the global axes"
        raise SpecError(site.span, reason, "rotate one of them with `to_edge_frame` or `from_edge_frame`")
    frames = list(dict.fromkeys(x.frame for x in inputs if x.frame))
    if len(frames) > 1:
        reason = f"`{site.layer}` cannot mix the frames of {describe_frames(*frames[:2])}"
        raise SpecError(site.span, reason, "name one vector, and pass it to each `to_edge_frame`")
    return frames[0] if frames else None


def describe_frames(first: Feature, second: Feature) -> str:
    return " and ".join(f"`{r.site.span.text}` (line {r.site.span.line})" for r in (first, second))
