"""Symmetry checks for sliding windows: their sample positions must be as symmetric as the grid."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gcomp.algebra.sampling import SizeConstraint, SizeExpression, describe_violation, get_axis_names
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Grid
from gcomp.lowering import indexed
from gcomp.program.ir import IndexType, Value
from gcomp.support import limits
from gcomp.symbolic.groups import FiniteGroup, GroupError
from gcomp.symbolic.steerable import keeps_grid
from gcomp.symbolic.stencils import IntTuple, Stencil, create_box_stencil, create_listed_stencil

Boundary = Literal["zeros", "circular", "reflect", "replicate"]


class SlidingWindow(NamedTuple):
    """One entry for each axis. The first window starts `before` pixels ahead of the grid, and the last may
    end `after` pixels past it."""

    extent: IntTuple
    stride: IntTuple
    before: IntTuple
    after: IntTuple


def require_grid(site: Site, x: Feature) -> tuple[Grid, FiniteGroup]:
    """Return the grid, and the elements of the group that map it to itself."""
    site.require_kind(x, "grid", "x")
    site.require_global_axes()
    assert isinstance(x.domain, Grid)
    return x.domain, site.group.lattice


def expand_per_axis(site: Site, grid: Grid, name: str, value: int | IntTuple) -> IntTuple:
    rank = len(grid.sides)
    if isinstance(value, tuple) and len(value) != rank:
        raise site.error(f"`{name}` should be one number or a list of {rank}, not of {len(value)}", at=name)
    if isinstance(value, tuple) and grid.hexagonal and len(set(value)) > 1:
        raise site.error(f"a hexagon needs the same `{name}` on both axes, not {list(value)}", at=name)
    return value if isinstance(value, tuple) else (value,) * rank


def resolve_padding(
    site: Site, grid: Grid, padding: int | IntTuple | str, extent: IntTuple, stride: IntTuple
) -> IntTuple:
    """Return the padding of each axis. `same` is the smallest with which `stride` alone scales a side."""
    if not isinstance(padding, str):
        return expand_per_axis(site, grid, "padding", padding)
    for size, step in zip(extent, stride):
        if (size - step) % 2 and step == 1:
            reason = f"`padding=same` cannot pad both ends equally for a window of size {size} and stride 1"
            raise site.error(reason, f"use a window of size {size - 1} or {size + 1}", "padding")
    padding = tuple(max(0, (size - step + 1) // 2) for size, step in zip(extent, stride))
    # The schema of a checkpoint records the numbers, so that both spellings load it.
    site.arguments["padding"] = padding
    return padding


def create_padded_window(
    site: Site, grid: Grid, extent: IntTuple, stride: IntTuple, padding: int | IntTuple | str
) -> SlidingWindow:
    """Return the window of a pooling layer, whose padding is not cyclic."""
    padding = resolve_padding(site, grid, padding, extent, stride)
    site.wraps &= not any(padding)
    return SlidingWindow(extent, stride, padding, padding)


def is_offset_list(kernel: object) -> bool:
    return isinstance(kernel, tuple) and any(isinstance(item, tuple) for item in kernel)


def create_stencil(site: Site, grid: Grid, group: FiniteGroup, name: str, kernel: object) -> Stencil:
    """Return the stencil for `kernel`, which gives the sides of a box or a list of offsets."""
    assert isinstance(kernel, int | tuple)
    if isinstance(kernel, tuple) and is_offset_list(kernel):
        if site.builder.group.is_steerable:
            raise site.error(f"under a steerable group, `{name}` cannot list offsets", "use one number", name)
        _require_offsets(site, name, kernel, group.rank)
        stencil = create_listed_stencil(group, kernel, grid.hexagonal)
    else:
        stencil = _create_box(site, grid, group, name, expand_per_axis(site, grid, name, kernel))
    _require_tap_limit(site, name, len(stencil.taps))
    return stencil


def _require_offsets(site: Site, name: str, offsets: tuple[IntTuple, ...], rank: int) -> None:
    _require_tap_limit(site, name, len(offsets))
    for index, offset in enumerate(offsets):
        if len(offset) != rank or max(map(abs, offset)) > limits.WINDOW:
            expected = f"{rank} numbers from {-limits.WINDOW} to {limits.WINDOW}"
            raise site.error(f"an offset should be {expected}, not {list(offset)}", at=name)
        if offset in offsets[:index]:
            raise site.error(f"the offset {list(offset)} is listed twice", at=name)


def _create_box(site: Site, grid: Grid, group: FiniteGroup, name: str, size: IntTuple) -> Stencil:
    _require_tap_limit(site, name, prod(size))
    if grid.hexagonal and size[0] % 2 == 0:
        fix = f"use {size[0] - 1} or {size[0] + 1}"
        raise site.error(f"a hexagon of `{name}` {size[0]} has no cell at its centre", fix, name)
    try:
        return create_box_stencil(group, size, grid.hexagonal)
    except GroupError:
        reason = f"{group} does not preserve a {name} of {list(size)}, so it rotates with the filter"
        fix = "make its sides all odd or all even"
        raise site.error(f"{reason}, and then misses the pixels", fix, name) from None


def _require_tap_limit(site: Site, name: str, taps: int) -> None:
    if taps > limits.TAPS:
        raise site.error(f"`{name}` may have at most {limits.TAPS:,} taps, and has {taps:,}", at=name)


def require_symmetric(
    site: Site, group: FiniteGroup, name: str, values: IntTuple, inexact: bool | None
) -> None:
    """Axes that the group exchanges need equal `values`. `inexact` is None if it does not apply."""
    if len(set(values)) > 1 and site.builder.group.is_steerable and not keeps_grid(site.group.abstract):
        reason = f"{site.group.name} rotates between the axes, so `{name}` {list(values)} breaks the symmetry"
        raise site.error(reason, "use one number for all axes", name)
    if len(set(values)) > 1:
        broken = (np.abs(group.matrices) @ values != values).any(axis=1)
        reason = f"{group} exchanges the axes, so `{name}` {list(values)} breaks the symmetry"
        _break_symmetry(site, _find_indices(broken), inexact, reason, "use one number for all axes", name)


def require_centred(
    site: Site, grid: Grid, group: FiniteGroup, name: str, is_shifted: Iterable[bool], inexact: bool, fix: str
) -> None:
    """`is_shifted` says for each axis whether the argument `name` puts the samples off centre."""
    for axis in np.flatnonzero(list(is_shifted)).tolist():
        reason = f"`{name}` moves the samples of `{site.layer}` off centre, which breaks the symmetry"
        if grid.hexagonal:
            raise site.error(reason, fix, name)
        _break_symmetry(site, _find_reversing_elements(group, axis), inexact, reason, fix, name)


def _break_symmetry(
    site: Site, broken: frozenset[int], inexact: bool | None, reason: str, fix: str, at: str
) -> None:
    if broken and not inexact:
        raise site.error(reason, fix + ("" if inexact is None else ", or allow it with `inexact=true`"), at)
    site.broken |= broken


def _find_reversing_elements(group: FiniteGroup, axis: int) -> frozenset[int]:
    return _find_indices((group.matrices[:, :, axis] < 0).any(axis=1))


def _find_indices(elements: ArrayLike) -> frozenset[int]:
    return frozenset(np.flatnonzero(elements).tolist())


def slide(site: Site, grid: Grid, group: FiniteGroup, sliding: SlidingWindow, inexact: bool) -> Grid:
    """Return the array of the result. Sizes that are not declared are checked at run time."""
    argument = _find_extent_argument(site, sliding.extent)
    require_symmetric(site, group, "stride", sliding.stride, inexact)
    require_symmetric(site, group, "padding", sliding.after, inexact)
    require_symmetric(site, group, "origin", sliding.before, inexact)
    is_shifted = (not 0 <= after - before < stride for _, stride, before, after in zip(*sliding))
    require_centred(site, grid, group, "origin", is_shifted, inexact, "leave it out")
    sides = []
    for axis, (side, extent, stride, before, after) in enumerate(zip(grid.sides, *sliding)):
        reach, slack = extent - before - after, after - before
        reversing = _find_reversing_elements(group, axis)
        centred = stride > 1 and (grid.hexagonal or (bool(reversing) and not inexact))
        layer, min_length = ".".join(site.path), max(reach, 1)
        window = SizeConstraint(layer, side, reach, stride, min_length, centred, slack, grid.hexagonal)
        _require_fit(site, grid, axis, window._replace(extent=extent, extent_argument=argument))
        may_miss = not grid.declared or window.get_remainder(grid.declared[axis]) != slack
        if stride > 1 and not centred and may_miss:
            site.broken |= reversing
        site.wraps &= reach == stride
        sides.append(side.then(1, stride - reach, stride))
    return resize_grid(site, grid, sides)


def _find_extent_argument(site: Site, extent: IntTuple) -> str:
    """Return the name of the argument that equals `extent`. With a dilation or offsets, there is none."""
    name = "kernel" if "kernel" in site.arguments else "size"
    return name if site.arguments.get(name, extent) in (extent, extent[0]) else ""


def resize_grid(site: Site, grid: Grid, sides: Iterable[SizeExpression]) -> Grid:
    """Return the array of `grid` with these `sides`."""
    array = replace(grid, sides=tuple(sides), hexagonal=False)
    if max(max(side.divisor, side.scale) for side in array.sides) > limits.GRID:
        raise site.error(f"the strides up to here multiply to more than {limits.GRID:,}")
    return array


def require_sides(site: Site, grid: Grid, min_lengths: Iterable[int]) -> None:
    for axis, (side, length) in enumerate(zip(grid.sides, min_lengths)):
        if length > 1:
            _require_fit(site, grid, axis, SizeConstraint(".".join(site.path), side, 1, 1, length, False))


def require_boundary(site: Site, grid: Grid, boundary: str) -> None:
    if grid.hexagonal and boundary != "zeros":
        raise site.error(f"a hexagonal grid has no `{boundary}` boundary", "use `zeros`", "boundary")


def pad_grid(site: Site, x: Feature, padding: IntTuple, boundary: str) -> Feature:
    grid, _ = require_grid(site, x)
    require_sides(site, grid, ({"reflect": pad + 1, "circular": pad}.get(boundary, 1) for pad in padding))
    larger = resize_grid(site, grid, (side.then(1, 2 * pad) for side, pad in zip(grid.sides, padding)))

    def lower(emit: Emitter) -> Value:
        arguments = emit.get_shape(grid), padding, boundary
        if boundary == "zeros":
            return emit.call("pad", x, *arguments)
        # A gather takes one pass each way. For the gradient of `pad`, torch copies the grid for each end.
        type = IndexType(emit.get_type(larger, 0).shape[0], emit.get_symbol(grid))
        sources = emit.query("index_padding", emit.reference, *arguments, type=type, name="sources")
        return emit.map(indexed.lower_gather(x.type.dim), x, indices=[sources])

    return site.feature(x.type, larger, lower, x, any_layout=True)


def _require_fit(site: Site, grid: Grid, axis: int, window: SizeConstraint) -> None:
    windows = site.builder.windows.setdefault((grid.origin, axis), [])
    if all(window[1:] != other[1:] for other in windows):
        windows.append(window)
    if grid.declared and not window.fits(grid.declared[axis]):
        axis_name = get_axis_names(len(grid.sides))[axis]
        windows = windows + site.builder.list_all_windows().get((grid.origin, axis), [])[len(windows) :]
        raise site.error(*describe_violation(windows, grid.declared[axis], axis_name, grid.origin))
