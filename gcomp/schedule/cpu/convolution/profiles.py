"""Projects patches on a convolution's profiles, which are fewer than its taps, and applies the transpose."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gcomp.kernel.ir import Operand, Value, minimum
from gcomp.schedule.arithmetic import emit_weighted_sum
from gcomp.schedule.cpu.builder import Strip
from gcomp.schedule.cpu.convolution.grids import GridBuilder, MemberOffsets, Patch
from gcomp.schedule.cpu.convolution.layout import OrbitClass
from gcomp.schedule.spectral import Matrix, Terms, apply_matrix

# The projections of a block of pixels take about this much of the L1 cache. A block has an even pixel count.
_BLOCK_BYTES, _BLOCK_SIZES = 16 * 1024, (2, 4, 8)


class _TapCluster(NamedTuple):
    """Taps on which each profile has one absolute value, such as mirror images.

    `signs` has each distinct pattern of signs, and `terms` the (profile, factor) pairs that have it.
    """

    taps: list[int]
    signs: Matrix
    terms: list[Terms]


def _cluster_taps(profiles: np.ndarray) -> list[_TapCluster]:
    taps_by_magnitudes: dict[bytes, list[int]] = {}
    for tap in np.flatnonzero(profiles.any(axis=0)).tolist():
        taps_by_magnitudes.setdefault(np.abs(profiles[:, tap]).tobytes(), []).append(tap)
    clusters = []
    for taps in taps_by_magnitudes.values():
        terms: dict[tuple[float, ...], Terms] = {}
        for profile, values in enumerate(profiles[:, taps]):
            if values[0]:
                signs = tuple((values / values[0]).tolist())
                terms[signs] = (*terms.get(signs, ()), (profile, float(values[0])))
        clusters.append(_TapCluster(taps, tuple(terms), list(terms.values())))
    return clusters


class Projections:
    """`matrix` has a row of channels for each pixel of a block and each profile. It replaces the grid in the
    transfers to and from the panels. Rows that no mode writes stay zero."""

    def __init__(self, builder: GridBuilder) -> None:
        conv, target = builder.conv, builder.target
        assert conv.profiles
        self._builder, self._profile_count = builder, len(conv.profiles.values)
        self._clusters = _cluster_taps(np.array(conv.profiles.values))
        pitch = target.get_pitch(conv.source.width)
        pixel_bytes = self._profile_count * pitch * target.vector_bytes // target.lanes
        self._block_size = max((n for n in _BLOCK_SIZES if n * pixel_bytes <= _BLOCK_BYTES), default=1)
        shape = max(self._block_size, 2) * self._profile_count, pitch
        self.matrix = builder.allocate_private({0: shape}, zeroed=True)[0]

    def iterate_patches(self, count: Value, step: int) -> Iterator[tuple[Value, Patch]]:
        """As `GridBuilder.iterate_patches`, with the members of the patches in `matrix`."""
        builder, block_size = self._builder, max(self._block_size, step)
        with builder.loop(0, count, block_size) as first:
            size = builder.define(minimum(count - first, block_size))
            if "source" in builder.inputs:
                self._project_block(first, size)
            with builder.loop(0, size, step) as pixel:
                yield first + pixel, partial(self._iterate_orbits, pixel, step)
            if "source" in builder.outputs:
                self._accumulate_block(first, size)

    def _iterate_orbits(
        self, pixel: Value, count: int, orbit_class: OrbitClass, _: Value
    ) -> Iterator[tuple[Operand, MemberOffsets]]:
        matrix, fields = self.matrix, self._builder.conv.source.fields
        start, pixel_size = matrix.at(pixel * self._profile_count), self._profile_count * matrix.row_stride
        for orbit, members in enumerate(orbit_class.orbits):
            offsets = (profile * matrix.row_stride + component * fields for profile, component in members)
            yield orbit, ([start + (offset + n * pixel_size) for n in range(count)] for offset in offsets)

    def _iterate_strips(
        self, first: Value, size: Value, can_overlap: bool
    ) -> Iterator[tuple[Strip, Callable[[int], Value], list[Value]]]:
        """Yield each strip of each pixel, a function from a tap to its offsets, and those of the rows."""
        builder, table = self._builder, self._builder.tap_table
        with builder.loop(0, size) as pixel:
            start = builder.define(self.matrix.at(pixel * self._profile_count))
            for strip in builder.iterate_narrow_strips(builder.conv.source.width, can_overlap):

                def locate_tap(tap: int, strip: Strip = strip) -> Value:
                    return strip.at(builder.load(table.buffer, table.at(first + pixel, tap)))

                rows = [strip.at(start + n * self.matrix.row_stride) for n in range(self._profile_count)]
                yield strip, locate_tap, rows

    def _project_block(self, first: Value, size: Value) -> None:
        builder = self._builder
        for strip, locate_tap, rows in self._iterate_strips(first, size, can_overlap=True):
            sums: dict[int, Value] = {}
            for taps, signs, terms in self._clusters:
                values = [builder.load(builder.source, locate_tap(tap), strip.mask) for tap in taps]
                for value, pairs in zip(apply_matrix(signs, values), terms):
                    for profile, factor in pairs:
                        sums[profile] = builder.define(
                            emit_weighted_sum([(factor, value)], sums.get(profile))
                        )
            for profile, total in sums.items():
                builder.store(self.matrix.buffer, rows[profile], total)

    def _accumulate_block(self, first: Value, size: Value) -> None:
        builder = self._builder
        for strip, locate_tap, rows in self._iterate_strips(first, size, can_overlap=False):
            projections = [builder.load(self.matrix.buffer, row) for row in rows]
            for taps, signs, terms in self._clusters:
                sums = [emit_weighted_sum((factor, projections[n]) for n, factor in pairs) for pairs in terms]
                for tap, value in zip(taps, apply_matrix(tuple(zip(*signs)), sums)):
                    builder.add_to(builder.source, locate_tap(tap), value, strip.mask)
