"""`pool`: the maximum or the mean over each window of a grid, or over a neighbourhood in the group."""

from typing import Literal

from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Extent, Kernel, PaddingOrSame
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.hexagons import pack_hexagon, unpack_hexagon
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.framework.windows import SlidingWindow, expand_per_axis, require_grid
from gcomp.program.ir import Value
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import regular
from gcomp.symbolic.stencils import IntTuple, Stencil, compute_tap_permutations

# The index of a tap, and that of an element of the point group
_Neighbour = tuple[int, int]


@layer("pool", aliases=("maxpool", "avgpool", "max_pool2d", "avg_pool2d", "PointwiseMaxPool"))
def pool(
    site: Site,
    x: Feature,
    mode: Literal["max", "mean"],
    size: Kernel,
    stride: Extent | None = None,
    padding: PaddingOrSame = 0,
    inexact: bool = False,
) -> Feature:
    grid, group = require_grid(site, x)
    if mode == "max":
        site.require_permutation(x, "max pooling", "pool by `mean`")
    if windows.is_offset_list(size):
        stencil, neighbours = _parse_neighbours(site, x, size)
        stride = expand_per_axis(site, grid, "stride", stride or 1)
        window = windows.create_padded_window(site, grid, stencil.size, stride, padding)
        return _pool_neighbours(site, x, mode, stencil, neighbours, window, inexact)
    size = expand_per_axis(site, grid, "size", size)
    stride = size if stride is None else expand_per_axis(site, grid, "stride", stride)
    window = windows.create_padded_window(site, grid, size, stride, padding)
    if any(2 * pad > side for pad, side in zip(window.after, size)):
        raise site.error("the padding may be at most half the size of the window", at="padding")
    windows.require_symmetric(site, group, "size", size, inexact)
    if grid.hexagonal:
        stencil = windows.create_stencil(site, grid, group, "size", size)
        neighbours = [(tap, 0) for tap in range(stencil.declared_count)]
        return _pool_neighbours(site, x, mode, stencil, neighbours, window, inexact)
    target = windows.slide(site, grid, group, window, inexact)

    def lower(emit: Emitter) -> Value:
        return emit.call("pool_windows", x, emit.get_shape(grid), mode, size, stride, window.after)

    return site.feature(x.type, target, lower, x, any_layout=True)


def _parse_neighbours(
    site: Site, x: Feature, entries: tuple[IntTuple, ...]
) -> tuple[Stencil, list[_Neighbour]]:
    """Each of `entries` is an offset, optionally followed by the index of a group element."""
    grid, group = require_grid(site, x)
    pairs = [(e[:-1], e[-1]) if len(e) == group.rank + 1 else (e, 0) for e in entries]
    offsets = tuple(dict.fromkeys(offset for offset, _ in pairs))
    stencil = windows.create_stencil(site, grid, group, "size", offsets)
    for _, element in pairs:
        if element not in range(group.order):
            reason = f"the elements of {group} are numbered 0 to {group.order - 1}, and {element} is none"
            raise site.error(reason, at="size")
    return stencil, [(offsets.index(offset), element) for offset, element in dict.fromkeys(pairs)]


def _pool_neighbours(
    site: Site,
    x: Feature,
    mode: str,
    stencil: Stencil,
    neighbours: list[_Neighbour],
    window: SlidingWindow,
    inexact: bool,
) -> Feature:
    grid, group = require_grid(site, x)
    rotates = stencil.rotates_with_group or any(element for _, element in neighbours)
    if rotates and any(rep != regular(group) for _, rep in x.type.summands):
        reason = f"this neighbourhood rotates with each element, which needs `regular` fields, not `{x.type}`"
        raise site.error(reason, f"list only offsets, and all that {group} maps them to", "size")
    target, array = windows.slide(site, grid, group, window, inexact), unpack_hexagon(site, x)
    reads = _list_reads(group, stencil, neighbours, group.order if rotates else 1)

    def lower(emit: Emitter) -> Value:
        shapes = emit.get_shape(require_grid(site, array)[0]), emit.get_shape(target)[1:]
        options = mode, reads, window.stride, window.after, grid.hexagonal
        return emit.call("pool_taps", array, *shapes, *options)

    return pack_hexagon(site, site.feature(x.type, target, lower, array, any_layout=not rotates))


def _list_reads(
    group: FiniteGroup, stencil: Stencil, neighbours: list[_Neighbour], component_count: int
) -> tuple[tuple[IntTuple, ...], ...]:
    """For the neighbour (d, h), component g reads component g h at the tap g d."""
    permutations = compute_tap_permutations(group, stencil)
    return tuple(
        tuple((int(group.products[g, h]), *stencil.taps[permutations[g, tap]]) for tap, h in neighbours)
        for g in range(component_count)
    )
