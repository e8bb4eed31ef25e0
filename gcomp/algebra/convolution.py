"""The convolution: a trilinear form in a source grid, a filter and a target grid.

    sum over pixels p and entries e of
        e.coefficient * source[at(p, e.tap), e.source, :] @ filter[e.weight] @ target[p, e.target, :]

    at(p, tap) = (p * stride + taps[tap]) / divisor,  skipped unless it is an integer inside the grid

A grid is a `[batch * pixels, components * fields]` tensor. Each derivative is the same form with another
operand as the output. `groups` splits the fields of both grids, as in a grouped convolution. A `hexagonal`
grid stores only the pixels of the hexagon that is centred in its square array, in row-major order.

With `profiles`, `e.tap` is the index of a fixed spatial filter, and the entry reads the source through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from gcomp.algebra.epilogue import Epilogue, match_epilogue
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.algebra.sampling import count_hexagon_cells

# An `extra` operand is an input of the epilogue other than the target.
Operand = Literal["source", "filter", "target", "extra"]


class Channels(NamedTuple):
    components: int
    fields: int

    @property
    def width(self) -> int:
        return self.components * self.fields


class PatternEntry(NamedTuple):
    """One nonzero of the weight-sharing pattern."""

    tap: int
    source: int
    target: int
    weight: int
    coefficient: float


class BasisVector(NamedTuple):
    """One mode of an orthogonal basis in which the pattern is block diagonal.

    A patch mode is coupled only to the target modes with the same `product` and `row`. All rows of a product
    share one matrix, indexed by `slot`, so the vectors of one slot have equal norms.
    """

    product: int
    row: int
    slot: int
    vector: tuple[float, ...]


class Orbit(NamedTuple):
    """A subset of the (tap, component) pairs of the patch, and a basis of their span."""

    members: tuple[tuple[int, int], ...]
    modes: tuple[BasisVector, ...]


class Factorization(NamedTuple):
    """The bases that block-diagonalise the pattern. Slots count from 0 in each product."""

    orbits: tuple[Orbit, ...]
    target_modes: tuple[BasisVector, ...]


class Profiles(NamedTuple):
    """Fixed spatial filters, as `values[profile][tap]`, and bases of a patch's projections on them.

    The members of the orbits are (profile, component) pairs. These bases may come from a larger group than
    that of the taps: rotations by any angle map ring harmonics to each other.
    """

    values: tuple[tuple[float, ...], ...]
    factorization: Factorization
    adjoint_factorization: Factorization


@dataclass(frozen=True)
class Convolution:
    """Computes each operand in `outputs` (`target`, `filter` or both) from the other two.

    The sizes of a call are the batch size, the source grid's shape and the target grid's shape.
    """

    name: str
    taps: tuple[tuple[int, ...], ...]
    stride: tuple[int, ...]
    divisor: tuple[int, ...]
    source: Channels
    target: Channels
    weights: int
    entries: tuple[PatternEntry, ...]
    factorization: Factorization
    adjoint_factorization: Factorization
    # The filter is `[weights, source fields / groups, target fields]`, or has source and target swapped.
    swapped_filter: bool = False
    outputs: tuple[Operand, ...] = ("target",)
    groups: int = 1
    hexagonal: bool = False
    # Applied to the target before it is stored.
    epilogue: RowwiseOp | None = None
    profiles: Profiles | None = None
    index_count: ClassVar[int] = 0

    @property
    def inputs(self) -> tuple[Operand, ...]:
        partners: dict[Operand, Operand] = {"target": "filter", "filter": "target"}
        extras: list[Operand] = ["extra" for _ in self.epilogue.inputs[1:]] if self.epilogue else []
        return ("source", *(partners[operand] for operand in self.outputs), *extras)

    @property
    def size_names(self) -> tuple[str, ...]:
        axes = range(len(self.stride))
        return ("batch", *(f"source{axis}" for axis in axes), *(f"target{axis}" for axis in axes))

    @property
    def group_fields(self) -> tuple[int, int]:
        """The field count of one group, in the source and in the target."""
        return self.source.fields // self.groups, self.target.fields // self.groups

    def grids(self, sizes: Sequence[int]) -> tuple[int, Sequence[int], Sequence[int]]:
        """Split `sizes` into the batch size, the source shape and the target shape."""
        rank = len(self.stride)
        return sizes[0], sizes[1 : 1 + rank], sizes[1 + rank :]

    def pixels(self, shape: Sequence[int]) -> int:
        return count_hexagon_cells(shape[0]) if self.hexagonal else prod(shape)

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """The shapes of the inputs, then of the outputs."""
        batch, source, target = self.grids(sizes)
        rows, columns = (self.target, self.source) if self.swapped_filter else (self.source, self.target)
        shapes = {
            "source": (batch * self.pixels(source), self.source.width),
            "filter": (self.weights, rows.fields // self.groups, columns.fields),
            "target": (batch * self.pixels(target), self.target.width),
        }
        if self.epilogue:
            return [shapes["source"], shapes["filter"], *self.epilogue.shapes(shapes["target"][:1])[1:]]
        return [shapes[operand] for operand in self.inputs + self.outputs]

    def can_fuse_epilogue(self, op: RowwiseOp) -> bool:
        return self.outputs == ("target",) and match_epilogue(op, *self.target) is not None

    @cached_property
    def fused_epilogue(self) -> Epilogue | None:
        """`epilogue` as one expression for each column of the target."""
        return match_epilogue(self.epilogue, *self.target) if self.epilogue else None

    @cached_property
    def tap_entries(self) -> tuple[PatternEntry, ...]:
        """`entries` with each profile expanded into its taps. Several may share a position and a weight."""
        if not self.profiles:
            return self.entries
        return tuple(
            PatternEntry(tap, source, target, weight, coefficient * value)
            for profile, source, target, weight, coefficient in self.entries
            for tap, value in enumerate(self.profiles.values[profile])
            if value
        )

    def expand_pattern(self) -> np.ndarray:
        """Return the filter of each weight, as `[weight, target component, source component, tap]`."""
        values = np.array(self.profiles.values) if self.profiles else np.eye(len(self.taps))
        pattern = np.zeros((self.weights, self.target.components, self.source.components, len(values)))
        for tap, source, target, weight, coefficient in self.entries:
            pattern[weight, target, source, tap] += coefficient
        return pattern @ values

    def adjoint(self) -> Convolution:
        """Return the same form with source and target exchanged."""
        profiles = self.profiles and Profiles(self.profiles.values, *self.profiles[:0:-1])
        return replace(
            self,
            taps=tuple(tuple(-offset for offset in tap) for tap in self.taps),
            stride=self.divisor,
            divisor=self.stride,
            source=self.target,
            target=self.source,
            entries=tuple(e._replace(source=e.target, target=e.source) for e in self.entries),
            factorization=self.adjoint_factorization,
            adjoint_factorization=self.factorization,
            swapped_filter=not self.swapped_filter,
            profiles=profiles,
        )

    def verify(self) -> None:
        """Raise ValueError unless every entry is in bounds. Kernels do not check."""
        if self.groups < 1 or self.source.fields % self.groups or self.target.fields % self.groups:
            counts = self.source.fields, self.target.fields
            raise ValueError(f"{self.name}: groups={self.groups} must divide the field counts {counts}")
        if self.hexagonal and len(self.stride) != 2:
            raise ValueError(f"{self.name}: a hexagonal grid requires 2 axes, got {len(self.stride)}")
        if self.epilogue:
            self.epilogue.verify()
            if not self.can_fuse_epilogue(self.epilogue):
                raise ValueError(f"{self.name}: epilogue {self.epilogue.name} is not elementwise")
        if self.profiles and {len(values) for values in self.profiles.values} != {len(self.taps)}:
            raise ValueError(f"{self.name}: each profile needs {len(self.taps)} values, one for each tap")
        tap_count = len(self.profiles.values if self.profiles else self.taps)
        limits = (tap_count, self.source.components, self.target.components, self.weights)
        for entry in self.entries:
            if not all(0 <= index < limit for index, limit in zip(entry, limits)):
                raise ValueError(f"{self.name}: {entry} is out of range")
