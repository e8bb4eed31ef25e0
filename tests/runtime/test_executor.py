"""A model as one autograd node, against the same kernels as nodes of their own, through the dispatcher."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bench.measure import measure_peak_bytes
from gcomp.jit import llvm_runner
from gcomp.runtime import native
from gcomp.runtime.ops import list_kernel_calls
from tests.oracles.compare import assert_close
from tests.specs import format_spec, load_package
from tests.stored.fixtures import flatten_all

SPEC = """
group O3
block Layer(h, y, basis, g) {
    return (h |> linear |> point_conv(y, mlp(basis, 4), g, keep=2x0e + 2x1o) |> linear(4x0e + 2x1o))
        + linear(h, 4x0e + 2x1o, unreached=zero) |> gate
}
model M(x: nodes of 2x0e, r: edges of 1o, g: graph) {
    y = harmonics(r, 1)
    basis = bessel(norm(r), 3, cutoff=5.0)
    return x |> Layer(y, basis, g) |> Layer(y, basis, g) |> linear(0e)
}
model Heads(x: 2x0e) {
    return x |> linear(3x0e) |> tanh |> linear(0e), x |> linear(20x0e) |> linear(20x0e) |> tanh
}
"""


class PassThroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@contextmanager
def run_kernel_by_kernel():
    """Under hooks on saved tensors, a model's kernels are not grouped."""
    with PassThroughMode(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        yield


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    return load_package(SPEC).M().double()


def draw_arguments(nodes=4, edges=9, device="cpu"):
    x, r = (torch.randn(shape, dtype=torch.float64, device=device) for shape in ((nodes, 2), (edges, 3)))
    return x, r.requires_grad_(), torch.randint(nodes, (2, edges), device=device)


def compute_forces(model, values, create_graph=False):
    energy = model(*values).square().sum()
    return energy, torch.autograd.grad(energy, values[1], create_graph=create_graph)[0]


def run_training_step(model, values):
    energy, gradients = compute_forces(model, values, create_graph=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return flatten_all([energy, gradients, torch.autograd.grad(energy + gradients.square().sum(), trained)])


def compute_third_order(model, values):
    gradients = compute_forces(model, values, create_graph=True)[1]
    (second_gradients,) = torch.autograd.grad(gradients.square().sum(), values[1], create_graph=True)
    return flatten_all(torch.autograd.grad(second_gradients.square().sum(), [values[1], *model.parameters()]))


def assert_matches_separate_kernels(step):
    with run_kernel_by_kernel():
        expected = step()
    assert_close(step(), expected)


class OutputRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.accesses = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.accesses |= {
            spec.access for operation, _ in list_kernel_calls(op, args) for spec in operation.outputs
        }
        return op(*args, **(kwargs or {}))


def test_a_model_is_one_node_and_so_is_its_gradient(model):
    values = draw_arguments()
    energies = model(*values)
    (gradients,) = torch.autograd.grad(energies, values[1], torch.ones_like(energies), create_graph=True)

    def list_producers(node):
        return {other for other, _ in node.next_functions if other and not hasattr(other, "variable")}

    assert list_producers(energies.grad_fn) == set() and list_producers(gradients.grad_fn) == {
        energies.grad_fn
    }


def test_each_back_end_trains_on_forces_as_op_by_op(model, backend, device):
    values = draw_arguments(2, 2, device)
    with run_kernel_by_kernel():
        expected = flatten_all(compute_forces(model.to(device), values))
    assert_close(flatten_all(compute_forces(model, values)), expected)


@pytest.mark.parametrize("step", [run_training_step, compute_third_order])
def test_higher_derivatives_are_those_of_the_ops(model, step):
    for values in (draw_arguments(), draw_arguments(3, 1), draw_arguments(3, 0)):
        assert_matches_separate_kernels(lambda values=values: step(model, values))


def test_any_weights_may_be_frozen(model):
    values, weights = draw_arguments(), list(model.parameters())
    for phase in range(3):
        for number, weight in enumerate(weights):
            weight.requires_grad_(number % 3 == phase)
        assert_matches_separate_kernels(lambda: run_training_step(model, values))


def test_forces_compute_no_gradient_of_a_weight(model):
    with OutputRecorder() as recorder:
        compute_forces(model, draw_arguments(), create_graph=True)
    assert "row" in recorder.accesses and "shared" not in recorder.accesses


def test_a_forward_and_a_backward_pass_are_one_native_call_each(monkeypatch):
    calls, run_commands = [], llvm_runner.load_sequence_runner()
    monkeypatch.setattr(llvm_runner, "load_sequence_runner", lambda: lambda c: calls.append(run_commands(c)))
    model, values = load_package(SPEC.replace("5.0", "5.5")).M().double(), draw_arguments()
    actual = flatten_all(compute_forces(model, values))
    assert len(calls) == 2
    with run_kernel_by_kernel():
        assert_close(actual, flatten_all(compute_forces(model, values)))


def test_a_native_call_resumes_with_a_larger_workspace(monkeypatch):
    model, values = load_package(SPEC).M().double(), draw_arguments()
    expected = flatten_all(compute_forces(model, values))
    monkeypatch.setattr(llvm_runner, "_workspace", llvm_runner._Workspace(8))
    assert torch.equal(flatten_all(compute_forces(model, values)), expected)


def test_a_backward_pass_may_be_batched_or_seen_by_a_mode(model):
    values = draw_arguments()
    energies, cotangents = model(*values), torch.eye(4, dtype=torch.float64)[..., None]
    rows = [torch.autograd.grad(energies, values[1], seed, retain_graph=True)[0] for seed in cotangents]
    batched = torch.vmap(lambda seed: torch.autograd.grad(energies, values[1], seed, retain_graph=True)[0])
    assert_close(batched(cotangents), torch.stack(rows))
    with run_kernel_by_kernel():
        assert_close(torch.autograd.grad(energies, values[1], cotangents[0])[0], rows[0])


def test_results_that_share_nothing_have_their_own_backward_passes(model):
    heads = load_package(SPEC).Heads()
    first, second = heads(torch.randn(3, 2))
    first.sum().backward()
    assert [weight.grad is None for weight in heads.parameters()] == [False, False, True, True]
    second.mul_(2).sum().backward()


def test_a_weight_that_changes_before_the_backward_pass_is_refused(model):
    energy, weight = model(*draw_arguments()).sum(), model.Layer_2.linear_1.weight
    weight.data = weight.data[1:]
    with pytest.raises(ValueError, match="should be"):
        energy.backward()
    with pytest.raises(ValueError, match="should be"):
        model(*draw_arguments())


def test_tied_weights_get_the_sum_of_their_gradients_and_may_be_untied(model):
    values, (first, second) = draw_arguments(), (model.Layer_1.mlp_1, model.Layer_2.mlp_1)
    for weight in (first.weight_0, second.weight_0):
        second.weight_0 = weight
        assert_matches_separate_kernels(lambda: run_training_step(model, values))


def test_a_parametrised_weight_is_the_one_that_is_used(model):
    values = draw_arguments()
    before = model(*values)
    parametrize.register_parametrization(model.linear_1, "weight", torch.nn.Tanh())
    assert not torch.equal(model(*values), before)
    assert_matches_separate_kernels(lambda: run_training_step(model, values))


def test_threads_may_share_a_model(model, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    batches = [draw_arguments(nodes, 40 * nodes) for nodes in range(2, 14)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda values: flatten_all(compute_forces(model, values)), batches))
    assert all(
        torch.equal(a, flatten_all(compute_forces(model, values))) for a, values in zip(results, batches)
    )


def run_inference(model, values):
    with torch.no_grad():
        model(*values)


@pytest.mark.parametrize("step", [run_inference, compute_forces, run_training_step])
def test_one_node_needs_no_more_memory_than_a_node_for_each_kernel(monkeypatch, step):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    monkeypatch.setattr(native, "MAX_ALLOCATED_BYTES", 0)
    layers = " |> linear(20x0e) |> tanh" * 4
    model = load_package(format_spec("O3", "x: 2x0e, r: 3x0e", f"concat(x, r){layers} |> linear(0e)")).M()
    values, peaks = (torch.randn(300, 2), torch.randn(300, 3, requires_grad=True)), []
    for context in (nullcontext, run_kernel_by_kernel):
        with context():
            peaks.append(measure_peak_bytes(lambda: step(model, values), torch.device("cpu")))
    assert peaks[0] <= 1.05 * peaks[1]


def test_checkpointing_may_be_seen_by_a_mode_in_one_pass_and_not_in_the_other(model):
    values = draw_arguments()
    with PassThroughMode():
        energy = checkpoint(model, *values, use_reentrant=False).square().sum()
    assert_close(torch.autograd.grad(energy, values[1])[0], compute_forces(model, values)[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("compiles_forward", [False, True])
def test_compile_may_break_its_graph_at_the_backward_pass(model, compiles_forward):
    values = draw_arguments()
    function = model if compiles_forward else torch.compiler.disable(model)
    assert_close(
        flatten_all(torch.compile(compute_forces, backend="aot_eager")(function, values)),
        flatten_all(compute_forces(model, values)),
    )


def test_a_graph_goes_without_the_garbage_collector(model, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    energy, gradients = compute_forces(model, draw_arguments(), create_graph=True)
    node = weakref.ref(gradients.grad_fn)
    del energy, gradients
    assert node() is None
