"""The spatial part of a steerable filter: Gaussian rings times circular or spherical harmonics, sampled on
the taps of a kernel. The defaults are escnn's."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from math import sqrt
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.groups import GroupError, make_read_only
from gcomp.symbolic.o3 import clebsch_gordan

MAX_FREQUENCY = 16
# A harmonic whose samples have a smaller sum of squares misses the taps.
MIN_ENERGY = 1e-15
# Samples are rounded, so that kernels do not depend on the last bit of this machine's exp.
DECIMALS = 14


class RingsError(GroupError):
    """`argument` is the name of the option that is invalid."""

    def __init__(self, argument: str, reason: str) -> None:
        super().__init__(reason)
        self.argument = argument


class Rings(NamedTuple):
    """A kernel with `rank` sides of `size` taps. The other fields have an entry for each ring, in pixels."""

    rank: int
    size: int
    dilation: int
    radii: tuple[float, ...]
    sigmas: tuple[float, ...]
    max_frequencies: tuple[int, ...]


class Harmonic(NamedTuple):
    """`values[component, tap]`, with taps in row-major order. The components have a mean energy of 1."""

    radius: float
    frequency: int
    values: np.ndarray


def create_rings(
    rank: int,
    size: int,
    dilation: int = 1,
    radii: Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    frequency_cutoff: float | Sequence[float] | None = None,
) -> Rings:
    """A number as `frequency_cutoff` multiplies each radius. A list has each ring's highest frequency."""
    radii = [n * dilation for n in range((size + 1) // 2)] if radii is None else radii
    if max(radii) > (max_radius := dilation * (size - 1) / 2 * sqrt(rank)):
        reason = (
            f"the ring of radius {max(radii):g} is outside the kernel, whose corners are at {max_radius:.3g}"
        )
        raise RingsError("rings", reason)
    if sigma is None:
        sigma = [0.005 if r == 0 else 0.4 if n == len(radii) else 0.6 for n, r in enumerate(radii, 1)]
    sigmas = sigma if isinstance(sigma, Sequence) else [sigma] * len(radii)
    if frequency_cutoff is None:
        frequency_cutoff = [_get_default_cutoff(rank, size // 2, radius) for radius in radii]
    cutoffs = (
        frequency_cutoff if isinstance(frequency_cutoff, Sequence) else [frequency_cutoff * r for r in radii]
    )
    for name, values in {"sigma": sigmas, "frequency_cutoff": cutoffs}.items():
        if len(values) != len(radii):
            raise RingsError(name, f"`{name}` has {len(values)} entries for {len(radii)} rings")
    if max(cutoffs) >= MAX_FREQUENCY + 1:
        reason = f"a ring has the frequency cutoff {int(max(cutoffs))}, past the limit of {MAX_FREQUENCY}"
        raise RingsError("frequency_cutoff", reason)
    return Rings(rank, size, dilation, tuple(radii), tuple(sigmas), tuple(int(c // 1) for c in cutoffs))


def _get_default_cutoff(rank: int, half_size: int, radius: float) -> float:
    if rank == 3:
        return min(2 * radius, half_size - radius + 2)
    return min(2 * radius, 2 if radius == half_size else 2 * radius - (radius + 1) % 2) if radius else 0


@cache
def sample_harmonics(rings: Rings) -> tuple[Harmonic, ...]:
    """Return the harmonics that reach some tap, by ring and then by frequency."""
    steps = rings.dilation * (np.arange(rings.size) - (rings.size - 1) / 2)
    offsets = np.array(list(product(steps, repeat=rings.rank))).T
    lengths = np.sqrt((offsets**2).sum(axis=0))
    directions, harmonics = offsets / np.where(lengths > 0, lengths, 1), []
    for radius, sigma, max_frequency in zip(rings.radii, rings.sigmas, rings.max_frequencies):
        envelope = np.exp(-0.5 * ((lengths - radius) / sigma) ** 2)
        for frequency, angular in zip(range(max_frequency + 1), _generate_angular_functions(directions)):
            values = envelope * angular
            if (energy := (values**2).sum() / len(values)) > MIN_ENERGY:
                values = (values / sqrt(energy)).round(DECIMALS) + 0.0
                harmonics.append(Harmonic(radius, frequency, make_read_only(values)))
    return tuple(harmonics)


def _generate_angular_functions(directions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `[component, tap]` arrays for each frequency. Mirrored taps get equal absolute values."""
    values = np.ones((1, directions.shape[1]))
    yield values
    for frequency in range(MAX_FREQUENCY):
        if len(directions) == 3:
            coupling = clebsch_gordan(frequency, 1, frequency + 1) * sqrt(2 * frequency + 3)
            values = np.einsum("ijk,it,jt->kt", coupling, values, directions)
        else:
            (x, y), (cosine, sine) = directions, values if frequency else (1, 0)
            values = np.array([cosine * x - sine * y, cosine * y + sine * x])
        yield values
