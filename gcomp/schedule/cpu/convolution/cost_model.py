"""Chooses the layout of a convolution. The unit of cost is the time of one vector multiply-add."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod

from gcomp.algebra.convolution import Convolution, Operand
from gcomp.schedule.cpu.convolution.layout import Layout, OrbitClass
from gcomp.schedule.cpu.matmul import ROW_MULTIPLE, count_tiles, estimate_row_cost
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.gauss import split_complex_products
from gcomp.schedule.spectral import build_block_diagonal_form, build_dense_factorization, build_profile_form

# Moving a vector between a grid and a panel, without and with a transform. Loads and stores bound both.
_COPY_COST, _TRANSFORM_COST = 3.5, 3.6
# Projecting a vector of channels on the profiles, for each tap and each profile.
_PROJECTION_COST = 2.5
# Accumulating into a grid also reads it.
_SCATTER_FACTOR = 1.6
# An indirect matmul needs an address register for each tile row. A narrow tile has too many rows for that.
_SPILL_FACTOR = 1.2
# In a wider tile, looking up a tap costs this fraction of a copy.
_LOOKUP_FACTOR = 0.5
# A panel shares the L2 cache with the weights and the grids.
_MAX_PANEL_BYTES = 384 * 1024


def choose_layout(conv: Convolution, target: CpuTarget) -> Layout:
    layouts = list(_generate_layouts(conv, conv.outputs, target))
    if len(conv.outputs) == 1 and set(conv.stride) == {1}:
        outputs: tuple[Operand, ...] = ("source",) if conv.outputs == ("target",) else conv.outputs
        layouts += _generate_layouts(conv.adjoint(), outputs, target)
    # The adjoint iterates over source pixels, of which there are this many for each target pixel.
    ratio = prod(conv.stride) / prod(conv.divisor)
    return min(layouts, key=lambda each: (1 if each.conv is conv else ratio) * estimate_pixel_cost(each))


def _generate_layouts(conv: Convolution, outputs: tuple[Operand, ...], target: CpuTarget) -> Iterator[Layout]:
    factored = build_block_diagonal_form(conv, conv.factorization)
    dense = build_block_diagonal_form(conv, build_dense_factorization(conv))
    forms = [form for form in (factored, split_complex_products(factored), dense) if form.products]
    for slice_count in reversed(_list_divisors(conv.groups)):
        for form in forms:
            # Use the fewest passes with which the panel of the smallest tile fits.
            layout = Layout(conv, outputs, target, form, form is dense, slice_count)
            counts = _list_divisors(gcd(*(len(orbit_class.orbits) for orbit_class in layout.classes)))
            sufficient = (n for n in counts if _get_panel_bytes(layout, ROW_MULTIPLE) <= n * _MAX_PANEL_BYTES)
            yield replace(layout, pass_count=next(sufficient, counts[-1]))
    if conv.profiles:
        projected = build_profile_form(conv)
        for form in (projected, split_complex_products(projected)):
            yield Layout(conv, outputs, target, form, uses_profiles=True)
    if outputs == ("target",) and conv.groups == 1:
        yield Layout(conv, outputs, target, dense, is_dense=True, is_indirect=True)


def choose_tile_size(layout: Layout) -> int:
    if layout.is_indirect:
        return 4 * ROW_MULTIPLE
    return ROW_MULTIPLE * (2 if _get_panel_bytes(layout, 2 * ROW_MULTIPLE) <= _MAX_PANEL_BYTES else 1)


def _get_panel_bytes(layout: Layout, pixel_count: int) -> int:
    patch_size = sum(rows * depth for rows, depth, _ in layout.shapes.values())
    return pixel_count * patch_size * layout.target.vector_bytes // layout.target.lanes


def _list_divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def choose_gradient_layout(layout: Layout) -> tuple[int, bool]:
    """Return the cost of the filter gradient, and whether it is transposed. The lanes run along the axis that
    fills them better: usually the patch, which is longer by the tap count."""
    count_vectors, shapes = layout.target.count_vectors, layout.shapes.values()
    plain = sum(rows * depth * count_vectors(width) for rows, depth, width in shapes)
    transposed = sum(rows * width * count_vectors(depth) for rows, depth, width in shapes)
    return min(plain, transposed), transposed <= plain


def estimate_pixel_cost(layout: Layout) -> float:
    def count_vectors(orbit_class: OrbitClass, fields: int) -> int:
        (orbits, modes, *_), length = layout.coalesce(orbit_class, fields)
        return len(orbits) * max(len(modes), len(orbits[0])) * target.count_vectors(length)

    target = layout.target
    matmul_cost: float = choose_gradient_layout(layout)[0] if "filter" in layout.outputs else 0
    if layout.outputs != ("filter",):
        for index, shape in layout.shapes.items():
            matmul_cost += shape.rows * estimate_row_cost(target, *layout.weight_shapes[index])
    moves: float = sum(count_vectors(orbit_class, layout.fields[0]) for orbit_class in layout.classes)
    if layout.is_indirect:
        _, columns, fold = layout.weight_shapes[0]
        spills = target.count_vectors(columns * fold) <= target.register_count // 16
        matmul_cost *= _SPILL_FACTOR if spills else 1
        # Each register tile across the columns looks up the taps again.
        lookup_cost = 1 if spills else _LOOKUP_FACTOR * count_tiles(target, 1, columns, fold)
        moves = len(layout.conv.taps) * lookup_cost
    if layout.uses_profiles and (profiles := layout.conv.profiles):
        vector_count = target.count_vectors(layout.conv.source.width)
        moves += (
            (len(layout.conv.taps) + len(profiles.values)) * vector_count * _PROJECTION_COST / _TRANSFORM_COST
        )
    moves *= _SCATTER_FACTOR if "source" in layout.outputs else 1
    moves += len(layout.outputs) * count_vectors(layout.target_class, layout.fields[1])
    move_cost = _COPY_COST if layout.is_dense else _TRANSFORM_COST
    return layout.slice_count * (layout.pass_count * matmul_cost + moves * move_cost)
