"""Trains the attention network on the dipoles of shaken G2 molecules, and tests it on new shapes and poses.

The labels follow a toy rule, not quantum chemistry: charge moves along bonds, toward electronegative atoms.
"""

from pathlib import Path

import numpy as np
import torch
from ase.collections import g2
from rich.progress import track

import gcomp
from gcomp.atoms.ase import structures

ELECTRONEGATIVITY = {"H": 2.20, "C": 2.55, "N": 3.04, "O": 3.44}
ELEMENTS, CUTOFF, STEPS, BATCH_SIZE = list(ELECTRONEGATIVITY), 3.0, 1000, 16
MOLECULES = [atoms for atoms in g2 if len(atoms) > 1 and set(atoms.symbols) <= set(ELEMENTS)]


def compute_dipole(atoms):
    pull = np.array([ELECTRONEGATIVITY[symbol] for symbol in atoms.symbols])
    bonds = 1 / (1 + np.exp(5 * (atoms.get_all_distances() - 1.7)))
    return (bonds * (pull - pull[:, None])).sum(1) @ atoms.positions


def sample_batch(count, rng, rotate=False):
    """The model's arguments, and the dipoles."""
    frames = [MOLECULES[number].copy() for number in rng.integers(len(MOLECULES), size=count)]
    for frame in frames:
        frame.rattle(0.05, rng=rng)
        if rotate:
            frame.rotate(rng.uniform(0, 360), rng.normal(size=3))
    species, vectors, graph, _ = structures(frames, ELEMENTS, CUTOFF)
    return (species, vectors, graph), torch.tensor(
        np.array([compute_dipole(frame) for frame in frames])
    ).float()


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = gcomp.load(Path(__file__).with_name("attention.geq"), cutoff=CUTOFF).Dipole()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, STEPS)
    for _ in track(range(STEPS), description="Training"):
        arguments, dipoles = sample_batch(BATCH_SIZE, rng)
        optimizer.zero_grad()
        (model(*arguments) - dipoles).norm(dim=1).mean().backward()
        optimizer.step()
        schedule.step()
    arguments, dipoles = sample_batch(500, rng, rotate=True)
    error = (model(*arguments) - dipoles).norm(dim=1).mean() / dipoles.norm(dim=1).mean()
    print(f"Mean error in new shapes and poses, as a share of the mean dipole: {error:.1%}")


if __name__ == "__main__":
    main()
