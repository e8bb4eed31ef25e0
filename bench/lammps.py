"""SevenNet-0 on silicon in LAMMPS: `mpirun -np 2 python -m bench.lammps [scaling] [conservation]`.

Set the allocator's variables of `bench/process.py` in the environment of `mpirun`.
"""

import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from lammps import lammps
from mpi4py import MPI

from bench import hosts
from gcomp.atoms.lammps import attach, save_model
from gcomp.interop import convert_potential

_WORLD = MPI.COMM_WORLD
_ROUND_COUNT, _STEPS_PER_ROUND = 5, 2
_COMMANDS = """
units metal
lattice diamond 5.43
region box block 0 {} 0 {} 0 {}
create_box 1 box
create_atoms 1 box
mass 1 28.0855
displace_atoms all random 0.05 0.05 0.05 1 units box
pair_style mliap unified {path} 0
pair_coeff * * Si
velocity all create 1000 1 loop geom
fix dynamics all nve
timestep 0.001
thermo_style custom step pe ke etotal
run 1
"""


def create_simulation(communicator: Any, path: str, cell_counts: tuple[int, int, int]) -> Any:
    instance = lammps(comm=communicator, cmdargs=["-log", "none", "-screen", "none"])
    instance.transport = attach(instance)
    instance.commands_string(_COMMANDS.format(*cell_counts, path=path))
    return instance


def wait_for_ranks() -> None:
    """Unlike a barrier, it leaves the core idle."""
    request = _WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def time_step(instance: Any) -> float:
    start = time.perf_counter()
    instance.command(f"run {_STEPS_PER_ROUND} pre no post no")
    return (time.perf_counter() - start) / _STEPS_PER_ROUND


def measure_scaling(path: str) -> str:
    """One rank and all ranks take turns."""
    serial = create_simulation(MPI.COMM_SELF, path, (7, 6, 6)) if _WORLD.rank == 0 else None
    wait_for_ranks()
    parallel, rounds = create_simulation(_WORLD, path, (7, 6, 6)), []
    for _ in range(_ROUND_COUNT):
        serial_seconds = time_step(serial) if serial else 0
        wait_for_ranks()
        rounds.append((serial_seconds, time_step(parallel)))
    first, second = (1e3 * statistics.median(seconds) for seconds in zip(*rounds))
    low, middle, high = statistics.quantiles([a / b for a, b in rounds], method="inclusive")
    return (
        f"{parallel.get_natoms()} atoms: {first:.0f} ms a step on 1 rank, {second:.0f} on {_WORLD.size}; "
        f"{middle:.2f}x ({low:.2f} to {high:.2f}); rank 0 sends {parallel.transport.sent_bytes} bytes a step"
    )


def measure_conservation(path: str) -> str:
    instance, energies = create_simulation(_WORLD, path, (3, 3, 3)), []
    for _ in range(100):
        instance.command("run 10 pre no post no")
        energies.append([instance.get_thermo(name) / instance.get_natoms() for name in ("etotal", "ke")])
    totals, kinetic = zip(*energies)
    drift = statistics.mean(totals[-20:]) - statistics.mean(totals[:20])
    return (
        f"{instance.get_natoms()} atoms, 1000 steps of 1 fs, in meV an atom: the total energy spans "
        f"{1e3 * (max(totals) - min(totals)):.4f} and drifts by {1e3 * drift:.4f}; "
        f"the kinetic energy is {1e3 * statistics.mean(kinetic):.0f}"
    )


def main() -> None:
    torch.set_num_threads(1)
    measurements = {"scaling": measure_scaling, "conservation": measure_conservation}
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/sevennet.pt"
        save_model(convert_potential(hosts.load_sevennet_0()), path)
        for name in sys.argv[1:] or measurements:
            report = measurements[name](path)
            if _WORLD.rank == 0:
                print(report, flush=True)


if __name__ == "__main__":
    main()
