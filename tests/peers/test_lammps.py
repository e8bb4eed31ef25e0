"""The real LAMMPS, on several MPI ranks, against the ASE calculator."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.io import write

from gcomp.atoms.ase import Calculator
from gcomp.atoms.lammps import save_model
from tests.atoms.potentials import CUTOFF, ELEMENTS, Springs, create_small_model

pytest.importorskip("lammps")

ATTACH = """python attach input 1 SELF format p here "from gcomp.atoms.lammps import attach"
python attach invoke
"""
COMMANDS = """units metal
atom_modify map yes
processors * 1 1
read_data {directory}/{name}.data
pair_style mliap unified {directory}/{model}.pt 0
pair_coeff * * {elements}
neighbor 0.6 bin
compute energies all pe/atom
compute ranks all property/atom proc
compute virial all pressure NULL virial
compute total all reduce sum c_energies c_ranks
fix first_ranks all store/state 0 c_ranks
thermo_style custom step pe c_virial c_total[*]
velocity all set 200 0 0
fix dynamics all nve
run {step_count}
"""


def create_crystal(repeats=(4, 2, 2)):
    structure = bulk("CuO", "rocksalt", a=4.2, cubic=True).repeat(repeats)
    structure.symbols[3::7] = "H"
    structure.rattle(0.1, seed=0)
    return structure


def create_triclinic_crystal():
    structure = create_crystal((3, 1, 1))
    structure.set_cell(structure.cell @ [[1, 0, 0], [0.3, 1, 0], [-0.2, 0.1, 1]], scale_atoms=True)
    return structure


def create_slab():
    structure = create_crystal((2, 1, 1))
    structure.cell[0, 0] = 40
    structure.translate([6, 0, 0])
    return structure


# The structure and the step count. The crystal has enough edges on each rank for pairs.
CASES = {
    "crystal": (create_crystal, 12),
    "triclinic": (create_triclinic_crystal, 12),
    "slab": (create_slab, 0),
}


def run_mpi(rank_count, *command):
    environment = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    options = ["--oversubscribe", "--mca", "btl", "self,sm", "--mca", "mpi_yield_when_idle", "1"]
    arguments = ["mpirun", *options, "-np", str(rank_count), *map(str, command)]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=600)


def write_input(directory, name, structure, model="small", step_count=0, elements=ELEMENTS, prefix=""):
    write(directory / f"{name}.data", structure, format="lammps-data", specorder=elements, masses=True)
    arguments = {"directory": directory, "name": name, "model": model, "step_count": step_count}
    (path := directory / f"{name}.in").write_text(
        prefix + COMMANDS.format(elements=" ".join(elements), **arguments)
    )
    return path


def run_input_file(rank_count, path):
    return run_mpi(rank_count, "lmp", "-log", "none", "-in", path)


def check_results(directory, name, rank_count, initial, calculator, tolerance):
    results = np.load(directory / f"{name}.{rank_count}.npz")
    structure = Atoms(
        initial.numbers, results["positions"], cell=initial.cell, pbc=True, calculator=calculator
    )
    stress = -results["pressure"][[0, 1, 2, 5, 4, 3]] * units.bar
    assert np.abs(results["forces"]).max() > 0.01
    assert results["forces"] == pytest.approx(structure.get_forces(), abs=tolerance)
    assert results["energies"] == pytest.approx(structure.get_potential_energies(), abs=tolerance)
    assert results["energy"] == pytest.approx(structure.get_potential_energy(), rel=tolerance)
    # LAMMPS converts eV to bar with eight digits.
    assert stress == pytest.approx(structure.get_stress(), rel=1e-6, abs=tolerance)
    return results


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model, directory = create_small_model(), tmp_path_factory.mktemp("lammps")
    save_model(model, directory / "small.pt", ELEMENTS, CUTOFF)
    save_model(Springs(), directory / "springs.pt", ELEMENTS, CUTOFF)
    return model, directory


@pytest.mark.parametrize("rank_count", [1, 2, 4])
def test_ranks_match_the_calculator(saved_model, rank_count):
    model, directory = saved_model
    for name, (create, step_count) in CASES.items():
        write_input(directory, name, create(), step_count=step_count)
    process = run_mpi(rank_count, "python", Path(__file__).with_name("lammps_driver.py"), directory, *CASES)
    assert process.returncode == 0, process.stdout + process.stderr
    for name, (create, step_count) in CASES.items():
        results = check_results(
            directory, name, rank_count, create(), Calculator(model, ELEMENTS, CUTOFF), 1e-9
        )
        if rank_count > 1 and step_count:
            assert (results["first_ranks"] != results["last_ranks"]).any()
        elif rank_count > 1:
            assert results["owned_counts"].min() == 0


@pytest.mark.slow
def test_a_trained_sevennet_matches_its_own_calculator(tmp_path):
    from sevenn.calculator import SevenNetCalculator

    from gcomp.interop import convert_potential

    calculator, structure = SevenNetCalculator("7net-0", device="cpu"), create_triclinic_crystal()
    save_model(convert_potential(calculator.model), tmp_path / "sevennet.pt")
    write_input(tmp_path, "case", structure, "sevennet", 3)
    process = run_mpi(2, "python", Path(__file__).with_name("lammps_driver.py"), tmp_path, "case")
    assert process.returncode == 0, process.stdout + process.stderr
    check_results(tmp_path, "case", 2, structure, calculator, 2e-4)


def test_an_input_file_attaches_and_the_message_without_that_says_how(saved_model):
    _, directory = saved_model
    process = run_input_file(1, write_input(directory, "detached", create_slab()))
    assert process.returncode and all(line in process.stderr for line in ATTACH.splitlines())
    process = run_input_file(1, write_input(directory, "attached", create_slab(), prefix=ATTACH))
    assert process.returncode == 0 and "Loop time" in process.stdout, process.stderr


def test_a_local_model_needs_no_attach(saved_model):
    structure = create_slab()
    process = run_input_file(2, write_input(saved_model[1], "local", structure, "springs"))
    energy = float(process.stdout.split("c_total[2]")[1].split()[1])
    assert energy == pytest.approx(Calculator(Springs(), ELEMENTS, CUTOFF).get_potential_energy(structure))


def test_an_unknown_element_on_one_rank_stops_all_ranks(saved_model):
    structure = create_slab() + Atoms("Fe", [(30, 0, 0)])
    path = write_input(saved_model[1], "iron", structure, elements=[*ELEMENTS, "Fe"], prefix=ATTACH)
    process = run_input_file(2, path)
    assert process.returncode and "holds Fe, but the model knows only O, H, Cu" in process.stderr
