"""Wraps the translation of a host's potential as a module that is called as a spec's model is."""

from typing import Any

import torch
from torch import nn

from gcomp.interop.acceleration import require_module
from gcomp.interop.adapter import UnsupportedError
from gcomp.interop.operands import Operand, find_operand_mismatch
from gcomp.interop.patching import PatchedForward, find_example_tensor
from gcomp.interop.potential import PotentialAdapter
from gcomp.interop.registry import find_adapter_class, is_potential
from gcomp.runtime.graph import Graph, as_graph
from gcomp.runtime.index import check_index_range


class ConvertedPotential(nn.Module):
    """`host` is its only child, so it shares the host's parameters. A species is an index into `elements`."""

    def __init__(self, host: nn.Module, patched: PatchedForward, head: str | None) -> None:
        super().__init__()
        self.host, self._patched = host, patched
        adapter = self._get_adapter()
        self.elements, self.cutoff = tuple(adapter.list_elements()), adapter.get_cutoff()
        self.input_names = tuple(adapter.list_input_names())
        heads = adapter.list_heads()
        if head not in heads and (head is not None or len(heads) > 1):
            raise ValueError(f"head should be one of the model's heads, {heads}; got {head!r}")
        self._head_index = 0 if head is None else heads.index(head)
        adapter.select_head(host, self._head_index)
        self.register_load_state_dict_post_hook(_rebuild_if_changed)

    def _get_adapter(self) -> PotentialAdapter:
        if reason := self._patched.find_state_change():
            raise RuntimeError(f"the converted potential cannot run: {reason}")
        return self._patched.adapter  # type: ignore[return-value]

    def forward(
        self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph | torch.Tensor, **inputs: Any
    ) -> torch.Tensor:
        """Return the energies, `[atoms, 1]`, in the dtype of `vectors`, which point to the senders."""
        adapter = self._get_adapter()
        if inputs.keys() != set(self.input_names):
            raise TypeError(
                f"the potential requires the keyword inputs {[*self.input_names]}; got {[*inputs]}"
            )
        operands = [Operand("vectors", vectors, ("edges", 3)), Operand("species", species, ("atoms",), True)]
        if reason := find_operand_mismatch(operands, ()):
            raise ValueError(f"expected species [atoms] of integers and vectors [edges, 3], but {reason}")
        graph = as_graph(graph, species.shape[0], vectors.shape[0], "graph", vectors.device)
        if graph.num_receivers != graph.num_nodes:
            raise ValueError(f"all nodes of graph should be receivers; got {graph}")
        species = check_index_range(species, len(self.elements), "species")
        dtype = find_example_tensor(adapter.module, vectors).dtype
        head = adapter.select_head(self.host, self._head_index)
        energies = adapter.compute_energies(species, vectors.to(dtype), graph, head, **inputs)
        return energies.view(-1, 1).to(vectors.dtype)


def _rebuild_if_changed(potential: ConvertedPotential, _: object) -> None:
    potential._patched.rebuild_if_changed()


def convert_potential(
    model: nn.Module, *, tabulate: bool = False, head: str | None = None
) -> ConvertedPotential:
    """Return a host's potential as a module from `(species, vectors, graph)` to energies.

    It shares the parameters of `model`, which is not changed. `head` names one of several heads,
    modalities or datasets. `tabulate` is as in `accelerate`.
    """
    require_module(model)
    potentials = list(filter(is_potential, model.modules()))
    try:
        if len(potentials) != 1 or not (adapter_class := find_adapter_class(potentials[0])):
            raise UnsupportedError(f"it holds {len(potentials)} potentials of a host that gcomp knows")
        patched = PatchedForward(potentials[0], adapter_class, tabulate)
        patched.build()
        return ConvertedPotential(model, patched, head)
    except UnsupportedError as error:
        raise ValueError(f"cannot convert this {type(model).__name__}: {error}") from error
