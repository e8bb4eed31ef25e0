"""Dynamics of a silicon crystal with SevenNet-0, before and after `gcomp.accelerate`.

Needs `pip install sevenn matplotlib`. Writes a plot of the total energy and of the time that each step takes.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from sevenn.calculator import SevenNetCalculator

import gcomp


def simulate(calculator, cells, steps):
    """The total energy after each step, in eV an atom, and the seconds that the step took."""
    crystal = bulk("Si", cubic=True).repeat(cells)
    thermal = np.sqrt(crystal.get_masses()[:, None] * units.kB * 600)
    crystal.set_momenta(thermal * np.random.default_rng(0).standard_normal((len(crystal), 3)))
    crystal.calc = calculator
    dynamics = VelocityVerlet(crystal, timestep=2 * units.fs)
    energies, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        dynamics.step()
        seconds.append(time.perf_counter() - start)
        energies.append(crystal.get_total_energy() / len(crystal))
    return np.array(energies), np.array(seconds)


def plot(runs, path):
    figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
    start = runs["sevenn"][0][0]
    for (name, (energies, seconds)), style in zip(runs.items(), ("-", "--", ":")):
        top.plot(1000 * (energies - start), style, label=name)
        bottom.semilogy(1000 * seconds, style)
    top.set(ylabel="total energy (meV an atom)")
    bottom.set(xlabel="step", ylabel="time a step (ms)")
    top.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=3, help="cubic cells of 8 atoms along each side")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="accelerate_sevennet.png")
    options = parser.parse_args()

    calculator = SevenNetCalculator("7net-0")
    runs = {"sevenn": simulate(calculator, options.cells, options.steps)}
    for name, tabulate in (("gcomp", False), ("gcomp, tabulated", True)):
        gcomp.accelerate(calculator.model, tabulate=tabulate)
        runs[name] = simulate(calculator, options.cells, options.steps)
    print(gcomp.interop.report(calculator.model))
    for name, (energies, seconds) in runs.items():
        gap = np.abs(energies - runs["sevenn"][0]).max()
        print(f"{name}: {1000 * np.median(seconds):.0f} ms a step, within {gap:.0e} eV an atom of sevenn")
    plot(runs, options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
