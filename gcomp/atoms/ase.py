"""ASE's structures as a model's arguments, and a model as ASE's calculator. Needs `gcomp[atoms]`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from gcomp.atoms import labels, settings
from gcomp.atoms.inputs import bind_inputs, list_input_names
from gcomp.atoms.neighbors import NeighborSearch
from gcomp.atoms.prediction import predict
from gcomp.atoms.replay import CudaGraphPredictor
from gcomp.runtime.graph import Graph


class Structures(NamedTuple):
    """The arguments of `predict`, after the model."""

    species: torch.Tensor
    vectors: torch.Tensor
    graph: Graph
    cell: torch.Tensor


def structures(
    atoms: Atoms | Sequence[Atoms],
    elements: Sequence[str],
    cutoff: float,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Structures:
    """Convert one structure, or a list as a batch, with an edge for each pair closer than `cutoff`.

    An atom's species is the index of its symbol in `elements`.
    """
    settings.check_settings(elements, cutoff)
    table = settings.create_species_table(elements)
    return _convert_atoms(atoms, table, NeighborSearch(cutoff), dtype, device)


def _convert_atoms(
    atoms: Atoms | Sequence[Atoms],
    species_table: np.ndarray,
    search: NeighborSearch,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> Structures:
    frames = [atoms] if isinstance(atoms, Atoms) else list(atoms)
    if not frames:
        raise ValueError("a batch needs at least one structure")
    species = settings.look_up_species(np.concatenate([frame.numbers for frame in frames]), species_table)
    counts = [len(frame) for frame in frames]
    pairs, vectors = zip(*map(search.find_edges, frames))
    edge_index = np.concatenate([p + first for p, first in zip(pairs, np.cumsum([0, *counts]))], axis=1)
    copy_to_device = partial(labels.copy_to_device, dtype=dtype, device=device)
    cells = np.stack([frame.cell.array for frame in frames])
    if isinstance(atoms, Atoms):
        batch, graph_count, cells = None, None, cells[0]
    else:
        batch, graph_count = copy_to_device(np.repeat(np.arange(len(frames)), counts)), len(frames)
    graph = Graph(copy_to_device(edge_index), len(species), None, batch, graph_count, non_blocking=True)
    return Structures(
        copy_to_device(species), copy_to_device(np.concatenate(vectors)), graph, copy_to_device(cells)
    )


class Calculator(calculator.Calculator):
    """Runs `model(species, vectors, graph)`, which returns each atom's energy in eV from vectors in Å.

    It puts the model in `eval()` mode, and computes with the dtype and on the device of its weights.
    `elements` and `cutoff` default to the model's attributes. With `cuda_graph`, a GPU replays each step.
    The neighbour list is reused until an atom has moved by half of `skin`.

    A further input of the model comes from `inputs` or `set`, else from the structure's `info` or `arrays`.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012
    discard_results_on_any_change = True

    def __init__(
        self,
        model: torch.nn.Module,
        elements: Sequence[str] | None = None,
        cutoff: float | None = None,
        *,
        cuda_graph: bool = False,
        skin: float = 1.0,
        **inputs: Any,
    ) -> None:
        self._input_names = list_input_names(model)
        # The inputs of the last calculation. A change of one invalidates its results.
        self._inputs: dict[str, np.ndarray] | None = None
        super().__init__()
        self.set(**inputs)
        self.elements, self.cutoff = settings.resolve_settings(model, elements, cutoff, "Calculator")
        self.model, self._species_table = model.eval(), settings.create_species_table(self.elements)
        self._search = NeighborSearch(self.cutoff, skin)
        self._predict: Callable[..., Any] = CudaGraphPredictor(self.cutoff) if cuda_graph else predict
        if not (self._input_names or inputs):
            settings.check_cutoff(model, self.cutoff)

    def _read_inputs(self, atoms: Atoms) -> dict[str, np.ndarray]:
        given = {name: np.array([value]) for name, value in self.parameters.items()}
        return {
            name: labels.read_input([atoms], name) for name in self._input_names if name not in given
        } | given

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        inputs, previous = self._read_inputs(atoms), self._inputs or {}
        changed = [
            name for name, value in inputs.items() if not np.array_equal(value, previous.get(name, ()))
        ]
        return super().check_state(atoms, tol) + changed

    @torch.no_grad()
    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        # ASE stores `atoms` and keeps `results`, which after an exception would belong to another structure.
        self.results = {}
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        reference = settings.get_reference_tensor(self.model)
        species, vectors, graph, cell = _convert_atoms(
            self.atoms, self._species_table, self._search, reference.dtype, reference.device
        )
        has_volume = self.atoms.cell.rank == 3
        if {"stress", "stresses"} & set(properties) and not has_volume:
            raise calculator.PropertyNotImplementedError("stress needs a cell with three lattice vectors")
        inputs, has_stresses = self._read_inputs(self.atoms), "stresses" in properties
        with settings.use_eval_mode(self.model):
            if inputs and self._inputs is None and len(self.atoms):
                dimer_inputs = self._read_inputs(self.atoms[[0, 0]])
                settings.check_cutoff(self.model, self.cutoff, bind_inputs(self.model, dimer_inputs))
            arguments = self.model, species, vectors, graph, cell if has_volume else None
            prediction = self._predict(*arguments, atom_stresses=has_stresses, **inputs)
        self._inputs = inputs
        energies = _to_numpy(prediction.atom_energies)
        energy, forces = float(energies.sum()), _to_numpy(prediction.forces)
        self.results = {"energy": energy, "free_energy": energy, "energies": energies, "forces": forces}
        if prediction.stress is not None:
            self.results["stress"] = full_3x3_to_voigt_6_stress(_to_numpy(prediction.stress))
        if has_stresses:
            self.results["stresses"] = full_3x3_to_voigt_6_stress(_to_numpy(prediction.atom_stresses))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float64).numpy()
