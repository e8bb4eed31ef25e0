"""NequIP and Allegro models with random weights, and the host's own ahead-of-time compilation of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ase import Atoms

from bench.hosts import use_default_dtype

_INPUTS = ["pos", "edge_index", "atom_types", "cell", "edge_cell_shift"]
_OUTPUTS = ["total_energy", "forces", "stress"]


def _build_model(builder: Callable[..., Any], dtype: torch.dtype, options: dict[str, Any]) -> Any:
    from nequip.utils.global_state import set_global_state

    settings = {"seed": 0, "model_dtype": str(dtype).removeprefix("torch."), "avg_num_neighbors": 30.0}
    settings |= {"per_type_energy_scales": 1.0, "per_type_energy_shifts": 0.0}
    with use_default_dtype(torch.float64):
        set_global_state()
        return builder(**settings | options).eval()


def create_nequip(dtype: torch.dtype, **options: Any) -> Any:
    from nequip.model import PresetNequIPGNNModel

    return _build_model(PresetNequIPGNNModel, dtype, options)


def create_allegro(dtype: torch.dtype, embedding: str = "Bessel", **options: Any) -> Any:
    from allegro.model import AllegroModel

    embed = {"_target_": f"allegro.nn.TwoBody{embedding}ScalarEmbed"}
    return _build_model(AllegroModel, dtype, {"radial_chemical_embed": embed} | options)


def create_data(model: Any, atoms: Atoms) -> dict[str, torch.Tensor]:
    from nequip.data import from_ase
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform

    to_types = ChemicalSpeciesToAtomTypeMapper(model.type_names, {name: name for name in model.type_names})
    with use_default_dtype(torch.float64):
        data = NeighborListTransform(float(model.metadata["r_max"]))(to_types(from_ase(atoms)))
    return {key: data[key] for key in _INPUTS}


def predict(model: Any, data: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
    output = model({key: value.detach() for key, value in data.items()})
    return [output[key] for key in _OUTPUTS]


def compile_ahead_of_time(model: Any, data: dict[str, torch.Tensor], output_path: str) -> Any:
    """Return what `nequip-compile --mode aotinductor --target ase` makes of `model`."""
    from nequip.nn.compile import DictInputOutputWrapper
    from nequip.utils.aot import aot_export_model

    sizes = {name: torch.export.Dim(name, min=2) for name in ("node", "edge")}
    sizes |= {"graph": torch.export.Dim.STATIC}
    with use_default_dtype(torch.float64):
        aot_export_model(model, "cpu", _INPUTS, _OUTPUTS, data, sizes, output_path)
    return DictInputOutputWrapper(torch._inductor.aoti_load_package(output_path), _INPUTS, _OUTPUTS)
