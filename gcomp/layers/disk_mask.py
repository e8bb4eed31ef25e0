"""`disk_mask`: attenuates the pixels that a rotation about the centre would move out of the grid."""

from typing import Annotated

from gcomp.layers.framework.arguments import HalfOpenRange, Length
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.hexagons import pack_hexagon, unpack_hexagon
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.framework.windows import require_grid
from gcomp.program.ir import Value


@layer("disk_mask", aliases=("MaskModule", "mask", "circular_mask"))
def disk_mask(
    site: Site, x: Feature, margin: Annotated[float, HalfOpenRange(100)] = 0.0, sigma: Length = 2.0
) -> Feature:
    (grid, _), array = require_grid(site, x), unpack_hexagon(site, x)
    site.depends_on_position = True

    def lower(emit: Emitter) -> Value:
        return emit.call("mask_disk", array, emit.get_shape(grid.array), margin, sigma, grid.hexagonal)

    return pack_hexagon(site, site.feature(x.type, grid.array, lower, array, any_layout=True))
