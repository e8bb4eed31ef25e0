"""Potentials built by their host libraries, and a uniform way to get energies, forces and stress."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ase import Atoms

# Takes a model, and returns its energies, forces and stresses.
Prediction = Callable[[Any], list[torch.Tensor]]


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def _convert_tensors(data: dict[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    tensors = {key: value.to(device) for key, value in data.items() if isinstance(value, torch.Tensor)}
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in tensors.items()}


def _detach_tensors(data: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: value.detach() for key, value in data.items()}


def load_sevennet_0(**options: bool) -> Any:
    """With the trained weights that ship in the package."""
    from sevenn.util import load_checkpoint

    return load_checkpoint("7net-0").build_model(**options).eval()


def create_sevennet_prediction(model: Any, structures: Sequence[Atoms]) -> Prediction:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph
    from torch_geometric.data import Batch

    graphs = [AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(s, model.cutoff)) for s in structures]
    weight = next(model.parameters())
    data = _convert_tensors(Batch.from_data_list(graphs).to_dict(), weight.dtype, weight.device)

    def predict(model: Any) -> list[torch.Tensor]:
        model.set_is_batch_data(True)
        out = model(_detach_tensors(data))
        return [out[f"inferred_{name}"] for name in ("total_energy", "force", "stress")]

    return predict


def create_mace(
    numbers: Sequence[int],
    hidden: str = "128x0e+128x1o",
    blocks: Sequence[str] = ("RealAgnostic", "RealAgnosticResidual"),
    **options: Any,
) -> Any:
    """With random weights. By default it has the medium size, and blocks for which Symmetrix-XL is fast."""
    from mace import modules  # before e3nn, whose constants it lets torch load

    # isort: split
    from e3nn.o3 import Irreps

    logging.getLogger().setLevel(logging.ERROR)
    first, later = (modules.interaction_classes[f"{name}InteractionBlock"] for name in blocks)
    settings = {
        "r_max": 6.0,
        "num_bessel": 10,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "correlation": 3,
        "num_interactions": 2,
        "avg_num_neighbors": 45.0,
        "use_reduced_cg": False,
        "atomic_inter_scale": 1.0,
        "atomic_inter_shift": 0.0,
    }
    return modules.ScaleShiftMACE(
        interaction_cls_first=first,
        interaction_cls=later,
        num_elements=len(numbers),
        atomic_numbers=list(numbers),
        atomic_energies=np.zeros(len(numbers)),
        hidden_irreps=Irreps(hidden),
        MLP_irreps=Irreps("16x0e"),
        gate=torch.nn.functional.silu,
        **settings | options,
    ).eval()


def create_mace_loader(model: Any, structures: Sequence[Atoms], size: int) -> Any:
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())
    keys = data.KeySpecification(info_keys={"energy": "energy"}, arrays_keys={"forces": "forces"})
    with use_default_dtype(model.r_max.dtype):
        configurations = (data.config_from_atoms(structure, keys) for structure in structures)
        graphs = [data.AtomicData.from_config(c, table, float(model.r_max)) for c in configurations]
    return tools.torch_geometric.dataloader.DataLoader(graphs, batch_size=size)


def create_mace_prediction(
    model: Any, structures: Sequence[Atoms], stress: bool = True, **entries: Any
) -> Prediction:
    (batch,) = create_mace_loader(model, structures, len(structures))
    data = _convert_tensors(batch.to_dict() | entries, model.r_max.dtype, model.r_max.device)

    def predict(model: Any) -> list[torch.Tensor]:
        out = model(_detach_tensors(data), training=model.training, compute_stress=stress)
        return [out[name] for name in ("energy", "forces", "stress")[: 2 + stress]]

    return predict
