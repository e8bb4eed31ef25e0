"""The object that `pair_style mliap unified` loads from a file, and calls in each step."""

import copy
import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from gcomp.atoms import settings
from gcomp.atoms.decomposition import compute_domain_gradients, find_requirements
from gcomp.atoms.inputs import bind_inputs, list_input_names
from gcomp.atoms.lammps.attachment import MISSING_ATTACHMENT, find_attachment
from gcomp.atoms.lammps.transports import KokkosTransport, synchronize_device
from gcomp.runtime.domain import Domain, Transport
from gcomp.support.files import write_atomically


def save_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    elements: Sequence[str] | None = None,
    cutoff: float | None = None,
    **inputs: Any,
) -> None:
    """Write a copy of `model` for `pair_style mliap unified PATH 0`, in the units `metal`.

    The arguments are as in `gcomp.atoms.ase.Calculator`. Further `inputs` hold for the whole simulation.
    """
    if not os.fspath(path).endswith((".pt", ".pth")):
        raise ValueError(f"LAMMPS loads a torch file only if its name ends in .pt or .pth; got {path}")
    elements, cutoff = settings.resolve_settings(model, elements, cutoff, "save_model")
    model = copy.deepcopy(model).to("cpu").eval().requires_grad_(False)
    if missing := [name for name in list_input_names(model) if name not in inputs]:
        raise TypeError(f"save_model needs a value for the model's input {missing[0]}")
    settings.check_cutoff(model, cutoff, bind_inputs(model, inputs))
    torch.save(PairStyle(model, elements, cutoff, inputs), buffer := io.BytesIO())
    write_atomically(Path(path), buffer.getvalue())


class PairStyle:
    """Has the interface of `lammps.mliap.mliap_unified_abc.MLIAPUnified`, and can be saved without LAMMPS."""

    ndescriptors = nparams = 1
    # All elements, since LAMMPS would reject any other without naming it. `elems` is the atomic number - 1.
    element_types = tuple(chemical_symbols[1:])

    def __init__(
        self, model: torch.nn.Module, elements: Sequence[str], cutoff: float, inputs: dict[str, Any]
    ) -> None:
        self.model, self.inputs, self.rcutfac = model, inputs, cutoff / 2
        self.species_table = settings.create_species_table(elements)
        # Whether the last step's program could pair edges, which one with tables cannot
        self._has_pairs = True
        self.requirements = find_requirements(
            bind_inputs(model, inputs), len(elements), cutoff, settings.get_reference_tensor(model)
        )

    def compute_descriptors(self, data: Any) -> None:
        """The model has none."""

    def compute_gradients(self, data: Any) -> None:
        """`compute_forces` does all the work."""

    def compute_forces(self, data: Any) -> None:
        try:
            self._compute_forces(data)
        except Exception:
            # LAMMPS would wait for all ranks to fail, while the others wait for this one's messages.
            if find_spec("mpi4py"):
                from mpi4py import MPI

                if MPI.Is_initialized() and MPI.COMM_WORLD.size > 1:
                    traceback.print_exc()
                    sys.stderr.flush()
                    MPI.COMM_WORLD.Abort(1)
            raise

    def _compute_forces(self, data: Any) -> None:
        if data.nlistatoms > data.nlocal:
            raise ValueError("ghost atoms need no neighbours: write `pair_style mliap unified FILE 0`")
        elements = _read_array(data, "elems", data.ntotal)
        # LAMMPS gives -1 for the atoms of other pair styles. They have no edges, so any species will do.
        numbers = elements.cpu().numpy() + 1
        numbers[numbers == 0] = self.species_table.argmax()
        species = settings.look_up_species(numbers, self.species_table)
        senders, receivers = (_read_array(data, name, data.npairs) for name in ("pair_j", "pair_i"))
        device, is_symmetric = elements.device, self.requirements.needs_symmetry
        transport: Transport | None = None
        if is_kokkos := hasattr(data, "forward_exchange"):
            # A rank without atoms still relays ghosts. The extra node keeps the model's tensors non-empty.
            transport, species = KokkosTransport(data), np.append(species, 0)
        elif attachment := find_attachment(data):
            instance, transport, device = attachment
            ids = instance.numpy.extract_atom("id", nelem=data.ntotal) if data.ntotal else species
            transport.update_owners(ids.astype(np.int64), data.nlocal)
            atoms, nodes = transport.select_nodes(senders.numpy())
            species, senders = species[atoms], torch.from_numpy(nodes)
            is_symmetric |= transport.agree_on_symmetry(self._has_pairs and device.type == "cpu")
            transport = transport if transport.communicator.size > 1 else None
        elif self.requirements.exchange_widths:
            raise RuntimeError(MISSING_ATTACHMENT)
        if not (data.nlocal or is_kokkos):
            data.energy, self._has_pairs = 0.0, False
            return

        if (reference := settings.get_reference_tensor(self.model)).device != device:
            self.model.to(device)
        vectors = _read_array(data, "rij", data.npairs).reshape(-1, 3).to(device, reference.dtype)
        edge_index = torch.stack([senders, receivers]).to(device, torch.int64)
        domain = Domain(data.nlocal, len(species), is_symmetric, transport)
        results = compute_domain_gradients(
            bind_inputs(self.model, self.inputs),
            domain,
            torch.from_numpy(species).to(device),
            vectors,
            edge_index,
        )
        self._has_pairs = domain.has_pairs
        energies, gradients = (result.to(elements.device, torch.float64) for result in results)
        _write_results(data, energies, gradients, is_kokkos)


def _read_array(data: Any, name: str, length: int) -> torch.Tensor:
    """Return a view of a NumPy or CuPy array. LAMMPS cannot create an empty one."""
    if not length:
        return torch.empty(
            0, dtype=torch.int32, device=_read_array(data, "elems", 1).device if data.ntotal else "cpu"
        )
    tensor = torch.as_tensor(getattr(data, name))
    synchronize_device(tensor.device)
    return tensor


def _write_results(data: Any, energies: torch.Tensor, gradients: torch.Tensor, is_kokkos: bool) -> None:
    energies = energies[_read_array(data, "iatoms", data.nlistatoms)[: data.nlistatoms]]
    data.energy = energies.sum().item()
    if data.nlistatoms and is_kokkos:
        _read_array(data, "eatoms", data.nlistatoms).copy_(energies)
    elif data.nlistatoms:
        data.eatoms = energies.numpy()
    synchronize_device(gradients.device)
    if data.npairs:
        data.update_pair_forces(gradients.numpy() if gradients.is_cpu else gradients)
    synchronize_device(gradients.device)
