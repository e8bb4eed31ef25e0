"""The elements and the cutoff with which a simulation engine runs a model."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from ase.data import atomic_numbers, chemical_symbols

from gcomp.atoms.prediction import Potential, predict
from gcomp.runtime.graph import Graph
from gcomp.runtime.model import Model

# In the model's units. A smooth model gives zero at its cutoff, or rounding noise.
_NEGLIGIBLE_FORCE = 1e-6


def resolve_settings(
    model: torch.nn.Module, elements: Sequence[str] | None, cutoff: float | None, caller: str
) -> tuple[list[str], float]:
    """Return `elements` and `cutoff`, which default to the attributes of `model`."""
    elements = getattr(model, "elements", None) if elements is None else elements
    cutoff = getattr(model, "cutoff", None) if cutoff is None else cutoff
    if elements is None or cutoff is None:
        name = "elements" if elements is None else "cutoff"
        raise TypeError(f"{caller} needs the argument {name}, since the model has no such attribute")
    check_settings(elements, cutoff)
    return list(elements), cutoff


def check_settings(elements: Sequence[str], cutoff: float) -> None:
    are_symbols = not isinstance(elements, str) and all(symbol in atomic_numbers for symbol in elements)
    if not (are_symbols and 0 < len(elements) == len(set(elements))):
        raise ValueError(f"elements should list different symbols, such as ['H', 'O']; got {elements!r}")
    if not 0 < cutoff < math.inf:
        raise ValueError(f"cutoff should be a positive length, got {cutoff}")


def create_species_table(elements: Sequence[str]) -> np.ndarray:
    """Return the species of each atomic number, or -1."""
    table = np.full(len(chemical_symbols), -1)
    table[[atomic_numbers[symbol] for symbol in elements]] = range(len(elements))
    return table


def look_up_species(numbers: np.ndarray, table: np.ndarray) -> np.ndarray:
    species = table[numbers]
    if (species < 0).any():
        unknown = ", ".join(chemical_symbols[number] for number in np.unique(numbers[species < 0]))
        known = ", ".join(chemical_symbols[number] for number in np.argsort(table) if table[number] >= 0)
        raise ValueError(f"the structure holds {unknown}, but the model knows only {known}")
    return species


def get_reference_tensor(model: torch.nn.Module) -> torch.Tensor:
    """Return a tensor with the dtype and the device in which `model` computes."""
    return next(model.parameters(), torch.empty(0, dtype=torch.float64))


@torch.no_grad()
def check_cutoff(model: torch.nn.Module, cutoff: float, potential: Potential | None = None) -> None:
    """Raise if `model` names a longer cutoff and needs it. `potential` is `model` with its further inputs."""
    # A converted potential states its exact cutoff, and may accept only one composition.
    if hasattr(model, "host") and getattr(model, "cutoff", math.inf) <= cutoff:
        return
    reference = get_reference_tensor(model)
    edge_index = torch.tensor([[0, 1], [1, 0]], device=reference.device)
    vectors = reference.new_tensor([[0, 0, -cutoff], [0, 0, cutoff]])
    prediction = predict(potential or model, torch.zeros_like(edge_index[0]), vectors, Graph(edge_index, 2))
    if (force := prediction.forces.abs().max()) > _NEGLIGIBLE_FORCE:
        if (model_cutoff := _find_model_cutoff(model)) > cutoff:
            raise ValueError(
                f"cutoff={cutoff} would drop edges that the model needs: it has cutoff={model_cutoff}"
            )
        warnings.warn(
            f"the model gives a force of {force:.2g} between two atoms at the cutoff of {cutoff}, "
            "so energies will jump there; is its own cutoff longer?",
            stacklevel=4,
        )


def _find_model_cutoff(model: torch.nn.Module) -> float:
    """Return the largest cutoff that `model` or a built model inside it names, or 0 if there is none."""
    schemas = [module._get_schema() for module in model.modules() if isinstance(module, Model)]
    entries = [
        fields for schema in schemas for fields in (*schema.required.values(), *schema.optional.values())
    ]
    return max([getattr(model, "cutoff", 0), *(float(fields.get("cutoff", 0)) for fields in entries)])


@contextmanager
def use_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """If `model` was put back in training mode, dropout and batch statistics must not affect an energy."""
    training_flags = {module: module.training for module in model.modules()} if model.training else {}
    if training_flags:
        model.eval()
    try:
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training
