"""The irreps of SO(2) and O(2), in escnn's conventions, and the same rotations in their finite subgroups."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from gcomp.symbolic.groups import FiniteGroup, GroupError
from gcomp.symbolic.roots import round_to_roots

PLANAR_GROUPS = ("SO2", "O2")


@dataclass(frozen=True, order=True)
class PlanarIrrep:
    """An irrep of `group`, which is SO2 or O2. A reflection multiplies frequency 0 by `parity`."""

    group: str
    frequency: int
    parity: int = 1

    @property
    def dim(self) -> int:
        return 2 if self.frequency else 1

    @property
    def is_trivial(self) -> bool:
        return (self.frequency, self.parity) == (0, 1)

    @property
    def is_permutation(self) -> bool:
        return self.is_trivial

    @property
    def is_signed_permutation(self) -> bool:
        return self.frequency == 0

    @property
    def commutant_dim(self) -> int:
        """The number of independent maps to itself. Without reflections, a rotation commutes too."""
        return self.dim if self.group == "SO2" else 1

    def get_matrix(self, element: np.ndarray) -> np.ndarray:
        """Return the representation matrix of the orthogonal 2x2 matrix `element`."""
        is_reflection = bool(np.linalg.det(element) < 0)
        if not self.frequency:
            return np.full((1, 1), float(self.parity**is_reflection))
        return build_planar_matrix(self.frequency * np.arctan2(element[1, 0], element[0, 0]), is_reflection)

    def __str__(self) -> str:
        if self.frequency:
            return f"frequency({self.frequency})"
        return "trivial" if self.is_trivial else "pseudoscalar"


def build_planar_matrix(angle: float, is_reflection: bool = False) -> np.ndarray:
    """Return the counterclockwise rotation by `angle`, after diag(1, -1) if `is_reflection`."""
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.array([[cosine, -sine], [sine, cosine]]) * [1, -1 if is_reflection else 1]


def is_polygon_group(group: FiniteGroup) -> bool:
    """Whether `group` is C(n) or D(n), or one of these embedded in another group without a lattice."""
    return not group.rank and bool(re.fullmatch(r"[CD]\(\d+\)", group.name))


@cache
def list_planar_elements(group: FiniteGroup) -> tuple[tuple[Fraction, bool], ...]:
    """Return the angle of each element, as a fraction of 360 degrees, and whether it is a reflection."""
    if is_polygon_group(group):
        count = int(group.name[2:-1])
        return tuple((Fraction(index % count, count), index >= count) for index in range(group.order))
    if group.rank != 2:
        raise GroupError(f"{group} is no group of rotations and reflections of the plane")
    matrices = group.orthogonal_matrices
    # The angles of a planar lattice are multiples of 30 degrees.
    steps = np.rint(np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0]) * 6 / np.pi).astype(int).tolist()
    return tuple(zip((Fraction(step, 12) for step in steps), (np.linalg.det(matrices) < 0).tolist()))


def compute_frequency_matrices(group: FiniteGroup, frequency: int) -> np.ndarray:
    """Return the `[order, 2, 2]` matrices of `frequency`. Equal angles give equal bits."""
    angles = ((2 * np.pi * (frequency * turns % 1), flip) for turns, flip in list_planar_elements(group))
    return round_to_roots(np.array([build_planar_matrix(*pair) for pair in angles]))
