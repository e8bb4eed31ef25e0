"""Runs on each MPI rank: `lammps_driver.py DIRECTORY NAME...`. For each name it runs the commands of NAME.in,
which read NAME.data, and writes the final structure with its results to NAME.RANKS.npz."""

import sys
from pathlib import Path

import numpy as np
from lammps import lammps
from mpi4py import MPI

from gcomp.atoms.lammps import attach

for name in sys.argv[2:]:
    with lammps(cmdargs=["-log", "none", "-screen", "none"]) as instance:
        attach(instance)
        instance.file(str(Path(sys.argv[1], f"{name}.in")))
        count = instance.extract_setting("nlocal")
        results = {
            "positions": np.reshape(instance.gather_atoms("x", 1, 3), (-1, 3)),
            "forces": np.reshape(instance.gather_atoms("f", 1, 3), (-1, 3)),
            "energies": np.array(instance.gather("c_energies", 1, 1)),
            "first_ranks": np.array(instance.gather("f_first_ranks", 1, 1)),
            "last_ranks": np.array(instance.gather("c_ranks", 1, 1)),
            "energy": instance.get_thermo("pe"),
            "pressure": instance.numpy.extract_compute("virial", 0, 1),
            "owned_counts": MPI.COMM_WORLD.allgather(count),
        }
        if MPI.COMM_WORLD.rank == 0:
            np.savez(Path(sys.argv[1], f"{name}.{MPI.COMM_WORLD.size}.npz"), **results)
