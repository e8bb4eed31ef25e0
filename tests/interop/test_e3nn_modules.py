"""These run with e3nn 0.6 and, from tests/peers/run, with 0.4.4."""

import copy

import pytest
import torch
import torch.nn.functional as F
from e3nn import nn, o3

import gcomp
from bench.hosts import use_default_dtype
from tests.oracles.compare import assert_close, assert_matches

ALL_MODES = [
    (0, 0, 0, "uvu", True),
    (1, 1, 1, "uvw", True, 0.5),
    (0, 1, 0, "uuu", False),
    (1, 0, 2, "uvuv", True),
]

# Each with the shapes of its arguments. (1, 2, 2) is among the couplings whose sign changed.
MODULES = {
    "modes": (
        lambda: o3.TensorProduct("2x2e+3x1o", "2x1e+2x2e", "2x2e+2x2o+6x1o", ALL_MODES, shared_weights=False),
        lambda m: [(3, 19), (3, 16), (3, m.weight_numel)],
    ),
    "connected": (
        lambda: o3.FullyConnectedTensorProduct("2x0e+2x1o", "2e", "3x2o+2e+0o"),
        lambda m: [(2, 3, 8), (2, 1, 5)],
    ),
    "elementwise": (lambda: o3.ElementwiseTensorProduct("2x1o+0e", "3x1o"), lambda m: [(3, 7), (3, 9)]),
    "full": (lambda: o3.FullTensorProduct("2x1o", "1e"), lambda m: [(3, 6), (3, 3)]),
    "square": (lambda: o3.TensorSquare("2x1o+0e"), lambda m: [(3, 7)]),
    "linear": (lambda: o3.Linear("2x0e+3x1o+0e", "4x0e+2x1o+2e", biases=True), lambda m: [(3, 12)]),
    "copies": (
        lambda: o3.Linear("2x1o+3x1o", "2x1o", f_in=2, f_out=3, path_normalization="path"),
        lambda m: [(3, 2, 15)],
    ),
    "given weights": (
        lambda: o3.Linear("2x0e+2x1o", "0e+2x1o", shared_weights=False),
        lambda m: [(3, 8), (3, m.weight_numel)],
    ),
    "harmonics": (lambda: o3.SphericalHarmonics([0, 3, 1], True, "norm"), lambda m: [(4, 3)]),
    "gate": (
        lambda: nn.Gate("2x0e+0o", [F.silu, torch.tanh], "3x0e", [torch.sigmoid], "2x1o+2e"),
        lambda m: [(3, 17)],
    ),
}


def pair(build):
    with use_default_dtype(torch.float64):
        host = build()
    for weight in host.parameters():
        torch.nn.init.normal_(weight)
    ours = gcomp.accelerate(copy.deepcopy(host))
    assert [entry.name for entry in gcomp.interop.report(ours).swapped] == [""]
    return ours, host


@pytest.mark.parametrize("name", MODULES)
def test_a_swapped_module_matches_to_the_second_derivative(name):
    build, shapes = MODULES[name]
    ours, host = pair(build)
    assert_matches(ours, host, [torch.randn(s, dtype=torch.float64) for s in shapes(host)], order=2)


@pytest.mark.parametrize("name", ["connected", "gate"])
def test_a_swap_runs_on_each_back_end(name, backend, device):
    build, shapes = MODULES[name]
    with use_default_dtype(torch.float64):
        host = build()
    ours = gcomp.accelerate(copy.deepcopy(host).to(device))
    assert gcomp.interop.report(ours).swapped
    assert_matches(ours, host, [torch.randn(s, dtype=torch.float64) for s in shapes(host)], device=device)


@pytest.mark.parametrize("kind", ["one-hot", "all species", "scaled", "two-hot", "differentiable"])
def test_a_product_with_attributes_is_right_whether_or_not_they_are_one_hot(kind):
    ours, host = pair(lambda: o3.FullyConnectedTensorProduct("3x0e+2x1o", "5x0e", "2x0e+3x1o+2e"))
    species = [4, 1, 2, 3, 0, 4] if kind == "all species" else [4, 1, 1, 4, 0, 4]
    x, attributes = torch.randn(6, 9).double(), torch.eye(5).double()[species]
    attributes[2, {"scaled": 1, "two-hot": 3}.get(kind, 0)] += 1 if kind in ("scaled", "two-hot") else 0
    others = [attributes.requires_grad_()] if kind == "differentiable" else []
    results = []
    for module in (ours, host):
        y = module(x, attributes)
        results.append([y, *torch.autograd.grad(y.square().sum(), [module.weight, *others])])
    for actual, expected in zip(*results):
        assert_close(actual, expected)


def test_a_gate_keeps_the_constant_that_the_module_holds():
    def build():
        gate = MODULES["gate"][0]()
        gate.act_scalars.acts[0].cst = 1.5
        return gate

    assert_matches(*pair(build), [torch.randn(3, 17).double()])
