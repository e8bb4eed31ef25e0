"""Feature types: direct sums of representations, each with a multiplicity."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol


class Representation(Protocol):
    """A real orthogonal representation of some group. It prints as a spec writes it."""

    def __hash__(self) -> int: ...

    @property
    def dim(self) -> int: ...

    @property
    def is_trivial(self) -> bool: ...

    @property
    def is_permutation(self) -> bool:
        """Whether the group only moves components, so that any pointwise function commutes with it."""

    @property
    def is_signed_permutation(self) -> bool:
        """Whether the group only moves and negates components, so that odd functions commute with it."""


class Summand(NamedTuple):
    multiplicity: int
    representation: Representation

    @property
    def dim(self) -> int:
        return self.multiplicity * self.representation.dim

    def __str__(self) -> str:
        name = str(self.representation)
        if self.multiplicity == 1:
            return name
        return f"{self.multiplicity}{'x' if name[0].isdigit() else ' * '}{name}"


@dataclass(frozen=True)
class FeatureType:
    summands: tuple[Summand, ...]

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, Representation]]) -> FeatureType:
        """The sum in the given order, with empty summands dropped and equal neighbours merged."""
        summands: list[Summand] = []
        for multiplicity, representation in pairs:
            if summands and summands[-1].representation == representation:
                multiplicity += summands.pop().multiplicity
            if multiplicity:
                summands.append(Summand(multiplicity, representation))
        return cls(tuple(summands))

    def __add__(self, other: FeatureType) -> FeatureType:
        return FeatureType.of(self.summands + other.summands)

    def __mul__(self, factor: int) -> FeatureType:
        return FeatureType.of((factor * count, representation) for count, representation in self.summands)

    __rmul__ = __mul__

    @property
    def dim(self) -> int:
        return sum(summand.dim for summand in self.summands)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first column of each summand."""
        return tuple(accumulate((summand.dim for summand in self.summands), initial=0))[:-1]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + s.dim) for start, s in zip(self.offsets, self.summands))

    def __str__(self) -> str:
        return " + ".join(map(str, self.summands)) or "nothing"
