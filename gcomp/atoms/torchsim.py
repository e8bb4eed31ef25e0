"""A potential as a model of TorchSim. Needs `gcomp[torchsim]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch_sim import SimState
from torch_sim.models.interface import ModelInterface
from torch_sim.neighbors import torchsim_nl

from gcomp.atoms import settings
from gcomp.atoms.edges import edge_vectors
from gcomp.atoms.inputs import bind_inputs, list_input_names
from gcomp.atoms.prediction import predict
from gcomp.atoms.replay import CudaGraphPredictor
from gcomp.runtime.graph import Graph


class Model(ModelInterface):
    """The arguments are as in `gcomp.atoms.ase.Calculator`. `device` and `dtype` are those of the weights.

    A further input of the model comes from `inputs`, or else from the state's extra of that name.
    """

    _compute_forces = True

    def __init__(
        self,
        model: torch.nn.Module,
        elements: Sequence[str] | None = None,
        cutoff: float | None = None,
        *,
        compute_stress: bool = True,
        cuda_graph: bool = False,
        **inputs: Any,
    ) -> None:
        super().__init__()
        self.elements, self.cutoff = settings.resolve_settings(model, elements, cutoff, "Model")
        self.model, self._species_table = model.eval(), settings.create_species_table(self.elements)
        self._compute_stress = compute_stress
        self._predict = CudaGraphPredictor(self.cutoff) if cuda_graph else predict
        self._inputs, self._input_names = inputs, list_input_names(model)
        if inputs.keys() >= set(self._input_names):
            settings.check_cutoff(model, self.cutoff, bind_inputs(model, inputs))

    @property
    def _device(self) -> torch.device:
        return settings.get_reference_tensor(self.model).device

    @property
    def _dtype(self) -> torch.dtype:
        return settings.get_reference_tensor(self.model).dtype

    @torch.no_grad()
    def forward(self, state: SimState, **kwargs: Any) -> dict[str, torch.Tensor]:
        """The results have the dtype and the device of `state`."""
        species = settings.look_up_species(state.atomic_numbers.cpu().numpy(), self._species_table)
        tensors = state.positions, state.row_vector_cell, state.pbc, state.system_idx
        positions, cells, pbc, batch = (tensor.to(self.device) for tensor in tensors)
        if not (positions.isfinite().all() & cells.isfinite().all()):
            raise ValueError("the state has a position or a cell vector that is not finite")
        pairs, _, shifts = torchsim_nl(positions, cells, pbc.expand(len(cells), 3), self.cutoff, batch)
        graph = Graph(pairs.flip(0), len(species), None, batch, len(cells), non_blocking=True)
        # In the precision of `state`, so that the vectors stay accurate far from the origin.
        vectors = edge_vectors(positions, graph, cells, shifts).to(self.dtype)
        arguments = torch.from_numpy(species).to(self.device), vectors, graph
        inputs = {
            name: getattr(state, name) for name in self._input_names if name not in self._inputs
        } | self._inputs
        with settings.use_eval_mode(self.model):
            prediction = self._predict(
                self.model, *arguments, cells if self.compute_stress else None, **inputs
            )
        results = {"energy": prediction.energy, "energies": prediction.atom_energies}
        results |= {"forces": prediction.forces, "stress": prediction.stress}
        return {name: x.to(state.positions) for name, x in results.items() if x is not None}
