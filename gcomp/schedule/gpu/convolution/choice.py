"""The candidate schedules of a convolution, with the default first."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

from gcomp.algebra.convolution import Convolution, Operand
from gcomp.schedule.gpu.convolution.config import Config, Tiling
from gcomp.schedule.gpu.convolution.form import GemmForm
from gcomp.schedule.gpu.convolution.library import supports_operand
from gcomp.schedule.gpu.convolution.resources import estimate_resources
from gcomp.schedule.gpu.indexing import round_up, round_up_to_power_of_two
from gcomp.schedule.gpu.splits import count_parts
from gcomp.schedule.gpu.target import GpuTarget

# A tiling that lacks up to this many registers spills a few words. Only timing can tell if it is faster.
_MAX_MISSING_REGISTERS = 40
# A warp multiplies 16 rows at a time, and the shortest product is 16 deep.
_ROWS_PER_WARP = _MIN_DEPTH = 16
_WARPGROUP_ROWS = 64
_TILINGS_PER_FORM = 3
# With fewer than three stages, a program's loads do not overlap its products.
_STAGE_PENALTIES = {1: 1.8, 2: 1.4, 3: 1.0}
# One byte from the L2 cache takes as long as this many multiply-adds, by the H100's datasheet rates.
_PRODUCTS_PER_BYTE = {"ieee": 6.0, "tf32x3": 15.0, "tf32": 45.0, "half": 90.0}


class _Estimate(NamedTuple):
    may_spill: bool
    cost: float
    tiling: Tiling


def list_configs(conv: Convolution, target: GpuTarget) -> list[Config]:
    """Return the default first. Generated kernels that may spill follow those that do not."""
    scored: list[tuple[bool, float, Config]] = []
    for dense in (True, False):
        form = GemmForm(conv, dense, target.dtype)
        for estimates in zip(*(_list_best_tilings(form, operand, target) for operand in conv.outputs)):
            may_spill, costs, tilings = zip(*estimates)
            scored.append((any(may_spill), sum(costs), Config(dense, tilings)))
    generated = [config for _, _, config in sorted(scored, key=lambda estimate: estimate[:2])]
    best = generated[0]
    form = GemmForm(conv, best.dense, target.dtype)
    pairs = zip(conv.outputs, best.tilings)
    default = _use_library(conv, best, [n for n, t in pairs if t and _prefers_library(form, n, t, target)])
    variants = [_use_library(conv, best, conv.outputs), *_list_variants(conv, best, target)]
    mixed = [] if default == best else [_use_library(conv, best, ["target"])]
    return list(dict.fromkeys([default, *mixed, best, *variants, *generated]))


def _prefers_library(form: GemmForm, operand: Operand, tiling: Tiling, target: GpuTarget) -> bool:
    conv = form.conv
    if form.dense or target.precision == "half" or (target.precision, operand) == ("tf32", "target"):
        return True
    if operand == "filter" or conv.groups > 1 or prod(conv.divisor) == 1:
        return False
    # With a divisor, the generated kernel multiplies the zeros between the pixels, and the library does not.
    product_count = len(conv.taps) * conv.source.width * conv.target.width / prod(conv.divisor)
    return product_count / _PRODUCTS_PER_BYTE["ieee"] < _estimate_cost(form, operand, tiling, target)


def _use_library(conv: Convolution, config: Config, operands: Collection[Operand]) -> Config:
    tilings = tuple(
        None if operand in operands and supports_operand(conv, operand) else tiling
        for operand, tiling in zip(conv.outputs, config.tilings)
    )
    return Config(config.dense or not any(tilings), tilings)


def _list_variants(conv: Convolution, config: Config, target: GpuTarget) -> Iterator[Config]:
    """Yield the variants of `config` that the cost cannot rank."""
    if target.backend != "cuda" or target.double:
        return

    def change_tilings(operands: Collection[Operand], **changes: Any) -> Config:
        pairs = zip(conv.outputs, config.tilings)
        tilings = tuple(t and replace(t, **changes) if n in operands else t for n, t in pairs)
        return replace(config, tilings=tilings)

    # With one buffer of the patch, shared memory leaves room for the L1 cache.
    stages = min(tiling.stages for tiling in config.tilings if tiling)
    yield change_tilings(["target"], reuses_grid=True, stages=min(stages, 2))
    if target.precision == "tf32x3" and conv.groups == 1:
        yield change_tilings(["target"], float16_split=True)
        yield change_tilings(["target"], float16_split=True, reuses_grid=True, stages=min(stages, 2))
    transposed = change_tilings(conv.outputs, transposed=True)
    form = GemmForm(conv, config.dense, target.dtype)
    if target.arch == "90" and all(
        tiling
        and _MIN_DEPTH <= tiling.fields < _WARPGROUP_ROWS
        and estimate_resources(form, operand, tiling, target).spare_registers >= -_MAX_MISSING_REGISTERS
        for operand, tiling in zip(conv.outputs, transposed.tilings)
    ):
        yield transposed


def _list_best_tilings(form: GemmForm, operand: Operand, target: GpuTarget) -> list[_Estimate]:
    """Return the cheapest tilings that do not spill, followed by the cheapest overall."""
    estimates = []
    for tiling in _enumerate_tilings(form, operand):
        for stages in range(tiling.stages, 0, -1):
            pipelined = replace(tiling, stages=stages)
            usage = estimate_resources(form, operand, pipelined, target)
            if usage.fits_chip and usage.spare_registers >= -_MAX_MISSING_REGISTERS:
                cost = _estimate_cost(form, operand, pipelined, target)
                estimates.append(_Estimate(usage.spare_registers < 0, cost, pipelined))
                break
    estimates.sort(key=lambda estimate: estimate.cost)
    return [estimate for estimate in estimates if not estimate.may_spill][:_TILINGS_PER_FORM] + estimates[:1]


def _enumerate_tilings(form: GemmForm, operand: Operand) -> Iterator[Tiling]:
    max_width = max(round_up_to_power_of_two(form.target.fields), 8)
    if form.dense:
        widths = [width for width in (8, 16, 32, 64, 128) if width <= max_width][-4:]
        depths, pass_counts = [2 * _MIN_DEPTH, _MIN_DEPTH], [1]
    elif form.block_form.products:
        widths, depths, pass_counts = sorted({min(n, max_width) for n in (16, 32, 64)}), [_MIN_DEPTH], [1, 2]
    else:
        return
    for warps, depth, fields, pass_count in product((8, 4), depths, widths, pass_counts):
        rows = warps * _ROWS_PER_WARP
        pixels, columns = (rows, depth) if operand == "target" else (depth, rows)
        yield Tiling(pixels, columns, fields, pass_count, warps, stages=3)


def _estimate_cost(form: GemmForm, operand: Operand, tiling: Tiling, target: GpuTarget) -> float:
    """Return the bytes that one pixel loads from the L2 cache, plus its products in the same unit."""
    field_count, cost = round_up(form.target.fields, tiling.fields), 0.0
    for orbit_class in form.list_classes(tiling.pass_count):
        matmuls = form.list_matmuls(orbit_class)
        if operand == "target":
            right_size = len(form.list_matrices(orbit_class)) / tiling.pixels
        else:
            right_size = len({mode for _, _, mode in matmuls}) / tiling.columns
        loaded = len(orbit_class.orbits[0]) / tiling.fields + right_size * count_parts(target.precision)
        element_cost = loaded * form.item_bytes + len(matmuls) / _PRODUCTS_PER_BYTE[target.precision]
        cost += round_up(form.count_columns(orbit_class), tiling.columns) * field_count * element_cost
    return cost * _STAGE_PENALTIES[tiling.stages]
