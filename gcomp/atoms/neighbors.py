"""The edges of an ASE structure."""

import math

import numpy as np
from ase import Atoms
from vesin import NeighborList


class NeighborSearch:
    """It searches within `cutoff + skin`, and again only after an atom has moved by half of `skin` or the
    cell has changed."""

    def __init__(self, cutoff: float, skin: float = 0) -> None:
        if not 0 <= skin < math.inf:
            raise ValueError(f"skin should be a length of 0 or more, got {skin}")
        # With one thread the order of the edges, and so of all sums, is the same in every run.
        self._list = NeighborList(cutoff=cutoff, full_list=True, sorted=True, skin=skin, n_threads=1)

    def __reduce__(self) -> tuple[type, tuple[float, float]]:
        return NeighborSearch, (self._list.cutoff, self._list.skin)

    def find_edges(self, atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
        """Return the edge index and the vectors, in float64 for accuracy far from the origin."""
        if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
            raise ValueError("the structure has a position or a cell vector that is not finite")
        if atoms.pbc.any() and np.linalg.matrix_rank(atoms.cell.array[atoms.pbc]) < atoms.pbc.sum():
            raise ValueError(
                f"pbc is {atoms.pbc.tolist()}, but the cell does not span those axes: {atoms.cell}"
            )
        receivers, senders, vectors = self._list.compute(atoms.positions, atoms.cell.array, atoms.pbc, "ijD")
        return np.stack([senders, receivers]), vectors
