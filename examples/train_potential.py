"""Trains a potential on the energies and forces of an extxyz file, plots its errors, and runs dynamics.

The default file is model-labelled by SevenNet-0: see molecules.md. Units are eV and Å.
"""

import re
from pathlib import Path
from typing import Annotated

import ase.io
import numpy as np
import torch
import typer
from ase import units
from ase.data import atomic_numbers, covalent_radii
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure
from rich.progress import track

import gcomp
from gcomp.atoms import predict
from gcomp.atoms.ase import Calculator, structures
from gcomp.atoms.labels import batch_labels, fit_reference_energies

HERE = Path(__file__).parent
BATCH_SIZE, TEST_FRACTION, LEARNING_RATE, ENERGY_WEIGHT = 8, 0.2, 0.03, 10
STEPS, FEMTOSECONDS, KELVIN = 1000, 0.25, 300
SPEC_HELP = "It needs a model `Potential`, and the constants `elements` and `cutoff`."


def read_frames(path):
    try:
        frames = ase.io.read(path, ":", format="extxyz", do_not_split_by_at_sign=True)
        batch_labels(frames)
    except (OSError, ValueError, KeyError) as error:
        raise typer.BadParameter(f"{path} is no extxyz file with labels: {error}") from error
    if len(frames) < 2:
        raise typer.BadParameter(f"training and testing need 2 structures, but {path} holds {len(frames)}")
    return frames


def create_model(spec, elements, cutoff, training, offsets):
    """Set those constants that `spec` declares. Return the model, and the offsets that it leaves out."""
    numbers = [atomic_numbers[symbol] for symbol in elements]
    graph = structures(training[:1000], elements, cutoff).graph
    constants = {
        "elements": len(elements),
        "cutoff": cutoff,
        "neighbors": max(1, round(graph.num_edges / graph.num_nodes)),
        "numbers": numbers,
        "radii": covalent_radii[numbers],
        "energies": [offsets[symbol] for symbol in elements],
    }
    declared = re.findall(r"^\s*const\s+(\w+)", spec.read_text("utf-8"), re.MULTILINE)
    model = gcomp.load(spec, **{name: constants[name] for name in constants.keys() & declared}).Potential()
    return model, None if "energies" in declared else offsets


def make_batches(frames, elements, cutoff, offsets):
    for start in range(0, len(frames), BATCH_SIZE):
        part = frames[start : start + BATCH_SIZE]
        yield structures(part, elements, cutoff), batch_labels(part, offsets)


def compute_errors(model, batch):
    """In the energy of each atom, and in the forces."""
    (species, vectors, graph, _), labels = batch
    prediction = predict(model, species, vectors, graph)
    return (prediction.energy - labels.energy) / labels.atom_counts, prediction.forces - labels.forces


def train(model, batches, epochs):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, epochs * len(batches))
    for _ in track(range(epochs), description="Training"):
        for index in torch.randperm(len(batches)):
            energy, forces = compute_errors(model, batches[index])
            optimizer.zero_grad()
            (ENERGY_WEIGHT * energy.square().mean() + forces.square().mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()


@torch.no_grad()
def collect_labels_and_errors(model, batches, labels):
    """The energies of each atom and their errors, then the force components and theirs."""
    errors = map(torch.cat, zip(*(compute_errors(model, batch) for batch in batches)))
    pairs = zip((labels.energy / labels.atom_counts, labels.forces), errors)
    return [(label.flatten().numpy(), error.flatten().numpy()) for label, error in pairs]


def run_dynamics(atoms, calculator):
    """The potential and kinetic energy of each atom, step by step, with no thermostat."""
    atoms.calc = calculator
    spread = np.sqrt(atoms.get_masses() * units.kB * KELVIN)
    atoms.set_momenta(spread[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    steps = VelocityVerlet(atoms, FEMTOSECONDS * units.fs).irun(STEPS)
    steps = track(steps, description="Dynamics", total=STEPS + 1)
    return np.array([(atoms.get_potential_energy(), atoms.get_kinetic_energy()) for _ in steps]).T / len(
        atoms
    )


def plot(path, energy, forces, potential, kinetic):
    figure = Figure(figsize=(13, 4), layout="constrained")
    *panels, motion = figure.subplots(1, 3)
    quantities = [("Energy above the offsets", "eV/atom"), ("Force component", "eV/Å")]
    for panel, (labels, error), (name, unit) in zip(panels, (energy, forces), quantities):
        panel.axhline(0, color="grey", linewidth=0.8)
        panel.locator_params(axis="x", nbins=5)
        panel.scatter(labels, 1000 * error, s=8, alpha=0.6, linewidths=0)
        title = f"Test set: mean error {1000 * np.abs(error).mean():.1f} m{unit}"
        panel.set(title=title, xlabel=f"{name} ({unit})", ylabel=f"Prediction - label (m{unit})")
    for name, series in {"potential": potential, "kinetic": kinetic, "total": potential + kinetic}.items():
        motion.plot(FEMTOSECONDS * np.arange(len(series)), 1000 * (series - series[0]), label=name)
    motion.set(title="Dynamics at constant energy", xlabel="Time (fs)", ylabel="Change (meV/atom)")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def main(
    data: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = HERE / "molecules.extxyz",
    spec: Annotated[Path, typer.Option(exists=True, dir_okay=False, help=SPEC_HELP)] = HERE / "potential.geq",
    epochs: Annotated[int, typer.Option(min=1)] = 60,
    cutoff: Annotated[float, typer.Option(min=0.5, help="In Å.")] = 4.0,
    picture: Annotated[Path, typer.Option(dir_okay=False, help="Where the plot goes.")] = Path("errors.png"),
):
    """Trains a potential on the energies and forces in DATA, plots its errors, and runs dynamics with it."""
    if not picture.parent.is_dir():
        raise typer.BadParameter(f"there is no directory {picture.parent} for the picture")
    torch.manual_seed(0)
    frames = read_frames(data)
    np.random.default_rng(0).shuffle(frames)
    held_out = max(1, round(TEST_FRACTION * len(frames)))
    test, training = frames[:held_out], frames[held_out:]
    elements = sorted({symbol for frame in frames for symbol in frame.symbols})
    offsets = dict.fromkeys(elements, 0.0) | fit_reference_energies(training)
    model, subtracted = create_model(spec, elements, cutoff, training, offsets)

    train(model, list(make_batches(training, elements, cutoff, subtracted)), epochs)
    batches = make_batches(test, elements, cutoff, subtracted)
    energy, forces = collect_labels_and_errors(model, batches, batch_labels(test, offsets))
    potential, kinetic = run_dynamics(test[0].copy(), Calculator(model, elements, cutoff))
    plot(picture, energy, forces, potential, kinetic)
    print(f"Trained on {len(training)} structures and tested on {len(test)}. The plot is in {picture}.")
    print(f"Mean energy error (meV/atom): {1000 * np.abs(energy[1]).mean():.1f}")
    print(f"Mean force error (meV/Å): {1000 * np.abs(forces[1]).mean():.1f}")
    print(f"Mean force component (meV/Å): {1000 * np.abs(forces[0]).mean():.1f}")
    print(f"Range of the kinetic energy in {STEPS} steps (meV/atom): {1000 * np.ptp(kinetic):.2f}")
    print(f"Range of the total energy in {STEPS} steps (meV/atom): {1000 * np.ptp(potential + kinetic):.2f}")


if __name__ == "__main__":
    typer.run(main)
