"""The positions of a convolution's modes in the matrices that a CPU multiplies."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gcomp.algebra.convolution import BasisVector, Convolution, Operand
from gcomp.kernel import ir
from gcomp.schedule.cpu.matmul import choose_fold
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.spectral import BlockDiagonalForm, Modes, Product, group_orbits


class OrbitClass(NamedTuple):
    """The (tap, component) members of orbits with equal modes, which one loop can process.

    The slots of `modes` are relative to an orbit. In each product, the class starts at slot
    `first_slots[product]`, and each orbit takes `slot_counts[product]` slots.
    """

    orbits: list[tuple[tuple[int, int], ...]]
    modes: Modes
    first_slots: Counter[int]
    slot_counts: Counter[int]

    def get_slot(self, mode: BasisVector, orbit: ir.Operand = 0) -> ir.Value:
        return ir.lift(orbit * self.slot_counts[mode.product] + (self.first_slots[mode.product] + mode.slot))


@dataclass(frozen=True)
class Layout:
    """One way to run an operation: iterate over the target pixels of `conv`, and compute `outputs`.

    `conv` is the operation or its adjoint, whose source is the operation's target. The depth is split into
    `pass_count` passes, each with an equal part of every orbit class. The groups are split into
    `slice_count` slices. The groups of a slice form one block-diagonal matrix, so that they fill the lanes.
    """

    conv: Convolution
    outputs: tuple[Operand, ...]
    target: CpuTarget
    form: BlockDiagonalForm
    is_dense: bool = False
    slice_count: int = 1
    pass_count: int = 1
    # A dense matmul that computes the target can read the source directly, without a panel.
    is_indirect: bool = False
    # The members of the orbits are then a patch's projections on `conv.profiles`.
    uses_profiles: bool = False

    @property
    def fields(self) -> tuple[int, int]:
        """The field count of one slice, in the source and in the target."""
        return self.conv.source.fields // self.slice_count, self.conv.target.fields // self.slice_count

    @cached_property
    def shapes(self) -> dict[int, Product]:
        """The shape of each product in one pass, with the depth and width in elements."""
        return {
            index: Product(rows, depth // self.pass_count * self.fields[0], width * self.fields[1])
            for index, (rows, depth, width) in self.form.products.items()
        }

    @cached_property
    def weight_shapes(self) -> dict[int, tuple[int, int, int]]:
        """The depth, column count and fold of each matmul that computes a grid."""
        shapes, run_length = {}, self.conv.source.width if self.is_indirect else 0
        for index, (_, depth, width) in self.shapes.items():
            sides = (width, depth) if "source" in self.outputs else (depth, width)
            shapes[index] = *sides, choose_fold(self.target, *sides, run_length)
        return shapes

    @cached_property
    def classes(self) -> list[OrbitClass]:
        classes, next_slots = [], Counter[int]()
        for modes, orbits in group_orbits(self.form.orbits).items():
            counts = Counter(mode.product for mode in modes if mode.row == 0)
            classes.append(OrbitClass([orbit.members for orbit in orbits], modes, next_slots.copy(), counts))
            next_slots.update({product: n * len(orbits) // self.pass_count for product, n in counts.items()})
        return classes

    @cached_property
    def target_class(self) -> OrbitClass:
        """The target's components, as one orbit."""
        members = tuple((0, component) for component in range(self.conv.target.components))
        return OrbitClass([members], self.form.target_modes, Counter(), Counter())

    def coalesce(self, orbit_class: OrbitClass, fields: int) -> tuple[OrbitClass, int]:
        """Return the class as it is copied between a grid and a panel, and the length of each member. In a
        dense layout with one slice, all components of a pixel are copied as one member."""
        if not self.is_dense or self.slice_count > 1:
            return orbit_class, fields
        orbits = [members[:1] for members in orbit_class.orbits]
        mode = orbit_class.modes[0]._replace(vector=(1.0,))
        return orbit_class._replace(orbits=orbits, modes=(mode,)), fields * len(orbit_class.modes)

    def locate_blocks(self) -> list[tuple[int, int, int, int]]:
        """Return the (pass, product, patch slot, target slot) of each block of `form`."""
        locations = {}
        for orbit_class, orbits in zip(self.classes, group_orbits(self.form.orbits).values()):
            for index, orbit in enumerate(orbits):
                pass_index, position = divmod(index, len(orbits) // self.pass_count)
                for mode, local_mode in zip(orbit.modes, orbit_class.modes):
                    slot = orbit_class.get_slot(local_mode, position).data
                    locations[mode.product, mode.slot] = pass_index, mode.product, slot
        return [(*locations[product, slot], target_slot) for product, slot, target_slot in self.form.blocks]
