"""The running instances of LAMMPS. ML-IAP gives a model neither the IDs of atoms nor the communicator."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gcomp.atoms.lammps.transports import MpiTransport

MISSING_ATTACHMENT = """the model passes messages between ghost atoms, so it needs gcomp.atoms.lammps.attach.
Call attach(lmp) in a Python driver, or put these lines in the input file:
    python attach input 1 SELF format p here "from gcomp.atoms.lammps import attach"
    python attach invoke"""

_attachments: WeakKeyDictionary[Any, tuple[MpiTransport, torch.device]] = WeakKeyDictionary()
# The only reference to the wrapper of an input file's `SELF`
_embedded_instance = None


def attach(instance: Any, device: torch.device | str = "cpu") -> MpiTransport:
    """Let models exchange ghost atoms in `instance`, a `lammps.lammps` or an input file's `SELF`, and run
    them on `device`. Every rank must call it. The result counts the `sent_bytes` of the last step."""
    import lammps
    from lammps import mliap

    global _embedded_instance
    _embedded_instance = None
    if not isinstance(instance, lammps.lammps):
        instance = _embedded_instance = lammps.lammps(ptr=instance)
    elif "mliap_unified_couple" not in (*sys.builtin_module_names, *sys.modules):
        mliap.activate_mliappy(instance)
        if instance.has_package("KOKKOS"):
            mliap.activate_mliappy_kokkos(instance)
    from mpi4py import MPI

    communicator = instance.get_mpi_comm() if instance.has_mpi_support else MPI.COMM_SELF
    if communicator is None:
        raise RuntimeError("LAMMPS and mpi4py must be built with the same MPI library")
    _attachments[instance] = MpiTransport(communicator), torch.device(device)
    return _attachments[instance][0]


def find_attachment(data: Any) -> tuple[Any, MpiTransport, torch.device] | None:
    """Return the open instance whose forces `data` points to, with its transport and its device."""
    for instance, (transport, device) in reversed(list(_attachments.items())):
        is_candidate = instance.lmp and instance.extract_setting("nall") == data.ntotal
        if is_candidate and (
            not data.ntotal or instance.numpy.extract_atom("f", nelem=1).ctypes.data == data.f.ctypes.data
        ):
            return instance, transport, device
    return None
