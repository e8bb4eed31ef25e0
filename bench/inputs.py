"""Inputs that the suites share: real neighbour lists, specs, and a peer's compile modes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ase
import numpy as np
import torch
from ase.build import bulk, molecule
from ase.neighborlist import neighbor_list

from bench.measure import Settings

EXAMPLES = Path(__file__).parents[1] / "examples"


class Atoms(NamedTuple):
    count: int
    edge_index: torch.Tensor
    vectors: torch.Tensor

    def __str__(self) -> str:
        return f"{self.count} atoms, {self.edge_index.shape[1]} edges"


def create_silicon(atom_count: int) -> ase.Atoms:
    """A rattled crystal of about `atom_count` atoms."""
    side = round((atom_count / 8) ** (1 / 3))
    crystal = bulk("Si", cubic=True).repeat((side, side, round(atom_count / 8 / side**2)))
    crystal.rattle(0.05, seed=0)
    return crystal


@cache
def create_system(count: int, cutoff: float, settings: Settings) -> Atoms:
    """About `count` atoms of rattled silicon or, below 30, three acetaldehyde molecules in contact."""
    if count < 30:
        system = molecule("CH3CHO", cell=[3.8, 3.8, 3.8]).repeat((3, 1, 1))
        system.rattle(0.05, seed=0)
    else:
        system = create_silicon(count)
    receivers, senders, vectors = neighbor_list("ijD", system, cutoff)
    order = np.lexsort((senders, receivers))  # some peers require this order
    edge_index = torch.from_numpy(np.stack([senders[order], receivers[order]])).to(settings.device)
    return Atoms(
        len(system), edge_index, torch.from_numpy(vectors[order]).to(settings.device, settings.dtype)
    )


def randn(settings: Settings, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=settings.device, dtype=settings.dtype)


def list_compile_modes(name: str, function: Callable, settings: Settings) -> dict[str, Callable]:
    """A peer in eager mode and under `torch.compile`."""
    compiled = {f"{name}, compiled": torch.compile(function, dynamic=False)} if settings.compile_peers else {}
    return {name: function} | compiled
