"""`frequency(k)`, `linear` and `fourier_activation` beside escnn's, in the same bases."""

import numpy as np
import pytest
import torch

import gcomp
from tests.specs import create_model, draw_normal

nn = pytest.importorskip("escnn.nn")
gspaces = pytest.importorskip("escnn.gspaces")
groups = pytest.importorskip("escnn.group")
pytestmark = pytest.mark.slow

CONTINUOUS = {
    "SO2": (groups.so2_group, "trivial + frequency(1) + frequency(2)"),
    "O2": (groups.o2_group, "trivial + pseudoscalar + 2 * frequency(1) + 2 * frequency(2)"),
}


@pytest.mark.parametrize(
    ("name", "create_group"),
    [("C(7)", lambda: groups.cyclic_group(7)), ("D(8)", lambda: groups.dihedral_group(8))],
)
def test_a_frequency_has_the_matrices_of_escnns_irrep(name, create_group):
    group = create_group()
    for index, element in enumerate(group.elements):
        irrep = group.irrep(3) if name[0] == "C" else group.irrep(1, 3)
        assert np.allclose(gcomp.act(name, "frequency(3)", index, torch.eye(2).double()).T, irrep(element))


@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_action_the_weight_count_and_the_activation_match(name):
    create_group, type = CONTINUOUS[name]
    group = create_group(maximum_frequency=4)
    activation = nn.FourierELU(gspaces.no_base_space(group), 1, group.bl_irreps(2), type="regular", N=12)
    model = create_model(name, f"x: {type}", "fourier_activation(x, elu, samples=12), linear(x)")
    field, x = activation.in_type, draw_normal(5, activation.in_type.size)
    # escnn's matrices are float32.
    assert torch.allclose(model(x)[0], activation.double()(field(x)).tensor, atol=1e-5)
    assert model.linear_1.weight.numel() == nn.Linear(field, field, bias=False).weights.numel()
    for element in group.grid(type="regular", N=5):
        actual = model.inputs["x"].act(group.standard_representation()(element), x)
        assert np.allclose(actual, x.numpy() @ field.representation(element).T)
