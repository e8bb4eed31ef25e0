"""Spec models and `gcomp.nn` on every fast path, against the reference back end with none.

`GCOMP_TEST_SEED` chooses the first seed, and `GCOMP_TEST_SEED_COUNT` how many the slow test runs.
"""

import os
from collections import Counter
from functools import cache

import pytest
import torch

import gcomp
from gcomp.runtime import executor
from gcomp.runtime.extern_ops import pairs
from gcomp.runtime.torch_bridge.autograd import Training
from tests.specs import load_unfused, randomize_weights
from tests.torch_module.differential import Scenario, compute_loss

FIRST_SEED = int(os.environ.get("GCOMP_TEST_SEED", "0"))
SEED_COUNT = int(os.environ.get("GCOMP_TEST_SEED_COUNT", "20"))

# `layer_norm` of only two scalars would be too ill-conditioned for second derivatives in float32.
POINTS = """group O3
model M(x: nodes of 5x0e + 1o, r: edges of 1o, g: graph) {{
    y = harmonics(r, 1)
    radial = mlp(bessel(norm(r), 3, cutoff=6.0), 4)
    h = point_conv(x, y, radial, g, keep=0e + 1o{0}) / 40 |> linear(gated(5x0e + 1o)) |> gate
    h = point_conv(layer_norm(h + x), y, radial, g, keep=0e{0}) / 40 |> batch_norm
    return linear(h, 0e), global_pool(h, mean, g)
}}"""
SPECS = {
    "pairs": POINTS.format(""),
    # Few knots, because a second derivative magnifies float32 rounding by the square of their number.
    "table": POINTS.format(", tabulate=true, knots=48, tolerance=1"),
    "grid": """group p4
model M(image: grid of trivial) {
    h = image |> conv(2 * regular, 3, padding=1) |> tanh
    h = h + conv(h, 2 * regular, 3, padding=1, bias=false) |> batch_norm |> silu
    return linear(h, vector), h |> pool(mean, 2) |> group_pool(mean) |> global_pool(mean)
}""",
}
EXPECTED_FAST_PATHS = {
    "pairs": {"direct call", "several kernels", "pairs"},
    "table": {"direct call", "several kernels"},
    "grid": {"direct call", "epilogue"},
    "nn": {"direct call", "several kernels"},
}


class ModuleNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        instructions = [(0, 1, 1, "uvu", True), (1, 1, 0, "uvu", True)]
        self.harmonics = gcomp.nn.SphericalHarmonics([0, 1], normalize=True)
        self.radial = gcomp.nn.Linear("0e", "4x0e", biases=True)
        self.convolution = gcomp.nn.TensorProductConv("2x0e + 2x1o", "0e + 1o", "2x0e + 2x1o", instructions)
        self.gate = gcomp.nn.Gate("2x0e", [torch.tanh], "2x0e", [torch.sigmoid], "2x1o")
        self.linear = gcomp.nn.Linear("2x0e + 2x1o", self.gate.irreps_in)
        self.product = gcomp.nn.FullyConnectedTensorProduct("2x0e + 2x1o", "2x0e + 2x1o", "0e + 1o")

    def forward(self, x, vectors, graph):
        weights = self.radial(vectors.norm(dim=1, keepdim=True))
        hidden = self.gate(self.linear(self.convolution(x, self.harmonics(vectors), weights, graph) / 10))
        return self.product(hidden, x), hidden


@cache
def load_package(subject, is_fused):
    if subject == "nn":
        return ModuleNetwork
    return gcomp.loads(SPECS[subject]).M if is_fused else load_unfused(SPECS[subject])


def count_fast_paths(patch):
    counts, apply, find_pairs = Counter(), Training.apply, pairs._find_pairs

    def count_direct_call(training, *arguments, is_direct):
        kernels = training.forward.program.kernels if is_direct else []
        counts["direct call"] += is_direct
        counts["several kernels"] += len(kernels) > 1
        counts["epilogue"] += any(getattr(node.operation, "epilogue", None) for node in kernels)
        return apply(training, *arguments, is_direct=is_direct)

    def count_pairs(*arguments):
        counts["pairs"] += bool(edges := find_pairs(*arguments))
        return edges

    patch.setattr(Training, "apply", count_direct_call)
    patch.setattr(pairs, "_find_pairs", count_pairs)
    return counts


def run_scenario(subject, seed, is_oracle):
    torch.manual_seed(seed)
    scenario = Scenario(randomize_weights(load_package(subject, not is_oracle)().double()), seed, is_oracle)
    previous_thread_count = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GCOMP_BACKEND", "reference" if is_oracle else "llvm")
        if is_oracle:
            patch.setattr(executor, "requires_dispatcher", lambda: True)
        counts = count_fast_paths(patch)
        torch.set_num_threads(scenario.thread_count)
        try:
            compute_loss(scenario.call_model(*scenario.draw_features())).backward()
            scenario.model.zero_grad()
            fast_paths = set(+counts)
            assert not fast_paths if is_oracle else fast_paths >= EXPECTED_FAST_PATHS[subject]
            return list(scenario.run_steps()), scenario.history
        except Exception as error:
            error.add_note(f"GCOMP_TEST_SEED={seed}, {is_oracle=}: {scenario.history}")
            raise
        finally:
            torch.set_num_threads(previous_thread_count)


def assert_scenario_matches(subject, seed):
    expected_steps, _ = run_scenario(subject, seed, is_oracle=True)
    actual_steps, history = run_scenario(subject, seed, is_oracle=False)
    for step_index, ((actual, is_float32), (expected, _)) in enumerate(zip(actual_steps, expected_steps)):
        if actual is None:
            continue
        # A gradient that cancels, such as that of a scale before a norm, keeps the rounding of its terms.
        floor = 1e-2 * max(tensor.abs().max() for tensor in expected)
        for tensor_index, (first, second) in enumerate(zip(actual, expected, strict=True)):
            error = (first - second).abs().max() / second.abs().max().clamp(min=floor)
            assert first.dtype == second.dtype and error <= (2e-3 if is_float32 else 1e-9), (
                f"GCOMP_TEST_SEED={seed}, {step_index=}, {tensor_index=}: {history}"
            )


@pytest.mark.parametrize("subject", EXPECTED_FAST_PATHS)
def test_a_random_scenario_matches_the_reference(subject):
    assert_scenario_matches(subject, FIRST_SEED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST_SEED + 1, FIRST_SEED + 1 + SEED_COUNT))
@pytest.mark.parametrize("subject", EXPECTED_FAST_PATHS)
def test_further_random_scenarios_match_the_reference(subject, seed):
    assert_scenario_matches(subject, seed)
