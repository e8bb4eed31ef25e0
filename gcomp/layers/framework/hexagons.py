"""Conversion between a packed hexagonal grid, with rows for its cells only, and its bounding square.

Most layers see only the packed rows. Pooling, upsampling, arguments and results use the square.
"""

from dataclasses import replace

from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Grid


def get_packed_grid(site: Site, array: Grid) -> Grid:
    return replace(array, hexagonal=site.builder.group.is_hexagonal)


def unpack_hexagon(site: Site, x: Feature) -> Feature:
    """Pad a packed hexagon to its square with zeros. Any other feature is returned unchanged."""
    if not (isinstance(x.domain, Grid) and x.domain.hexagonal):
        return x
    square = x.domain.array
    return _convert_grid(site, x, square, "unpack_hexagon", square)


def pack_hexagon(site: Site, x: Feature) -> Feature:
    """Drop the cells outside the hexagon, if the spec's grids are hexagonal."""
    square = x.domain
    if not isinstance(square, Grid) or (cells := get_packed_grid(site, square)) == square:
        return x
    return _convert_grid(site, x, cells, "pack_hexagon", square)


def _convert_grid(site: Site, x: Feature, target: Grid, function: str, square: Grid) -> Feature:
    return site.feature(
        x.type, target, lambda emit: emit.call(function, x, emit.get_shape(square)), x, any_layout=True
    )
