"""Shared by `conv` and `conv_transpose`: one convolution for each pair of blocks that has filters."""

from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, groupby, product
from math import sqrt
from typing import NamedTuple

import numpy as np

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework import windows
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import lower_assembly
from gcomp.layers.framework.hexagons import get_packed_grid
from gcomp.layers.framework.outputs import Unreached, require_reached
from gcomp.layers.framework.rings import read_rings
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Grid
from gcomp.lowering.convolution import (
    compute_filter_variance,
    count_filters,
    lower_convolution,
    transpose_convolution,
)
from gcomp.lowering.operations import create_op
from gcomp.lowering.steerable import lower_steerable_convolution
from gcomp.program.ir import Value
from gcomp.support import limits
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import regular
from gcomp.symbolic.rings import Rings
from gcomp.symbolic.steerable import SteerableGroup, derive_steerable_basis
from gcomp.symbolic.stencils import IntTuple, Stencil
from gcomp.symbolic.types import FeatureType, Representation, Summand


class Block(NamedTuple):
    """Consecutive summands of one multiplicity. In `ir_mul` they are fields of their direct sum."""

    multiplicity: int
    representations: tuple[Representation, ...]

    @property
    def dim(self) -> int:
        return self.multiplicity * sum(rep.dim for rep in self.representations)


class FilterConfig(NamedTuple):
    """`group` maps the grid to itself. A steerable filter has the whole group and its rings as `steering`."""

    group: FiniteGroup
    stencil: Stencil
    stride: IntTuple
    padding: IntTuple
    dilation: IntTuple
    groups: int
    is_transposed: bool = False
    steering: tuple[SteerableGroup, Rings] | None = None

    @property
    def extent(self) -> IntTuple:
        return tuple((size - 1) * step + 1 for size, step in zip(self.stencil.size, self.dilation))


def create_filter(
    site: Site, x: Feature, T: FeatureType, kernel: object, groups: int, **sampling: int | IntTuple
) -> FilterConfig:
    """Validate the filter's arguments. `sampling` holds the stride, the padding and the dilation."""
    grid, group = windows.require_grid(site, x)
    by_axis = {name: windows.expand_per_axis(site, grid, name, value) for name, value in sampling.items()}
    rings = read_rings(site, grid)
    stencil = windows.create_stencil(site, grid, group, "kernel", kernel)
    windows.require_symmetric(site, group, "dilation", by_axis["dilation"], None)
    if stencil.rotates_with_group and any(rep != regular(group) for _, rep in T.summands):
        is_list = windows.is_offset_list(kernel)
        description = "this list of offsets" if is_list else f"a kernel of {np.array(kernel).tolist()}"
        reason = f"{group} does not preserve {description}, so it rotates with the filter"
        fix = "list every offset that the group maps them to" if is_list else "use a square kernel"
        raise site.error(f"{reason}, which needs `regular` outputs, not `{T}`", fix, "kernel")
    site.require_equal_groups(FeatureType(x.type.summands + T.summands), groups, "groups")
    widest = [max(rep.dim for _, rep in type.summands) for type in (x.type, T)]
    if len(stencil.taps) * widest[0] * widest[1] > limits.FILTER:
        reason = f"a filter between two fields may have at most {limits.FILTER:,} entries"
        raise site.error(reason, at="kernel")
    return FilterConfig(
        group,
        stencil,
        groups=groups,
        **by_axis,
        is_transposed=False,
        steering=rings and (site.group.abstract, rings),
    )


def apply_filter(
    site: Site, x: Feature, T: FeatureType, target: Grid, filter: FilterConfig, unreached: Unreached
) -> Feature:
    """Declare the weights, and return the convolution of `x`. `target` is the array of the result."""
    grid, _ = windows.require_grid(site, x)
    sources, targets = (list_blocks(type, merges=bool(filter.steering)) for type in (x.type, T))
    count_weights = partial(_count_weights, filter)
    if unreached == "error":
        require_reached(site, x.type, T, lambda rep: any(count_weights(s, (rep,)) for _, s in sources))
    weights, domain = {}, get_packed_grid(site, target)
    for (i, source), (j, block) in product(enumerate(sources), enumerate(targets)):
        if count := count_weights(source.representations, block.representations):
            name = "weight" if len(sources) == len(targets) == 1 else f"weight_{i}_{j}"
            shape = count, source.multiplicity // filter.groups, block.multiplicity
            weights[i, j] = site.weight(name, *shape)

    def lower(emit: Emitter) -> Value:
        if not weights:
            return emit.call("create_zeros", x, emit.get_row_count(domain), T.dim)
        lower_pair = partial(_lower_filter, filter, hexagonal=grid.hexagonal)
        operations = {(i, j): lower_pair(sources[i], targets[j]) for i, j in weights}
        used, inputs = sorted({i for i, _ in weights}), {0: emit.get_value(x)}
        if len(sources) > 1:
            inputs = {i: emit.map(_lower_slice(x.type.dim, list_columns(sources)[i]), x) for i in used}
        sizes, parts = (*emit.get_shape(grid.array), *emit.get_shape(target)[1:]), list[Value]()
        for (i, j), weight in weights.items():
            variances = (compute_filter_variance(operations[n, m]) for n, m in weights if m == j)
            weight.deviation = 1 / sqrt(sum(variances))
            operands, types = (inputs[i], emit.get_value(weight)), [emit.get_type(domain, targets[j].dim)]
            parts += emit.add_kernel(operations[i, j], operands, sizes=sizes, types=types)
        if len(parts) == len(targets) == 1:
            return parts[0]
        columns = [list_columns(targets)[j] for _, j in weights]
        return emit.map(lower_assembly("assemble", columns, T.dim), *parts)

    return site.feature(T, domain, lower, x)


def list_blocks(type: FeatureType, merges: bool) -> list[Block]:
    """One convolution between merged blocks projects each patch once for all their summands."""
    if not merges:
        return [Block(multiplicity, (rep,)) for multiplicity, rep in type.summands]
    runs = groupby(type.summands, lambda summand: summand.multiplicity)
    return [Block(multiplicity, tuple(rep for _, rep in run)) for multiplicity, run in runs]


def list_columns(blocks: list[Block]) -> list[slice]:
    return [slice(stop - b.dim, stop) for b, stop in zip(blocks, accumulate(block.dim for block in blocks))]


_count_filters = cache(count_filters)


def _count_weights(
    filter: FilterConfig, sources: tuple[Representation, ...], targets: tuple[Representation, ...]
) -> int:
    if not filter.steering:
        return _count_filters(filter.group, sources[0], targets[0], filter.stencil)
    group, rings = filter.steering
    return len(derive_steerable_basis(group, sources, targets, rings).pattern)


@cache
def _lower_filter(filter: FilterConfig, source: Block, target: Block, hexagonal: bool) -> Convolution:
    group, stencil, stride, padding, dilation, groups, is_transposed, steering = filter
    if steering:
        basis = derive_steerable_basis(
            steering[0], source.representations, target.representations, steering[1]
        )
        dense = lower_steerable_convolution(basis, source.multiplicity, target.multiplicity, stride, padding)
    else:
        first, second = (Summand(multiplicity, rep) for multiplicity, (rep,) in (source, target))
        dense = lower_convolution(group, first, second, stencil, stride, padding, dilation)
    grouped = replace(dense, groups=groups, hexagonal=hexagonal)
    return transpose_convolution(grouped) if is_transposed else grouped


def lower_summand_slice(type: FeatureType, index: int) -> RowwiseOp:
    return _lower_slice(type.dim, type.slices[index])


def _lower_slice(width: int, columns: slice) -> RowwiseOp:
    length = columns.stop - columns.start
    copy = make_loop(length, [(StridedAccess(1, 0), read(StridedAccess(0, columns.start)))])
    return create_op("summand", [width], length, [copy])
