"""`conv`: the cross-correlation with any equivariant filter."""

from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Extent, Kernel, Origin, PaddingOrSame, Width
from gcomp.layers.framework.filters import apply_filter, create_filter
from gcomp.layers.framework.outputs import Init, Unreached, add_bias, apply_init
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.rings import Cutoff, Radii, Sigma
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.framework.windows import Boundary
from gcomp.symbolic.types import FeatureType


@layer("conv", aliases=("conv2d", "conv3d", "convolution", "R2Conv", "R3Conv", "gconv", "group_conv", "lift"))
def conv(
    site: Site,
    x: Feature,
    T: FeatureType,
    kernel: Kernel,
    stride: Extent = 1,
    padding: PaddingOrSame = 0,
    dilation: Extent = 1,
    boundary: Boundary = "zeros",
    bias: bool = True,
    inexact: bool = False,
    unreached: Unreached = "error",
    groups: Width = 1,
    origin: Origin | None = None,
    init: Init = "normal",
    rings: Radii | None = None,
    sigma: Sigma | None = None,
    frequency_cutoff: Cutoff | None = None,
) -> Feature:
    grid, group = windows.require_grid(site, x)
    windows.require_boundary(site, grid, boundary)
    filter = create_filter(site, x, T, kernel, groups, stride=stride, padding=0, dilation=dilation)
    before = after = windows.resolve_padding(site, grid, padding, filter.extent, filter.stride)
    if origin is not None:
        starts = windows.expand_per_axis(site, grid, "origin", origin)
        first_taps = zip(starts, filter.stencil.corner, filter.dilation)
        before = tuple(-(start + corner * step) for start, corner, step in first_taps)
    window = windows.SlidingWindow(filter.extent, filter.stride, before, after)
    target = windows.slide(site, grid, group, window, inexact)
    margin = tuple(map(max, before, after))
    site.wraps &= boundary == "circular" or not any(margin)
    if boundary != "zeros" and any(margin):
        x, before = windows.pad_grid(site, x, margin, boundary), tuple(b - m for b, m in zip(before, margin))
    result = apply_filter(site, x, T, target, filter._replace(padding=before), unreached)
    apply_init(site, init)
    return add_bias(site, result) if bias else result
