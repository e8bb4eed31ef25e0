"""Writes `molecules.extxyz`: small molecules in motion, with the energies and forces of SevenNet-0.

The labels are a model's predictions, not quantum chemistry. It needs `pip install sevenn`.
"""

from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from sevenn.calculator import SevenNetCalculator

MOLECULES = ["CH3CH2OH", "CH3CHO", "CH3CONH2", "H3CNH2"]
FRAMES, STEPS_BETWEEN, KELVIN = 100, 4, 900


def generate_labelled_frames(name, calculator):
    atoms, rng = molecule(name), np.random.default_rng(0)
    atoms.rattle(0.03, rng=rng)
    atoms.calc = calculator
    # Strong friction makes frames differ within few steps.
    dynamics = Langevin(
        atoms, 1.5 * units.fs, temperature_K=KELVIN, friction=0.05 / units.fs, fixcm=False, rng=rng
    )
    for _ in range(FRAMES):
        dynamics.run(STEPS_BETWEEN)
        frame = ase.Atoms(atoms.symbols, atoms.positions, info={"labelled_by": "SevenNet-0"})
        frame.calc = SinglePointCalculator(
            frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces()
        )
        yield frame


def main():
    calculator = SevenNetCalculator("7net-0", device="cpu")
    frames = [frame for name in MOLECULES for frame in generate_labelled_frames(name, calculator)]
    ase.io.write(Path(__file__).parent / "molecules.extxyz", frames)


if __name__ == "__main__":
    main()
