"""A step never makes the host wait for the device, and leaves no tensor behind on it.

The meta device stands in for a GPU. It takes every branch that is not for a CPU, and has no values, so
whatever reads one or depends on one for a shape raises.
"""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
from ase.build import bulk, molecule
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import gcomp
from gcomp.atoms import edge_vectors, predict
from gcomp.atoms.ase import structures
from gcomp.runtime import table_check
from tests.atoms.potentials import CUTOFF, ELEMENTS, create_small_model
from tests.stored.fixtures import (
    build_model,
    compute_loss,
    draw_arguments,
    flatten_all,
    is_real,
    map_floating,
)

GRAPH_SPECS = ["attention", "points", "tables"]


class DeviceMonitor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking_copies, self.results = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x)]
        outputs = [x for x in pytree.tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        is_upload = function is torch.ops.aten.lift_fresh.default or any(x.is_cpu and x.dim() for x in inputs)
        if outputs and is_upload and not (kwargs or {}).get("non_blocking"):
            self.blocking_copies.append(function)
        self.results += [weakref.ref(x) for x in outputs if not any(x is other for other in inputs)]
        return result


@contextmanager
def assert_no_synchronization_or_leak():
    with DeviceMonitor() as monitor:
        yield
    gc.collect()
    assert monitor.results and not monitor.blocking_copies
    assert not [reference() for reference in monitor.results if reference() is not None]


def train_on_forces(model, inputs):
    inputs = map_floating(lambda x: x.detach().requires_grad_(), inputs)
    forces = torch.autograd.grad(
        compute_loss(model(*inputs)), list(filter(is_real, inputs)), create_graph=True
    )
    torch.autograd.grad(flatten_all(forces).square().sum(), list(model.parameters()), allow_unused=True)


def test_the_monitor_detects_a_read_a_blocking_copy_and_a_cached_constant():
    x, constants = torch.ones(3, device="meta"), []
    for action in (lambda: x.sum().item(), lambda: torch.ones(3).to("meta"), lambda: constants.append(x + 1)):
        with pytest.raises((RuntimeError, AssertionError)), assert_no_synchronization_or_leak():
            action()


@pytest.mark.parametrize("name", [*GRAPH_SPECS, "finite", "products", "sets"])
def test_a_step_of_a_spec_model(name):
    model = build_model(name).train()
    inputs = [value.to("meta") for value in draw_arguments(model)]
    model.to("meta")
    with assert_no_synchronization_or_leak():
        train_on_forces(model, inputs)


def test_a_step_that_builds_and_refills_its_graph_or_passes_an_edge_index():
    model = build_model("tables")
    x, vectors, _ = (value.to("meta") for value in draw_arguments(model))
    edge_index, batch = (torch.zeros(shape, dtype=torch.int64, device="meta") for shape in [(2, 11), (6,)])
    model.to("meta")

    def run_steps():
        train_on_forces(model, (x, vectors, edge_index))
        graph = gcomp.Graph(edge_index, 6, batch=batch, num_graphs=2, non_blocking=True)
        graph.refill(
            torch.zeros(2, 5, dtype=torch.int64), torch.zeros(6, dtype=torch.int64), non_blocking=True
        )
        train_on_forces(model, (x, vectors, graph))

    with assert_no_synchronization_or_leak():
        run_steps()
    with pytest.raises(ValueError, match="non_blocking=True needs num_graphs"):
        gcomp.Graph(edge_index, 6, batch=batch, non_blocking=True)


def test_a_step_of_gcomp_atoms():
    model = create_small_model().to("meta")

    def run_step():
        frames = [bulk("Cu"), molecule("H2O")]
        species, vectors, graph, cell = structures(frames, ELEMENTS, CUTOFF, torch.float64, "meta")
        vectors = edge_vectors(vectors.new_zeros(len(species), 3), graph, cell, torch.zeros_like(vectors))
        torch.autograd.grad(
            compute_loss(predict(model, species, vectors, graph, cell)), list(model.parameters())
        )

    with assert_no_synchronization_or_leak():
        run_step()


@pytest.mark.parametrize(
    ("squared_error", "is_rejected"), [(0.9e-6, False), (1.1e-6, True), (torch.nan, False)]
)
def test_the_device_side_check_of_a_table_agrees_with_the_hosts(squared_error, is_rejected, monkeypatch):
    squares, starts = torch.tensor([[squared_error, 1.0], [0.0, 1.0]]), torch.tensor([0, 1, 1, 1])

    def is_raised():
        try:
            table_check.check_table_error(squares, starts, 8, 1e-3, "layer")
        except RuntimeError as error:
            return "too sharp for knots=8" in str(error)
        return False

    assert is_raised() == is_rejected
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "item", None)
    assert is_raised() == is_rejected


@pytest.mark.gpu
@pytest.mark.parametrize("name", GRAPH_SPECS)
def test_a_step_on_a_gpu_does_not_synchronize(name, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    model = build_model(name)
    inputs = [value.to("cuda") for value in draw_arguments(model)]
    train_on_forces(model.cuda(), inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_on_forces(model, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
