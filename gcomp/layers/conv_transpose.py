"""`conv_transpose`: each pixel scatters through an equivariant filter onto a finer grid."""

from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Extent, Kernel, Padding, PaddingOrSame, Width
from gcomp.layers.framework.filters import apply_filter, create_filter
from gcomp.layers.framework.outputs import Init, Unreached, add_bias, apply_init
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.rings import Cutoff, Radii, Sigma
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.framework.windows import Boundary
from gcomp.symbolic.types import FeatureType


@layer("conv_transpose", aliases=("ConvTranspose2d", "R2ConvTransposed", "deconv", "transposed_conv"))
def conv_transpose(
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
    output_padding: Padding = 0,
    rings: Radii | None = None,
    sigma: Sigma | None = None,
    frequency_cutoff: Cutoff | None = None,
    init: Init = "normal",
) -> Feature:
    grid, group = windows.require_grid(site, x)
    windows.require_boundary(site, grid, boundary)
    filter = create_filter(site, x, T, kernel, groups, stride=stride, padding=0, dilation=dilation)
    is_same, stride = isinstance(padding, str), filter.stride
    padding = windows.resolve_padding(site, grid, padding, filter.extent, stride)
    extra = windows.expand_per_axis(site, grid, "output_padding", output_padding)
    hint = "" if grid.hexagonal else ": to double a side, use kernel 2, or kernel 4 with padding 1"
    fix = f"leave it out{hint}"
    windows.require_centred(site, grid, group, "output_padding", map(bool, extra), inexact, fix)
    for name, values in {"stride": stride, "padding": padding, "output_padding": extra}.items():
        windows.require_symmetric(site, group, name, values, inexact)
    # A side of n becomes one of `stride * n + growth`.
    growth = [e - s - 2 * p + more for e, s, p, more in zip(filter.extent, stride, padding, extra)]
    if is_same and any(growth):
        reason = (
            f"with `padding=same`, a kernel of {list(filter.extent)} cannot multiply the sides by the stride"
        )
        raise site.error(reason, "use a kernel that exceeds the stride by 0, 2, 4, ...", "padding")
    windows.require_sides(site, grid, (-g // s + 1 for g, s in zip(growth, stride)))
    sides = (side.then(s, g) for side, s, g in zip(grid.sides, stride, growth))
    target = windows.resize_grid(site, grid, sides)
    # The pixels outside the grid whose filters reach the result
    margin = tuple(max(0, (g + s + p - 1) // s) for g, s, p in zip(growth, stride, padding))
    site.wraps &= not any(growth) and (boundary == "circular" or not any(margin))
    if boundary != "zeros" and any(margin):
        x = windows.pad_grid(site, x, margin, boundary)
        padding = tuple(p + m * s for p, m, s in zip(padding, margin, stride))
    result = apply_filter(site, x, T, target, filter._replace(padding=padding, is_transposed=True), unreached)
    apply_init(site, init)
    return add_bias(site, result) if bias else result
