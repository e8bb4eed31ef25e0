import numpy as np
import pytest
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list

import gcomp
from gcomp.atoms import edge_vectors, operations, predict
from gcomp.atoms.ase import structures
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, Springs, create_small_model
from tests.gpu.chip import assert_fits
from tests.gpu.operations import derive_backward
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import draw_normal

# A self edge, a repeated pair, and an atom with no edges. Atoms 0 to 2 are one structure, 3 to 5 the next.
EDGES = torch.tensor([[1, 0, 2, 1, 3, 4, 4], [0, 1, 2, 0, 4, 3, 4]])
BATCH = torch.tensor([0, 0, 0, 1, 1, 1])
SHIFTS = torch.tensor([[0, 0, 0], [1, 0, 0], [0, -1, 1], [0, 1, 0], [0, 0, 0], [-1, 0, 1], [0, 0, 1]])


def compute_reference_vectors(positions, cells):
    return positions[EDGES[0]] - positions[EDGES[1]] + (SHIFTS[:, :, None] * cells[BATCH[EDGES[1]]]).sum(1)


def create_arguments(atoms):
    return structures(atoms, ELEMENTS, CUTOFF, torch.float64)


def test_edge_vectors_point_from_the_receiver_to_the_senders_image(device):
    edges, shifts = EDGES.to(device), SHIFTS.to(device)
    graph = gcomp.Graph(edges, 6, batch=BATCH.to(device))
    inputs = [draw_normal(6, 3), draw_normal(2, 3, 3)]
    assert_matches(
        lambda x, cells: edge_vectors(x, graph, cells, shifts), compute_reference_vectors, inputs, 1, device
    )
    assert_matches(
        lambda x, cell: edge_vectors(x, edges, cell, shifts),
        lambda x, cell: compute_reference_vectors(x, cell.expand(2, 3, 3)),
        [draw_normal(6, 3), draw_normal(3, 3)],
        device=device,
    )
    assert_close(
        edge_vectors(inputs[0].to(device), edges), compute_reference_vectors(inputs[0], 0 * inputs[1])
    )


def test_a_batch_and_its_derivatives_match_autograd_through_a_strain(device):
    def potential(stiffness):
        def model(species, vectors, graph):
            pairs = (stiffness * vectors.square().sum(1)).cos()
            return pairs.new_zeros(6).index_add(0, EDGES[1].to(pairs.device), pairs)

        return model

    def ours(positions, cells, stiffness):
        graph = gcomp.Graph(EDGES.to(device), 6, batch=BATCH.to(device))
        vectors = edge_vectors(positions, graph, cells, SHIFTS.to(device))
        prediction = predict(potential(stiffness), BATCH.to(device), vectors, graph, cells)
        return torch.cat([part.flatten() for part in prediction])

    def oracle(positions, cells, stiffness):
        strain = torch.zeros(2, 3, 3, dtype=torch.float64, requires_grad=True)
        stretch = torch.eye(3) + (strain + strain.mT) / 2
        transformed = (positions[:, None] @ stretch[BATCH])[:, 0]
        energies = potential(stiffness)(None, compute_reference_vectors(transformed, cells @ stretch), None)
        gradients, virial = torch.autograd.grad(energies.sum(), (positions, strain), create_graph=True)
        parts = energies.view(2, 3).sum(1), -gradients, virial / cells.det().abs()[:, None, None], energies
        return torch.cat([part.flatten() for part in parts])

    assert_matches(ours, oracle, [draw_normal(6, 3), draw_normal(2, 3, 3), 0.3 * draw_normal(7)], 1, device)


def test_a_force_loss_reaches_the_weights():
    model, batch = create_small_model(), create_arguments([make() for make in STRUCTURES.values()])

    def loss():
        energy, forces, stress, _ = predict(model, *batch)
        return energy.sum() + forces.square().sum() + stress.square().sum()

    loss().backward()
    weight, step, losses = model.point_conv_1.weight, 1e-6, []
    direction = torch.randn_like(weight)
    with torch.no_grad():
        for move in (step, -2 * step):
            weight += move * direction
            losses.append(loss().item())
    assert (weight.grad @ direction).item() == pytest.approx((losses[0] - losses[1]) / (2 * step), rel=1e-7)


@torch.no_grad()
def test_a_batch_equals_its_structures_one_by_one():
    model, frames = create_small_model(), [Atoms(), *(make() for make in STRUCTURES.values())]
    together, alone = (
        predict(model, *create_arguments(frames)),
        [predict(model, *create_arguments(f)) for f in frames],
    )
    assert not any(part.requires_grad for part in together)
    assert_close(together.energy, torch.stack([one.energy for one in alone]))
    assert_close(together.forces, torch.cat([one.forces for one in alone]))
    assert_close(together.stress, torch.stack([one.stress for one in alone]))
    assert [bool(stress.any()) for stress in together.stress] == [f.cell.rank == 3 for f in frames]


@pytest.mark.parametrize("name", STRUCTURES)
def test_the_neighbour_list_is_ases(name):
    atoms, model = STRUCTURES[name](), create_small_model()
    receivers, senders, shifts = map(torch.from_numpy, neighbor_list("ijS", atoms, CUTOFF))
    edges, given = torch.stack([senders, receivers]), create_arguments(atoms)
    vectors = edge_vectors(torch.from_numpy(atoms.positions), edges, given.cell, shifts)
    assert given.graph.num_edges == len(shifts)
    assert [ELEMENTS[n] for n in given.species] == list(atoms.symbols)
    assert_close(predict(model, *given).atom_energies, predict(model, given.species, vectors, edges)[3])


def test_isolated_atoms_feel_no_force_and_give_zero_gradients():
    model = create_small_model()
    prediction = predict(model, *create_arguments(Atoms("HO", [(0, 0, 0), (0, 0, 9)])))
    assert prediction.forces.tolist() == [[0, 0, 0]] * 2
    (prediction.energy + prediction.forces.square().sum()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert not model.point_conv_1.weight.grad.any()


@pytest.mark.slow
def test_the_kernels_fit_sm_90():
    pytest.importorskip("triton")
    for op in (
        operations.open_differences,
        operations.periodic_differences,
        operations.sum_gradients_and_virials,
    ):
        (kernel,) = op.program.kernels
        assert_fits(kernel.operation)
        assert_fits(derive_backward(kernel.operation))


def test_ghost_atoms_get_forces_too():
    positions, species = draw_normal(6, 3).requires_grad_(), torch.arange(6)
    graph = gcomp.Graph(torch.tensor([[5, 1, 4], [0, 0, 1]]), 6, num_receivers=2)
    prediction = predict(Springs(), species, edge_vectors(positions, graph), graph)
    assert prediction.forces[5].any()
    assert_close(prediction.forces, -torch.autograd.grad(prediction.energy, positions)[0])


def test_float32_loses_nothing_far_from_the_origin():
    atoms = STRUCTURES["molecule"]()
    near = create_arguments(atoms).vectors
    atoms.translate([1e5, 0, 0])
    far = structures(atoms, ELEMENTS, CUTOFF).vectors
    assert_close(far.norm(dim=1).sort().values, near.norm(dim=1).sort().values)


SPECIES, VECTORS, CELL = torch.zeros(6, dtype=torch.long), torch.ones(7, 3), torch.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: edge_vectors(torch.ones(6, 2), EDGES), r"positions should have the shape \[rows, 3\]"),
        (lambda: edge_vectors(np.ones((6, 3)), EDGES), "positions should be a tensor"),
        (lambda: edge_vectors(torch.ones(6, 3), EDGES, CELL), "both cell and shifts"),
        (lambda: edge_vectors(torch.ones(6, 3), EDGES, CELL, SHIFTS[1:]), r"shifts should .* \[7, 3\]"),
        (lambda: predict(Springs(), SPECIES, VECTORS[1:], EDGES), "graph should have 6 edges"),
        (lambda: predict(Springs(), SPECIES, VECTORS, gcomp.Graph(EDGES, 6, batch=BATCH), CELL), "2, 3, 3"),
        (lambda: predict(lambda s, r, g: r, SPECIES, VECTORS, EDGES), "one energy for each atom"),
        (lambda: torch.inference_mode()(predict)(Springs(), SPECIES, VECTORS, EDGES), "use torch.no_grad"),
        (lambda: structures([], ELEMENTS, 3), "at least one structure"),
        (lambda: structures(Atoms("H"), ["H", "H"], 3), "different symbols"),
        (lambda: structures(Atoms("H"), ["H", "Xx"], 3), "different symbols"),
        (lambda: structures(Atoms("H"), ["H"], 0), "cutoff should be a positive length"),
        (lambda: structures(Atoms("H", pbc=True), ["H"], 3), "the cell does not span"),
        (lambda: structures(Atoms("H", [(np.nan, 0, 0)]), ["H"], 3), "not finite"),
    ],
)
def test_invalid_arguments_are_reported(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
