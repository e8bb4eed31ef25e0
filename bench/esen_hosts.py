"""fairchem's eSEN with random weights, and a uniform way to get its energies, forces and stress."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list

from bench.hosts import Prediction

# UMA-S, with its experts merged
UMA_S = {
    "num_layers": 4,
    "lmax": 2,
    "mmax": 2,
    "sphere_channels": 128,
    "hidden_channels": 128,
    "edge_channels": 128,
    "num_distance_basis": 64,
    "cutoff": 6.0,
    "ff_type": "spectral",
    "chg_spin_emb_type": "rand_emb",
    "dataset_mapping": {"omat": "omat"},
    "direct_forces": False,
}


def create_esen(**options: Any) -> Any:
    """The same options give the same weights. With `num_experts`, the backbone is UMA's mixture."""
    from fairchem.core.models.base import HydraModelV2
    from fairchem.core.models.uma import escn_md, escn_moe

    backbone_class = escn_moe.eSCNMDMoeBackbone if "num_experts" in options else escn_md.eSCNMDBackbone
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        backbone = backbone_class(**UMA_S | options)
        return HydraModelV2(backbone, {"head": escn_md.MLP_EFS_Head(backbone, wrap_property=False)}).eval()


def create_esen_batch(model: Any, structures: Sequence[Atoms], dataset: str = "omat") -> Any:
    """With edges, and with the charge and spin of each structure's `info`."""
    from fairchem.core.datasets.atomic_data import AtomicData, atomicdata_list_to_batch

    dtype, graphs = next(model.parameters()).dtype, []
    for atoms in structures:
        data = AtomicData.from_ase(
            atoms, task_name=dataset, r_data_keys=["charge", "spin"], target_dtype=dtype
        )
        receivers, senders, shifts = neighbor_list("ijS", atoms, model.backbone.cutoff)
        data.pos = torch.tensor(atoms.positions, dtype=dtype)
        data.edge_index, data.nedges = (
            torch.tensor(np.stack([senders, receivers])),
            torch.tensor([len(shifts)]),
        )
        data.cell_offsets = torch.tensor(shifts, dtype=dtype)
        graphs.append(data)
    return atomicdata_list_to_batch(graphs)


def create_esen_prediction(model: Any, structures: Sequence[Atoms]) -> Prediction:
    batch = create_esen_batch(model, structures)

    def predict(model: Any) -> list[torch.Tensor]:
        out = model(batch.clone())["head"]
        return [out[name] for name in ("energy", "forces", "stress") if name in out]

    return predict
