"""A convolution as the matrix products that a generated kernel runs.

Orbits with equal modes make an `OrbitClass`, which one loop serves. The fields of its orbits are concatenated
along one axis, the columns, so that narrow layers fill a tile too.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gcomp.algebra.convolution import BasisVector, Channels, Convolution, Orbit
from gcomp.kernel.ir import Operand, Value
from gcomp.schedule import spectral
from gcomp.schedule.cost import get_element_bytes
from gcomp.schedule.gpu.indexing import VECTOR_BYTES, round_up, round_up_to_power_of_two
from gcomp.schedule.spectral import BlockDiagonalForm, BlockKey, build_block_diagonal_form, build_dense_form

_MIN_SLICE_FIELDS = 16
_IDENTITY_MODES = (BasisVector(0, 0, 0, (1.0,)),)


class OrbitClass(NamedTuple):
    """`orbits` holds the (tap, component) members of each. The slots of `modes` count within one orbit."""

    orbits: tuple[tuple[tuple[int, int], ...], ...]
    modes: tuple[BasisVector, ...]


class BlockOffset(NamedTuple):
    """The position of a block of the filter in a matrix."""

    orbit_class: OrbitClass
    matrix: BlockKey
    column: int
    field: int


class ChannelView(NamedTuple):
    """The channels of one of a grid's `slices`. If `dense`, they are all the fields of a single component."""

    channels: Channels
    slices: int
    dense: bool

    @property
    def run_length(self) -> int:
        """The number of the slice's channels that are contiguous in the grid."""
        return self.channels.fields // self.slices

    @property
    def components(self) -> int:
        return 1 if self.dense else self.channels.components

    @property
    def fields(self) -> int:
        return self.channels.components // self.components * self.run_length

    def get_channel(self, slice_index: Value, component: Operand, field: Value) -> Value:
        if self.slices == 1:
            return component * self.fields + field
        if self.dense:
            component, field = field // self.run_length, field % self.run_length
        return component * self.channels.fields + slice_index * self.run_length + field


@dataclass(frozen=True)
class GemmForm:
    """If `dense`, it is a plain implicit GEMM with the expanded filter.

    A convolution with groups is cut into slices, which are multiplied separately. Narrow groups share a
    slice, whose matrices are then block diagonal.

    The modes of an orbit can be distributed over several passes, each with separate classes. Every pass
    gathers the patch again, and holds fewer tiles in registers.
    """

    conv: Convolution
    dense: bool
    dtype: str

    @property
    def item_bytes(self) -> int:
        return get_element_bytes("data", self.dtype)

    @cached_property
    def slices(self) -> int:
        max_slices = max(min(self.conv.source.fields, self.conv.target.fields) // _MIN_SLICE_FIELDS, 1)
        return max(count for count in range(1, max_slices + 1) if self.conv.groups % count == 0)

    @property
    def source(self) -> ChannelView:
        return ChannelView(self.conv.source, self.slices, self.dense)

    @property
    def target(self) -> ChannelView:
        return ChannelView(self.conv.target, self.slices, self.dense)

    def locate_group(self, group: Value) -> tuple[Value, Value, Value]:
        """Return a group's slice, and its column and field offsets in that slice."""
        groups_per_slice, (columns, fields) = self.conv.groups // self.slices, self.conv.group_fields
        index = group % groups_per_slice
        return group // groups_per_slice, index * columns, index * fields

    @property
    def pitch(self) -> int:
        """The columns of one orbit: its fields, padded to whole vector loads."""
        fields = self.source.fields
        return round_up(fields, min(round_up_to_power_of_two(fields), VECTOR_BYTES // self.item_bytes))

    @cached_property
    def block_form(self) -> BlockDiagonalForm:
        conv = self.conv
        return build_dense_form(conv) if self.dense else build_block_diagonal_form(conv, conv.factorization)

    @property
    def target_modes(self) -> tuple[BasisVector, ...]:
        return _IDENTITY_MODES if self.dense else self.block_form.target_modes

    def list_classes(self, pass_count: int) -> list[OrbitClass]:
        if self.dense:
            return [OrbitClass(tuple(((tap, 0),) for tap in range(len(self.conv.taps))), _IDENTITY_MODES)]
        return [*self._group_orbits(pass_count)]

    def count_columns(self, orbit_class: OrbitClass) -> int:
        return len(orbit_class.orbits) * self.pitch

    def list_matmuls(self, orbit_class: OrbitClass) -> list[tuple[BlockKey, int, int]]:
        return spectral.list_matmuls(orbit_class.modes, self.target_modes)

    def list_matrices(self, orbit_class: OrbitClass) -> list[BlockKey]:
        return sorted({matrix for matrix, _, _ in self.list_matmuls(orbit_class)})

    def locate_blocks(self, pass_count: int) -> Iterator[BlockOffset]:
        """Yield the offset of each block of the filter, in order."""
        return self._locate_dense_blocks() if self.dense else self._locate_factored_blocks(pass_count)

    def _locate_dense_blocks(self) -> Iterator[BlockOffset]:
        (orbit_class,), pitch, matrix = self.list_classes(1), self.pitch, BlockKey(0, 0, 0)
        source_run, target_run = self.source.run_length, self.target.run_length
        for _, patch_slot, target_slot in self.block_form.blocks:
            tap, component = divmod(patch_slot, self.conv.source.components)
            column = tap * pitch + component * source_run
            yield BlockOffset(orbit_class, matrix, column, target_slot * target_run)

    def _locate_factored_blocks(self, pass_count: int) -> Iterator[BlockOffset]:
        locations = {
            (mode.product, mode.slot): (orbit_class, local_mode.slot, index * self.pitch)
            for orbit_class, orbits in self._group_orbits(pass_count).items()
            for index, orbit in enumerate(orbits)
            for mode, local_mode in zip(orbit.modes, orbit_class.modes)
        }
        for product, patch_slot, target_slot in self.block_form.blocks:
            orbit_class, slot, column = locations[product, patch_slot]
            yield BlockOffset(orbit_class, BlockKey(product, slot, target_slot), column, 0)

    def _group_orbits(self, pass_count: int) -> dict[OrbitClass, list[Orbit]]:
        """Each orbit occurs once for each pass, with the modes of that pass."""
        orbits = self.block_form.orbits
        parts = (Orbit(members, x) for members, modes in orbits for x in _partition_modes(modes, pass_count))
        groups = spectral.group_orbits(parts).items()
        return {OrbitClass(tuple(orbit.members for orbit in group), modes): group for modes, group in groups}


def _partition_modes(modes: tuple[BasisVector, ...], count: int) -> list[tuple[BasisVector, ...]]:
    """Return at most `count` balanced subsets. The rows of a slot share matrices, so they stay together."""
    subsets: list[list[BasisVector]] = [[] for _ in range(count)]
    for slot, _ in Counter((mode.product, mode.slot) for mode in modes).most_common():
        min(subsets, key=len).extend(mode for mode in modes if (mode.product, mode.slot) == slot)
    return [tuple(subset) for subset in subsets if subset]
