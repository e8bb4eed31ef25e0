"""`linear` in the basis of irreps and as a dense matrix, against the expansion of its weights."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from gcomp.algebra.convolution import Convolution
from gcomp.export import to_torch
from gcomp.lowering.linear import get_basis_maps
from gcomp.schedule.cost import estimate_work
from tests.gpu.chip import compile_reports
from tests.oracles.compare import assert_close
from tests.specs import check_model, create_model, draw_normal, format_spec, list_operations

# The group, the source, the target, and the number of blocks that run in the basis of irreps
CASES = [
    ("p4m", "10 * regular", "17 * regular", 1),
    ("C(5)", "20 * regular", "19 * regular", 1),
    ("S(6)", "11 * defining", "12 * defining", 1),
    ("p4", "2 * trivial + 20 * regular + vector", "20 * regular + 3 * vector + 18 * regular", 2),
    ("p4m", "regular + 2 * trivial", "3 * regular", 0),
]


def expand_weights(weights, source, target):
    """Return the `[target, source]` matrix for the layout of arguments and results."""
    rows, offset = [[] for _ in target.summands], 0
    variances = np.zeros(len(rows))
    for (m, a), (j, (n, b)) in product(source.summands, enumerate(target.summands)):
        maps = get_basis_maps(a, b)
        basis = torch.zeros(len(maps), b.dim, a.dim, dtype=torch.float64)
        for number, entries in enumerate(maps):
            for entry in entries:
                basis[number, entry.target, entry.source] = entry.coefficient
        block = weights[offset : (offset := offset + len(maps) * m * n)].view(len(maps), m, n)
        rows[j].append(torch.einsum("wts,wmn->ntms", basis, block).reshape(n * b.dim, m * a.dim))
        variances[j] += m * float(basis.square().sum()) / b.dim
    return torch.cat([torch.cat(row, 1) / variance**0.5 for row, variance in zip(rows, variances)])


def compute_derivatives(function, x, weight):
    y = function(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, weight], create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), [x, weight])
    return [y, *gradients, *second]


def assert_matches_expansion(group, source, target, device="cpu"):
    spec = group, f"x: {source}", f"linear(x, {target})"
    model, (result,) = create_model(*spec).to(device), check_model(format_spec(*spec)).models[0].outputs
    (weight,), types = model.parameters(), (result.inputs[0].type, result.type)
    x = draw_normal(5, types[0].dim).to(device).requires_grad_()
    expected = compute_derivatives(lambda x: x @ expand_weights(weight.cpu(), *types).T.to(x), x, weight)
    for values in zip(compute_derivatives(model, x, weight), expected, strict=True):
        assert_close(*(value.cpu() for value in values))


@pytest.mark.parametrize(("group", "source", "target", "block_count"), CASES)
def test_each_form_keeps_the_meaning_of_the_weights(group, source, target, block_count):
    operations = list_operations(format_spec(group, f"x: {source}", f"linear(x, {target})"))
    assert sum(isinstance(op, Convolution) for op in operations) == block_count
    assert_matches_expansion(group, source, target)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("type", ["20 * regular", "2 * regular"])
def test_triton_runs_each_form(backend, device, type):
    assert_matches_expansion("p4", type, type, device)


def test_a_wide_p4m_map_takes_12_of_64_multiplications_and_fuses_its_activation():
    spec = format_spec("p4m", "x: grid of 96 * regular", "linear(x, 64 * regular, true) |> gelu")
    *_, block = list_operations(spec)
    assert block.epilogue and estimate_work(block, [1, 1, 1], "float32").dot_flops == 2 * 12 * 96 * 64


def test_a_narrow_map_keeps_the_layout_of_its_argument():
    operations = list_operations(format_spec("p4m", "x: 3 * regular", "linear(x)"))
    assert [op.name for op in operations] == ["matrix", "linear"]


def test_grids_trace_export_and_take_empty_batches(reference):
    model = create_model("p4", "x: grid of 16 * regular", "linear(x, bias=true) |> relu |> linear(regular)")
    x = draw_normal(2, 64, 3, 2)
    assert_close(to_torch(model).double()(x), model(x))
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert model(x[:0]).shape == (0, 4, 3, 2)


@pytest.mark.slow
def test_a_block_and_its_gradients_compile_for_sm_90():
    pytest.importorskip("triton")
    *_, block = list_operations(format_spec("p4", "x: 16 * regular", "linear(x)"))
    assert compile_reports(replace(block, epilogue=None, outputs=("target", "filter")), "cuda:90", code=False)
