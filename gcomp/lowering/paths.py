"""The paths of a tensor product: e3nn's connection modes and normalisations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import comb, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from gcomp.symbolic.couplings import derive_couplings
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.types import FeatureType, Summand

# From this lane count on, contiguous channels are preferred to a longer strided axis.
MIN_WIDE_LANES = 8


class Connection(NamedTuple):
    """The axes that index the channels of each operand, in row-major order."""

    x: str
    y: str
    out: str
    weight: str
    # Whether only the pairs with u < v take part.
    triangular: bool = False


CONNECTIONS = {
    "uvw": Connection("u", "v", "w", "uvw"),
    "uvu": Connection("u", "v", "u", "uv"),
    "uvv": Connection("u", "v", "v", "uv"),
    "uuw": Connection("u", "u", "w", "uw"),
    "uuu": Connection("u", "u", "u", "u"),
    "uvuv": Connection("u", "v", "uv", "uv"),
    "uvu<v": Connection("u", "v", "uv", "uv", triangular=True),
    "u<vw": Connection("u", "v", "w", "uvw", triangular=True),
}


class Instruction(NamedTuple):
    """One path, with e3nn's names. As in a built e3nn product, `path_weight` is the final coefficient.

    `coupling` is an `[in1, in2, out]` tensor that replaces the Clebsch-Gordan coefficients.
    """

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float
    path_shape: tuple[int, ...] = ()
    coupling: np.ndarray | None = None

    def __str__(self) -> str:
        return f"the instruction {self[:6]}"


class LoopChannels(NamedTuple):
    """One vector loop: the channels of x, y, the output and the weight on lane 0, and their lane strides."""

    lane_count: int
    offsets: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class PathChannels:
    """The channels that one path connects."""

    connection: Connection
    sizes: dict[str, int]

    def _has_pairs(self, axes: str) -> bool:
        return self.connection.triangular and axes.startswith("uv")

    def shape(self, axes: str) -> tuple[int, ...]:
        sizes = tuple(self.sizes[axis] for axis in axes)
        return (comb(sizes[0], 2), *sizes[2:]) if self._has_pairs(axes) else sizes

    def count(self, axes: str) -> int:
        return prod(self.shape(axes))

    def get_index(self, axes: str, at: dict[str, int]) -> int:
        """Return the row-major index of the point `at` in the operand with these `axes`."""
        index = 0
        if self._has_pairs(axes):
            index, axes = at["u"] * self.sizes["v"] - comb(at["u"] + 2, 2) + at["v"], axes[2:]
        for axis in axes:
            index = index * self.sizes[axis] + at[axis]
        return index

    @property
    def is_compatible(self) -> bool:
        """Whether the mode can connect these multiplicities."""
        u, v, w = (self.sizes[axis] for axis in "uvw")
        counts = [self.count(axes) for axes in self.connection[:3]]
        return counts == [u, v, w] and (u == v or not self.connection.triangular)

    @property
    def weights(self) -> int:
        return self.count(self.connection.weight)

    @property
    def term_count(self) -> int:
        """The number of products that add up in one channel of the output."""
        return self.count("".join(a for a in self.connection.weight if a not in self.connection.out))

    @property
    def lane_axis(self) -> str:
        """The longest axis, or a wide one that is innermost in both the output and the weights.

        Never u in a triangular mode, where the channel stride along u is not constant.
        """
        axes = self.connection.weight
        if axes[-1] in self.connection.out and self.sizes[axes[-1]] >= MIN_WIDE_LANES:
            return axes[-1]
        return max(reversed(axes[self.connection.triangular :]), key=self.sizes.__getitem__)

    @property
    def loop_count(self) -> int:
        """An upper bound on the number of vector loops."""
        return prod(self.sizes[axis] for axis in self.connection.weight if axis != self.lane_axis)

    def iter_loops(self) -> Iterator[LoopChannels]:
        lane, triangular = self.lane_axis, self.connection.triangular
        others = self.connection.weight.replace(lane, "")
        for point in product(*(range(self.sizes[axis]) for axis in others)):
            at = dict(zip(others, point))
            start = at["u"] + 1 if triangular and lane == "v" else 0
            lane_count = self.sizes[lane] - start
            if lane_count <= 0 or (triangular and at["u"] >= at.get("v", start)):
                continue
            offsets, next_offsets = (
                tuple(self.get_index(axes, at | {lane: n}) for axes in self.connection[:4])
                for n in (start, start + (lane_count > 1))
            )
            yield LoopChannels(lane_count, offsets, tuple(b - a for a, b in zip(offsets, next_offsets)))


class Operands(NamedTuple):
    x: FeatureType
    y: FeatureType
    out: FeatureType

    def get_summands(self, indices: Sequence[Any]) -> list[Summand]:
        """Return one summand of each operand. `indices` may be an `Instruction`."""
        return [type.summands[index] for type, index in zip(self, indices)]

    def _connect(self, indices: Sequence[Any], mode: str) -> PathChannels:
        sizes = (summand.multiplicity for summand in self.get_summands(indices))
        return PathChannels(CONNECTIONS[mode], dict(zip("uvw", sizes)))

    def channels(self, path: Instruction) -> PathChannels:
        """Return the channels that `path` connects. Raises ValueError if it does not match the types."""
        if path.connection_mode not in CONNECTIONS:
            raise ValueError(f"{path}: the connection mode should be one of {', '.join(CONNECTIONS)}")
        for name, type, index in zip(path._fields, self, path[:3]):
            if not 0 <= index < len(type.summands):
                raise ValueError(f"{path}: {name} should be at least 0 and below {len(type.summands)}")
        x, y, out = self.get_summands(path)
        first, second, result = x.representation, y.representation, out.representation
        if isinstance(first, Irrep) and isinstance(second, Irrep) and result not in first * second:
            products = ", ".join(map(str, first * second))
            raise ValueError(f"{path}: {x} times {y} holds {products}, and no {result}")
        shape = (first.dim, second.dim, result.dim)
        if path.coupling is not None and path.coupling.shape != shape:
            raise ValueError(f"{path}: the coupling should have the shape {shape}, got {path.coupling.shape}")
        channels = self._connect(path, path.connection_mode)
        if not channels.is_compatible:
            raise ValueError(f"{path}: this mode cannot connect the multiplicities of {x} and {y} to {out}")
        if not path.has_weight and channels.connection.out == "w" and out.multiplicity > 1:
            raise ValueError(f"{path}: without weights, all channels of {out} would be equal")
        return channels

    def count_path_weights(self, paths: Sequence[Instruction]) -> list[int]:
        return [self.channels(path).weights if path.has_weight else 0 for path in paths]

    def iter_paths(self, mode: str, has_weight: bool) -> Iterator[Instruction]:
        """Yield each path that `mode` can connect, by the summands of x, y and out, then by coupling."""
        for i, j, k in product(*(range(len(type.summands)) for type in self)):
            if self._connect((i, j, k), mode).is_compatible:
                for coupling in derive_couplings(*(s.representation for s in self.get_summands((i, j, k)))):
                    yield Instruction(i, j, k, mode, has_weight, 1.0, coupling=coupling)


class Normalization(NamedTuple):
    """e3nn's options. Each variance list has one entry for each summand, 1 by default."""

    irrep_normalization: str
    path_normalization: str
    in1_var: Sequence[float] | None = None
    in2_var: Sequence[float] | None = None
    out_var: Sequence[float] | None = None


def normalize_paths(operands: Operands, paths: Sequence[Instruction], options: Normalization) -> list[float]:
    """Return the final coefficient of each path, given its relative `path_weight`."""
    x_var, y_var, out_var = map(_validate_variances, options._fields[2:], options[2:], operands)
    variances = [operands.channels(path).term_count * x_var[path.i_in1] * y_var[path.i_in2] for path in paths]
    coefficients = []
    for path, variance in zip(paths, variances):
        if not path.path_weight >= 0:
            raise ValueError(f"{path}: the path weight scales a variance, so it should be 0 or more")
        x, y, out = (summand.representation.dim for summand in operands.get_summands(path))
        fan_in = [v for other, v in zip(paths, variances) if other.i_out == path.i_out]
        gain = _select_option(options, "irrep_normalization", component=out, norm=x * y, none=1)
        by_path = variance * len(fan_in)
        divisor = _select_option(options, "path_normalization", element=sum(fan_in), path=by_path, none=1)
        coefficients.append(sqrt(gain / (divisor or 1) * out_var[path.i_out] * path.path_weight))
    return coefficients


def _select_option(options: Normalization, name: str, **choices: float) -> float:
    chosen = getattr(options, name)
    if chosen not in choices:
        raise ValueError(f"{name} should be one of {', '.join(choices)}; got {chosen!r}")
    return choices[chosen]


def _validate_variances(name: str, variances: Sequence[float] | None, type: FeatureType) -> list[float]:
    values = [1.0] * len(type.summands) if variances is None else list(map(float, variances))
    if len(values) != len(type.summands) or not all(value >= 0 for value in values):
        raise ValueError(f"{name} should hold {len(type.summands)} variances, one a summand; got {values}")
    return values
