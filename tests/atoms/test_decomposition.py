"""Domains with ghost atoms, through a mock of the Kokkos binding of LAMMPS's ML-IAP."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.neighborlist import neighbor_list

from gcomp.atoms.ase import Calculator
from gcomp.atoms.lammps import save_model
from tests.atoms.potentials import CUTOFF, ELEMENTS, Springs, create_small_model
from tests.specs import load_package

SPEC = f"""
group O3
block Start(species, r, g) {{
    return embed(species, 4x0e) |> point_conv(harmonics(r, 1), bessel(norm(r), 4, cutoff={CUTOFF}), g)
}}
model Attention(species: nodes of index[3], r: edges of 1o, g: graph) {{
    h = Start(species, r, g) |> linear(4x0e + 4x1o, per=species)
    weight = envelope(norm(r), {CUTOFF})
    logits = dot(sender(h, g), receiver(linear(h), g)) |> linear(0e)
    return aggregate(sender(h, g) * softmax(logits, g, weight) * weight, g) |> linear(0e)
}}
model Local(species: nodes of index[3], r: edges of 1o, g: graph) {{
    h = receiver(Start(species, r, g), g) |> linear(1o)
    return aggregate(dot(h, r) * envelope(norm(r), {CUTOFF}), g)
}}
model Charged(species: nodes of index[3], r: edges of 1o, g: graph, charge: 0e) {{
    h = Start(species, r, g) * broadcast(charge, g)
    return point_conv(h, harmonics(r, 1), bessel(norm(r), 4, cutoff={CUTOFF}), g, keep=0e) |> linear(0e)
}}
model Reversed(species: nodes of index[3], r: edges of 1o, g: graph) {{
    s = dot(receiver(Start(species, r, g), g) |> linear(1o), r) * envelope(norm(r), {CUTOFF})
    return aggregate(s * tanh(reverse(s, r, g)), g)
}}
"""


class KokkosData:
    """One rank's `MLIAPDataPy`. `atoms` has the index in the structure of each owned and each ghost atom."""

    def __init__(self, world, rank, structure, owners):
        receivers, senders, vectors, shifts = neighbor_list("ijDS", structure, CUTOFF)
        is_local, owned = owners[receivers] == rank, np.flatnonzero(owners == rank)
        rows = {(atom, 0, 0, 0): row for row, atom in enumerate(owned)}
        images = zip(senders[is_local], shifts[is_local])
        pair_j = [rows.setdefault((atom, *shift), len(rows)) for atom, shift in images]
        self._world, self.atoms = world, np.array([key[0] for key in rows], int)
        self.nlocal = self.nlistatoms = len(owned)
        self.ntotal, self.npairs = len(rows), len(pair_j)
        self.eatoms, self.f = np.zeros(len(owned)), np.zeros((len(rows), 3))
        self._arrays = {
            "pair_i": np.searchsorted(owned, receivers[is_local]).astype(np.int32),
            "pair_j": np.array(pair_j, np.int32),
            "iatoms": np.arange(len(owned), dtype=np.int32),
            "elems": structure.numbers[self.atoms].astype(np.int32) - 1,
            "rij": vectors[is_local],
        }

    def __getattr__(self, name):
        if not len(self._arrays[name]):
            raise ValueError("Invalid shape in axis 0: 0.")
        return self._arrays[name]

    def _sum_over_ranks(self, rows, count, width):
        barrier, lock, totals = self._world
        self.__dict__["exchange_count"] = number = self.__dict__.get("exchange_count", 0) + 1
        with lock:
            total = totals.setdefault(number, torch.zeros(100, width, dtype=rows.dtype))
            total.index_add_(0, torch.from_numpy(self.atoms[:count]), rows[:count])
        barrier.wait()
        return total[self.atoms]

    def forward_exchange(self, copy_from, copy_to, vec_len):
        assert copy_from.is_contiguous() and copy_from.shape[1] == vec_len
        copy_to[: self.ntotal] = self._sum_over_ranks(copy_from, self.nlocal, vec_len)

    def reverse_exchange(self, copy_from, copy_to, vec_len):
        assert copy_from.is_contiguous() and copy_from.shape[1] == vec_len
        copy_to[: self.ntotal] = self._sum_over_ranks(copy_from, self.ntotal, vec_len)
        copy_to[self.nlocal : self.ntotal] = 0

    def update_pair_forces(self, fij):
        assert fij.dtype == np.float64 and fij.flags.c_contiguous and fij[0].shape == (3,)
        np.add.at(self.f, self.pair_i, fij)
        np.add.at(self.f, self.pair_j, -fij)


def create_crystal():
    structure = bulk("CuO", "rocksalt", a=4.2).repeat((3, 2, 1))
    structure.rattle(0.1, seed=0)
    structure.symbols[3] = "H"
    return structure


def load_pair_style(model, directory, cutoff=CUTOFF, **inputs):
    save_model(model, directory / "model.pt", ELEMENTS, cutoff, **inputs)
    return torch.load(directory / "model.pt", weights_only=False)


@pytest.fixture(scope="module")
def package():
    return load_package(SPEC)


@pytest.mark.parametrize(
    ("name", "needs_symmetry", "exchange_widths"),
    [
        ("Small", False, (16,)),
        ("Springs", False, ()),
        ("Attention", False, (16,)),
        ("Local", False, ()),
        ("Charged", False, (16,)),
        ("Reversed", True, (16,)),
    ],
)
def test_three_ranks_of_which_one_is_empty_match_the_calculator(
    package, tmp_path, name, needs_symmetry, exchange_widths
):
    create = {"Small": create_small_model, "Springs": Springs}.get(name) or getattr(package, name)
    model, structure = create().double(), create_crystal()
    inputs = {"charge": -2} if name == "Charged" else {}
    pair_style = load_pair_style(model, tmp_path, **inputs)
    assert pair_style.requirements == (needs_symmetry, exchange_widths)
    world = threading.Barrier(3, timeout=120), threading.Lock(), {}
    ranks = [KokkosData(world, rank, structure, np.arange(12) // 7 * 2) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(pair_style.compute_forces, ranks))

    structure.calc, forces = Calculator(model, ELEMENTS, CUTOFF, **inputs), np.zeros((12, 3))
    for data in ranks:
        np.add.at(forces, data.atoms, data.f)
    assert np.abs(forces).max() > 1e-3 and forces == pytest.approx(structure.get_forces(), abs=1e-10)
    assert np.concatenate([data.eatoms for data in ranks]) == pytest.approx(
        structure.get_potential_energies()
    )
    assert sum(data.energy for data in ranks) == pytest.approx(structure.get_potential_energy())


def test_an_unknown_element_is_named(tmp_path):
    structure = create_crystal()
    structure.symbols[5] = "Fe"
    with pytest.raises(ValueError, match="holds Fe, but the model knows only O, H, Cu"):
        load_pair_style(Springs(), tmp_path).compute_forces(KokkosData(None, 0, structure, np.zeros(12)))


def test_a_cutoff_shorter_than_the_specs_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"cutoff=2\.0 would drop edges .* cutoff=3\.2"):
        load_pair_style(create_small_model(), tmp_path, 2.0)
    assert not list(tmp_path.iterdir())


class TwoRounds(Springs):
    def forward(self, species, vectors, graph):
        first = super().forward(species, vectors, graph)
        return first.index_add(0, graph.receivers.index, first[graph.senders.index])


def test_message_passing_outside_a_program_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="change when some neighbours are ghost atoms"):
        load_pair_style(TwoRounds(), tmp_path, 4.0)
