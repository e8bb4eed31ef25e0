"""Small models and structures of every kind."""

from functools import cache

import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule

from tests.specs import load_package

ELEMENTS, CUTOFF = ["O", "H", "Cu"], 3.2

SPEC = f"""
group O3
model Small(species: nodes of index[3], r: edges of 1o, g: graph) {{
    y = harmonics(r, 1)
    basis = bessel(norm(r), 4, cutoff={CUTOFF})
    h = embed(species, 4x0e)
    first = h |> point_conv(y, basis, g) |> linear(gated(4x0e + 4x1o)) |> gate
    return (first |> point_conv(y, basis, g, keep=0e) |> linear(0e)) + linear(h, 0e)
}}
"""


@cache
def _load_package():
    return load_package(SPEC)


def create_small_model():
    return _load_package().Small().double()


class Springs(torch.nn.Module):
    """A model in plain torch, with no weights."""

    def forward(self, species, vectors, graph):
        pairs = (CUTOFF - vectors.norm(dim=1)).relu() ** 4 * (1 + species[graph.senders.index])
        return vectors.new_zeros(graph.num_receivers).index_add(0, graph.receivers.index, pairs)


def _rattle(atoms):
    atoms.rattle(0.1, seed=1)
    return atoms


def create_slab():
    atoms = fcc111("Cu", (1, 2, 2), vacuum=4.0)
    atoms.symbols[3] = "O"
    return _rattle(atoms)


STRUCTURES = {
    "molecule": lambda: _rattle(molecule("H2O2")),
    "crystal": lambda: _rattle(bulk("CuO", "rocksalt", a=4.2)),
    "slab": create_slab,
    "wire": lambda: _rattle(Atoms("CuH", [(0, 0, 0), (1, 1, 0)], cell=[0, 2.2, 0], pbc=(0, 1, 0))),
    # Every edge joins the atom to an image of itself.
    "tiny cell": lambda: Atoms("Cu", cell=[(2, 0.1, 0), (0.3, -2.2, 0), (0, 0.4, 1.5)], pbc=True),
    "single atom": lambda: Atoms("H"),
}
