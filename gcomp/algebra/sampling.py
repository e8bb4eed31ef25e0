"""Symbolic grid sizes, and the constraints that sliding windows put on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import islice
from math import gcd, prod
from typing import Any, NamedTuple

from gcomp.support.diagnostics import join_words

_MAX_SEARCH_DISTANCE = 4096

# (scale, offset, divisor) maps a length n to `(scale * n + offset) // divisor`.
Stage = tuple[int, int, int]


def resize(n: int, stages: tuple[Stage, ...]) -> int:
    for scale, offset, divisor in stages:
        n = (scale * n + offset) // divisor
    return n


class SizeExpression(NamedTuple):
    """The length of an axis as a function of the input's length. Adjacent stages are merged where
    possible, so that equivalent paths through a model give equal expressions."""

    stages: tuple[Stage, ...] = ()

    def length(self, n: int) -> int:
        return resize(n, self.stages)

    @property
    def scale(self) -> int:
        return prod([scale for scale, _, _ in self.stages])

    @property
    def divisor(self) -> int:
        return prod([divisor for _, _, divisor in self.stages])

    @property
    def spacing(self) -> Fraction:
        """The distance between adjacent pixels, in input pixels."""
        return Fraction(self.divisor, self.scale)

    def then(self, scale: int, offset: int, divisor: int = 1) -> SizeExpression:
        common = gcd(scale, divisor)
        stage = scale, offset, divisor = scale // common, offset // common, divisor // common
        if self.stages:
            last_scale, last_offset, last_divisor = self.stages[-1]
            if scale == 1 or last_divisor == 1:
                offset = scale * last_offset + offset * last_divisor
                merged = scale * last_scale, offset, divisor * last_divisor
                return SizeExpression(self.stages[:-1]).then(*merged)
        return self if stage == (1, 0, 1) else SizeExpression((*self.stages, stage))

    def format(self, symbol: str) -> str:
        """Return the expression as text, in which `symbol` is the input's length."""
        text = symbol
        for scale, offset, divisor in self.stages:
            text = f"{scale} * {text if text == symbol else f'({text})'}" if scale != 1 else text
            text += f" {'+' if offset > 0 else '-'} {abs(offset)}" * bool(offset)
            text = f"{f'({text})' if offset else text} // {divisor}" if divisor != 1 else text
        return text

    def never_equals(self, other: SizeExpression) -> bool:
        period = self.divisor * other.divisor
        return self.spacing != other.spacing or (
            period <= _MAX_SEARCH_DISTANCE and all(self.length(n) != other.length(n) for n in range(period))
        )


class SizeConstraint(NamedTuple):
    """One layer's constraint on one axis. `reach` is the window's extent minus the total padding.

    A `centred` window must leave a remainder of exactly `slack` pixels, or a reflection would shift its
    sample points. A `hexagonal` window must also sample the centre. If an argument of the layer gives the
    window's `extent` directly, `extent_argument` names it.
    """

    layer: str
    side: SizeExpression
    reach: int
    stride: int
    min_length: int
    centred: bool
    remainder: int = 0
    hexagonal: bool = False
    extent: int = 0
    extent_argument: str = ""

    def get_remainder(self, n: int) -> int:
        return (self.side.length(n) - self.reach) % (2 * self.stride if self.hexagonal else self.stride)

    def fits(self, n: int) -> bool:
        return self.side.length(n) >= self.min_length and not (
            self.centred and self.get_remainder(n) != self.remainder
        )


def describe_violation(
    constraints: Sequence[SizeConstraint], n: int, axis: str, name: str
) -> tuple[str, str]:
    """Return the error and the hint for input `name`, whose length n on `axis` is invalid.

    `constraints` are those of the whole model, so that each suggestion satisfies its later layers too.
    """
    window = next(window for window in constraints if not window.fits(n))
    length = window.side.length(n)
    reason = f"`{window.layer}` has input {axis} {length}, "
    if length < window.min_length:
        reason += f"but requires at least {window.min_length}"
    elif window.hexagonal:
        reason += f"for which stride {window.stride} skips the hexagon's centre or corners, "
        reason += "which breaks the symmetry"
    else:
        reason += f"which leaves remainder {window.get_remainder(n)} with stride {window.stride}: "
        reason += "its samples lie off centre, which breaks the symmetry"

    def find_valid_sizes(candidates: Iterable[int], count: int) -> list[int]:
        return list(islice((m for m in candidates if all(c.fits(m) for c in constraints)), count))

    below = find_valid_sizes(range(n - 1, max(n - _MAX_SEARCH_DISTANCE, 0), -1), 1)
    sizes = [str(m) for m in below + find_valid_sizes(range(n + 1, n + _MAX_SEARCH_DISTANCE), 2 - len(below))]
    hints = [f"give `{name}` a {axis} of {' or '.join(sizes)}, not {n}"] if sizes else []
    if length >= window.min_length and not window.hexagonal:
        hints[:0] = _suggest_extents([c for c in constraints if not c.fits(n)], n)
        hints.append("allow it with `inexact=true` on that layer")
    return reason, "; or ".join(hints)


def _suggest_extents(violated: Sequence[SizeConstraint], n: int) -> list[str]:
    """A window that grows by its excess remainder is centred, and changes the size of no later grid."""
    layers: dict[str, list[str]] = {}
    for window in violated:
        growth = window.get_remainder(n) - window.remainder
        if not window.extent_argument or growth <= 0 or window.side.length(n) < window.min_length:
            return []
        layers.setdefault(f"{window.extent_argument} {window.extent + growth}", []).append(
            f"`{window.layer}`"
        )
    return ["use " + ", and ".join(f"{extent} in {join_words(names)}" for extent, names in layers.items())]


def get_axis_names(rank: int) -> tuple[str, ...]:
    return ("depth", "height", "width")[-rank:]


def count_hexagon_cells(side: Any) -> Any:
    """Return the pixel count of the hexagon centred in a square array with an odd `side`."""
    radius = side // 2
    return 3 * radius * (radius + 1) + 1
