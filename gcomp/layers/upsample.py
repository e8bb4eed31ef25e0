"""`upsample`: a finer grid, by repeating or by interpolating."""

from typing import Literal

from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Extent
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.hexagons import pack_hexagon, unpack_hexagon
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.framework.windows import Boundary, require_grid, resize_grid
from gcomp.program.ir import Value


@layer("upsample", aliases=("interpolate", "R2Upsampling"))
def upsample(
    site: Site,
    x: Feature,
    factor: Extent = 2,
    mode: Literal["nearest", "linear"] = "nearest",
    boundary: Boundary = "replicate",
    inexact: bool = False,
) -> Feature:
    grid, group = require_grid(site, x)
    factors = windows.expand_per_axis(site, grid, "factor", factor)
    windows.require_symmetric(site, group, "factor", factors, inexact)
    if grid.hexagonal:
        if mode == "nearest":
            fix = "interpolate with `mode=linear`"
            raise site.error("a new cell of a hexagonal grid may have several nearest ones", fix, "mode")
        return _upsample_hexagon(site, unpack_hexagon(site, x), factors[0])
    target = resize_grid(site, grid, (side.then(n, 0) for side, n in zip(grid.sides, factors)))
    if mode == "linear":
        site.wraps = boundary == "circular"
    # torch's own boundary is `replicate`.
    is_padded = mode == "linear" and boundary != "replicate"
    x = windows.pad_grid(site, x, (1,) * len(factors), boundary) if is_padded else x

    def lower(emit: Emitter) -> Value:
        return emit.call("upsample", x, emit.get_shape(require_grid(site, x)[0]), factors, mode, is_padded)

    return site.feature(x.type, target, lower, x, any_layout=True)


def _upsample_hexagon(site: Site, x: Feature, factor: int) -> Feature:
    """Interpolate on the triangular mesh. Corners stay corners, so nothing outside the hexagon is read."""
    square, _ = require_grid(site, x)
    target = resize_grid(site, square, (side.then(factor, 1 - factor) for side in square.sides))

    def lower(emit: Emitter) -> Value:
        return emit.call("upsample_triangles", x, emit.get_shape(square), factor)

    return pack_hexagon(site, site.feature(x.type, target, lower, x, any_layout=True))
