"""Compares the convolution of all potentials, exact and tabulated, with the same computation in e3nn."""

from math import pi

import pytest
import torch
import torch.nn.functional as F
from e3nn import nn, o3

from bench.hosts import use_default_dtype
from gcomp.algebra.expression import if_at_most
from gcomp.interop import devices
from gcomp.interop.modules import radial
from gcomp.interop.modules.compiled import CompiledProgram
from gcomp.interop.modules.convolution import translate_convolution
from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.translator import EDGES, NODES, Translator
from gcomp.runtime.extern_ops import pairs
from gcomp.runtime.graph import Graph
from tests.oracles.compare import assert_matches

NODE_COUNT, CUTOFF, JOINT = 4, 3.0, 1.234
# Enough for the tables of a GPU
DEVICE_EDGE_COUNT = 11_000


def compute_positive_part(x):
    return x.clamp(min=0) if torch.is_tensor(x) else if_at_most(x, 0, 0, x)


def compute_cubic_envelope(r):
    x = compute_positive_part(1 - r / CUTOFF)
    return x * x * x


def compute_kinked_envelope(r):
    x = compute_positive_part(r - JOINT)
    return compute_cubic_envelope(r) * (1 - x * x)


def compute_singular_envelope(r):
    return compute_cubic_envelope(r) / (r + 1e-6)


def compute_unmasked_envelope(r):
    return 1 - r * r / CUTOFF**2


class Layer:
    """An `envelope` takes a tensor or an expression."""

    def __init__(self, edge_count, envelope=compute_cubic_envelope, device="cpu", activation=F.silu):
        paths = [(0, 1, 1, "uvu", True), (1, 0, 2, "uvu", True), (1, 1, 0, "uvu", True)]
        with use_default_dtype(torch.float64):
            self.product = o3.TensorProduct(
                "3x0e+2x1o", "0e+1o", "2x0e+3x1o+2x1o", paths, shared_weights=False
            )
            self.net = nn.FullyConnectedNet([4, 8, 7], activation).to(device)
            self.x, self.y = torch.randn(NODE_COUNT, 9), torch.randn(edge_count, 4)
            self.frequencies = torch.arange(1.0, 5.0, device=device, requires_grad=True)
        self.index, self.envelope, self.device = torch.randint(NODE_COUNT, (2, edge_count)), envelope, device
        joint = JOINT if envelope is compute_kinked_envelope else CUTOFF
        self.tables = TableBuilder(CUTOFF, joint, has_envelope=envelope is not compute_unmasked_envelope)

        self.translator = translator = Translator()
        x, y = translator.read_entry("x", NODES, 9), translator.read_entry("y", EDGES, 4)
        translator.length = translator.read_entry("lengths", EDGES, 1).value
        operands = translator.length, translator.add_weight(self, "frequencies")
        basis = translator.map_columns(
            "basis", lambda r, w: radial.compute_bessel(r, w / pi) * envelope(r), *operands
        )
        output = translate_convolution(
            translator, self.product, radial.read_fully_connected_net(self.net), x, y, basis
        )
        self.program = CompiledProgram(translator, "layer", {"output": output})

    def run_program(self, x, y, lengths, tabulate=False):
        graph, tables = (
            Graph(self.index.to(x.device), NODE_COUNT),
            (self.tables, lengths) if tabulate else None,
        )
        return self.program.run({"x": x, "y": y, "lengths": lengths}, graph, tables=tables)["output"]

    def run_e3nn(self, x, y, lengths):
        lengths = lengths.to(self.device)
        weights = self.net(torch.sin(self.frequencies * lengths) / lengths * self.envelope(lengths)).cpu()
        messages = self.product(x.cpu()[self.index[0]], y.cpu(), weights)
        return messages.new_zeros(NODE_COUNT, 17).index_add(0, self.index[1], messages)

    def compute_table_errors(self, low, high):
        """Relative errors of the output, and of the gradients of the lengths and of two weights."""
        lengths = (
            torch.linspace(low, high, len(self.y), device=self.device).double()[:, None].requires_grad_()
        )
        arguments = self.x.to(self.device), self.y.to(self.device), lengths
        leaves = [lengths, self.net[0].weight, self.frequencies]
        outputs = self.run_program(*arguments, tabulate=True).cpu(), self.run_e3nn(*arguments)
        results = [[output, *torch.autograd.grad(output.square().sum(), leaves)] for output in outputs]
        return [((a - b).abs().max() / b.abs().max()).item() for a, b in zip(*results)]


def assert_near_rounding(errors):
    assert 1e-14 < errors[0] < 2e-7 and max(errors) < 1e-5


def test_the_exact_kernel_matches(backend, device):
    layer = Layer(6, device=device)
    lengths = 0.5 + 3 * torch.rand(6, 1).double()
    assert_matches(layer.run_program, layer.run_e3nn, [layer.x, layer.y, lengths], device=device)


def test_the_table_runs_on_each_back_end(backend, device):
    layer = Layer(20 if device.type == "cpu" else DEVICE_EDGE_COUNT, device=device)
    assert_near_rounding(layer.compute_table_errors(1.0, 1.01))
    assert layer.tables.table_count + layer.tables.device_table_count == 1


@pytest.fixture
def unreadable_tensors(monkeypatch):
    """Selects the code for a GPU."""
    monkeypatch.setattr(devices, "is_host_readable", lambda tensor: False)


for_each_table_case = pytest.mark.parametrize(
    ("envelope", "low", "high"),
    [
        (compute_cubic_envelope, 1e-4, 9.0),
        (compute_kinked_envelope, 0.5, 3.0),
        (compute_unmasked_envelope, 0.5, 3.6),
        (compute_singular_envelope, 0.5, 3.0),
    ],
    ids=["from zero to beyond the cutoff", "joint", "no envelope", "singularity outside the range"],
)


@for_each_table_case
def test_a_table_is_accurate(envelope, low, high):
    layer = Layer(3000, envelope)
    assert_near_rounding(layer.compute_table_errors(low, high))
    assert (layer.tables.device_table_count, layer.tables.table_count) == (0, 1)


@for_each_table_case
def test_a_device_table_is_accurate(unreadable_tensors, envelope, low, high):
    layer = Layer(DEVICE_EDGE_COUNT, envelope)
    assert_near_rounding(layer.compute_table_errors(low, high))
    assert (layer.tables.device_table_count, layer.tables.table_count) == (1, 0)


def test_the_knots_follow_the_weights():
    layer = Layer(3000)
    layer.compute_table_errors(0.5, 3.0)
    previous_count = layer.tables.knot_count
    layer.net[0].weight.data.mul_(8)
    assert_near_rounding(layer.compute_table_errors(0.5, 3.0))
    assert layer.tables.table_count == 2 and layer.tables.knot_count > previous_count


def test_a_device_table_is_refined_in_the_first_call_after_a_weight_update(unreadable_tensors):
    layer = Layer(DEVICE_EDGE_COUNT)
    for scale in (1, 30, 1 / 30):
        layer.net[0].weight.data.mul_(scale)
        assert_near_rounding(layer.compute_table_errors(0.5, 3.0))
    assert layer.tables.device_table_count == 3


@pytest.mark.parametrize(
    ("edge_count", "envelope", "reason"),
    [(3000, compute_singular_envelope, "accurate enough"), (30, compute_cubic_envelope, "too few edges")],
)
def test_a_call_is_exact_if_no_table_is_accurate_and_profitable(edge_count, envelope, reason):
    layer = Layer(edge_count, envelope)
    assert max(layer.compute_table_errors(1e-3, 3.0)) < 1e-12
    assert not layer.tables.table_count and reason in str(layer.tables)


def test_a_nan_length_reaches_the_result_of_a_tabulated_call():
    layer, lengths = Layer(3000), torch.linspace(0.5, 3, 3000).double()[:, None]
    lengths[7] = torch.nan
    actual, expected = (
        layer.run_program(layer.x, layer.y, lengths, True),
        layer.run_e3nn(layer.x, layer.y, lengths),
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert expected.isnan().any()


@pytest.mark.parametrize(
    ("envelope", "low", "high"),
    [(compute_singular_envelope, 1e-3, 3.0), (compute_unmasked_envelope, 1.0, 4.0)],
    ids=["singular", "out of range"],
)
def test_an_inaccurate_device_table_fails_an_assertion(unreadable_tensors, envelope, low, high):
    with pytest.raises(RuntimeError, match="tabulate=False"):
        Layer(DEVICE_EDGE_COUNT, envelope).compute_table_errors(low, high)


def test_a_device_runs_few_edges_exactly(unreadable_tensors):
    layer = Layer(3000)
    assert max(layer.compute_table_errors(0.5, 3.0)) < 1e-12
    assert not layer.tables.device_table_count and "too few edges" in str(layer.tables)


def test_a_network_with_a_nonsmooth_activation_has_no_table():
    assert Layer(1).translator.length and not Layer(1, activation=F.relu).translator.length


@pytest.mark.parametrize("order", ["lengths first", "weights first"])
def test_paired_edges_match_to_second_order(monkeypatch, order):
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", 0)
    layer = Layer(12)
    layer.index = torch.cat([layer.index[:, :6], layer.index[:, :6].flip(0)], 1)
    lengths = (0.5 + torch.rand(6, 1).double()).repeat(2, 1).requires_grad_()
    leaves, results = [lengths, layer.frequencies, layer.net[0].weight], []
    for function in (layer.run_program, layer.run_e3nn):
        output = function(layer.x, layer.y, lengths)
        first_leaves = leaves[:1] if order == "lengths first" else leaves[1:]
        gradients = torch.autograd.grad(output.square().sum(), first_leaves, create_graph=True)
        loss = sum(gradient.sin().sum() for gradient in gradients)
        results.append([output, *gradients, *torch.autograd.grad(loss, leaves)])
    assert max((a - b).abs().max() / b.abs().max() for a, b in zip(*results)) < 1e-10
