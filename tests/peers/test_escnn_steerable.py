"""Steerable specs beside escnn, in the environment of escnn-requirements.txt. Its bases are in float32."""

import numpy as np
import pytest
import torch

from gcomp.cli.rotations import measure_rotation_error
from gcomp.symbolic.o3 import Irrep, wigner_d
from gcomp.testing import sample_elements
from tests.layers.test_steerable import get_convolution
from tests.oracles.compare import assert_close
from tests.oracles.steerable import assert_same_span
from tests.specs import create_model, draw_normal

nn = pytest.importorskip("escnn.nn")
gspaces = pytest.importorskip("escnn.gspaces")
pytestmark = pytest.mark.slow

# From escnn's (x, y, z) to (depth, row, column)
AXES = np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]])


def create_space(group):
    if group.endswith("O3"):
        return gspaces.rot3dOnR3() if group == "SO3" else gspaces.flipRot3dOnR3()
    count = int(group[2:-1]) if "(" in group else -1
    if group == "D(1)":
        return gspaces.flip2dOnR2()
    return gspaces.flipRot2dOnR2(count) if group[0] in "DO" else gspaces.rot2dOnR2(count)


def create_field(group, text):
    """Return escnn's type of one field, and the orthogonal matrix from its components to gcomp's."""
    space = create_space(group)
    if text[0].isdigit():
        irrep = Irrep(int(text[0]), -1 if text[1] == "o" else 1)
        host = space.irrep(*[int(irrep.parity < 0)] * (group == "O3"), irrep.degree)
        elements = [space.fibergroup.sample() for _ in range(6)]
        actions = [wigner_d(irrep, AXES @ space.basespace_action(g) @ AXES.T) for g in elements]
        # By Schur's lemma, only the intertwiner is fixed by all elements.
        mean = np.mean([np.kron(action, host(g)) for action, g in zip(actions, elements)], axis=0)
        change = np.linalg.svd(mean - np.eye(len(mean)))[2][-1].reshape(irrep.dim, -1) * irrep.dim**0.5
        return nn.FieldType(space, [host]), change
    if text.startswith("frequency"):
        host = space.irrep(*[1] * (group[0] in "DO"), int(text[-2]))
    else:
        host = getattr(space, f"{text}_repr")
    return nn.FieldType(space, [host]), np.eye(host.size)


@torch.no_grad()
def read_host_filters(group, source, target, kernel, **options):
    """Return escnn's basis as `[weight, target, source, tap]`, in gcomp's components."""
    (source, before), (target, after) = create_field(group, source), create_field(group, target)
    conv = (nn.R3Conv if group.endswith("O3") else nn.R2Conv)(source, target, kernel, bias=False, **options)
    filters = torch.stack([conv.basisexpansion(row) for row in torch.eye(len(conv.weights))]).double()
    return np.einsum("at,bs,wtsp->wabp", after, before, filters.numpy())


CASES = [
    ("C(8)", "regular", "regular", 5),
    ("C(8)", "trivial", "regular", 7),
    ("C(6)", "frequency(1)", "regular", 4),
    ("D(8)", "regular", "regular", 3),
    ("D(8)", "regular", "frequency(1)", 5),
    ("D(2)", "regular", "regular", 5),
    ("D(1)", "regular", "regular", 3),
    ("SO2", "frequency(1)", "frequency(3)", 9),
    ("O2", "frequency(2)", "frequency(1)", 5),
    ("SO3", "1e", "2e", 3),
    ("O3", "1o", "1e", 5),
]


@pytest.mark.parametrize(("group", "source", "target", "kernel"), CASES)
def test_the_default_bases_span_the_same_space(group, source, target, kernel):
    ours = get_convolution(group, source, target, kernel).expand_pattern()
    theirs = read_host_filters(group, source, target, kernel)
    assert len(ours) == len(theirs) == assert_same_span(ours, theirs, 1e-5)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("frequency_cutoff=3", {"frequencies_cutoff": 3.0}),
        ("dilation=2", {"dilation": 2}),
        ("rings=[0, 1.5, 2.5], sigma=0.5", {"rings": [0.0, 1.5, 2.5], "sigma": 0.5}),
    ],
)
def test_the_options_mean_the_same(text, options):
    ours = get_convolution("C(8)", "trivial", "regular", f"5, {text}").expand_pattern()
    assert_same_span(ours, read_host_filters("C(8)", "trivial", "regular", 5, **options), 1e-5)


@pytest.mark.parametrize("group", ["C(8)", "D(8)", "D(1)"])
def test_elements_and_channels_have_escnns_order(group):
    type, _ = create_field(group, "regular")
    port, x = (
        create_model(f"steerable({group})", "x: grid of regular", "x").inputs["x"],
        draw_normal(1, type.size, 5, 5),
    )
    for index, element in enumerate(type.fibergroup.elements):
        centre = type.transform_fibers(x, element)[..., 2, 2]
        assert_close(port.act(index, x)[..., 2, 2].float(), centre)
        if index in port.elements:
            assert_close(port.act(index, x).float(), type.transform(x, element))


@pytest.mark.parametrize(("group", "source", "target", "kernel"), [CASES[n] for n in (0, 4, 7, 8, 10)])
@torch.no_grad()
def test_the_error_at_other_angles_is_no_worse_than_escnns(group, source, target, kernel):
    """The error depends on the weights, so the spec's are fitted to escnn's filter. The input is the same."""
    layer = f"conv(x, {target}, {kernel}, padding={kernel // 2}, bias=false)"
    model = create_model(f"steerable({group})", f"x: grid of {source}", layer)
    basis = torch.tensor(get_convolution(group, source, target, kernel).expand_pattern())
    host_basis = torch.tensor(read_host_filters(group, source, target, kernel))
    filter = torch.tensordot(draw_normal(len(host_basis)), host_basis, 1)
    fit = torch.linalg.lstsq(basis.flatten(1).T, filter.view(-1, 1))
    model.conv_1.weight.copy_(fit.solution[..., None])
    rank = len(model.outputs[0].windows)

    def run_host(x):
        convolve = torch.conv3d if rank == 3 else torch.conv2d
        return convolve(x, filter.unflatten(2, [kernel] * rank), padding=kernel // 2)

    run_host.inputs, run_host.outputs = model.inputs, model.outputs
    x = draw_normal(2, filter.shape[1], *[33 if rank == 2 else 17] * rank)
    elements = [1, 3] if "(" in group else sample_elements(group, None)[:2]
    ours, theirs = (measure_rotation_error(each, [x], elements) for each in (model, run_host))
    assert ours <= theirs + 1e-5 < 0.1
