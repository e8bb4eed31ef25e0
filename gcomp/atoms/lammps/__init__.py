"""Potentials as the pair style `mliap unified` of LAMMPS. Needs `gcomp[lammps]`."""

from gcomp.atoms.lammps.attachment import attach
from gcomp.atoms.lammps.pair_style import save_model

__all__ = ["attach", "save_model"]
