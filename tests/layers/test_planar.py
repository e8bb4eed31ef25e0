"""SO2, O2 and `frequency(k)`. The oracles are complex numbers, and characters integrated over the circle."""

from itertools import product

import numpy as np
import pytest
import torch

import gcomp
from gcomp.cli.verification import verify_model
from gcomp.symbolic import PlanarIrrep, coupling_basis, decompose
from gcomp.testing import assert_equivariant
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import check_model, create_model, draw_normal, format_spec

TYPE = "2 * trivial + pseudoscalar + 2 * vector + frequency(2) + frequency(3)"


def as_complex(x):
    return torch.view_as_complex(x.unflatten(1, (-1, 2)).contiguous())


def as_real(z):
    return torch.view_as_real(z.resolve_conj()).flatten(1)


@pytest.mark.parametrize("k", [1, 2, 3, 4, 9])
@pytest.mark.parametrize(
    ("group", "count"), [("C(5)", 5), ("C(8)", 8), ("D(4)", 4), ("D(7)", 7), ("p4m", 4), ("p6", 6), ("p2", 2)]
)
def test_a_frequency_of_a_finite_group_multiplies_by_roots_of_unity(group, count, k):
    x = draw_normal(3, 2)
    for index in range(count * (2 if group[0] == "D" or group[-1] == "m" else 1)):
        z = as_complex(x).conj() if index >= count else as_complex(x)
        expected = as_real(z * np.exp(2j * np.pi * k * index / count))
        assert_close(gcomp.act(group, f"frequency({k})", index, x), expected)
        sign = -1 if index >= count else 1
        assert_close(gcomp.act(group, "2 * pseudoscalar", index, x), sign * x)


def test_an_element_of_o2_is_an_angle_or_a_matrix():
    x, reflection = draw_normal(3, 2), [[0.6, 0.8], [0.8, -0.6]]
    assert_close(gcomp.act("SO2", "frequency(3)", 0.4, x), as_real(as_complex(x) * np.exp(1.2j)))
    expected = as_real(as_complex(x).conj() * (0.6 + 0.8j) ** 3)
    assert_close(gcomp.act("O2", "frequency(3)", reflection, x), expected)
    assert_close(gcomp.act("O2", "2 * pseudoscalar", reflection, x), -x)
    with pytest.raises(ValueError, match="SO2 is a rotation"):
        gcomp.act("SO2", "vector", reflection, x)
    with pytest.raises(ValueError, match="orthogonal 2x2"):
        gcomp.act("O2", "vector", np.eye(3), x)


@pytest.mark.parametrize("group", ["SO2", "O2", "C(3)", "D(4)", "p4", "p6m", "pm"])
def test_vector_is_frequency_one(group):
    (model,) = check_model(
        format_spec(group, "x: vector + trivial, y: frequency(1) + frequency(0)", "x + y")
    ).models
    assert model.outputs[0].type.dim == 3


def test_restriction_keeps_a_frequency(reference):
    model = create_model(
        "D(10)", "x: frequency(3), y: trivial", "restrict(x, C(5)) + linear(restrict(x, C(5)), frequency(3))"
    )
    assert_equivariant(model, draw_normal(3, 2), draw_normal(3, 1))


def test_a_user_may_name_values_as_the_new_types():
    text = "group p4\nconst pseudoscalar = 2\nconst frequency = 3\n"
    text += "model M(x: pseudoscalar * frequency * trivial) { return x }"
    assert check_model(text).models[0].outputs[0].type.dim == 6


@pytest.mark.parametrize("group", ["SO2", "O2"])
def test_couplings_are_invariant_orthonormal_and_complete(group):
    irreps = [PlanarIrrep(group, k) for k in range(5)] + [PlanarIrrep(group, 0, -1)] * (group == "O2")
    angles = np.arange(32) * np.pi / 16 + 0.1
    elements = [np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in angles]
    elements += [matrix * [1, -1] for matrix in elements if group == "O2"]
    matrices = {irrep: np.array([irrep.get_matrix(element) for element in elements]) for irrep in irreps}
    for factors in product(irreps, repeat=3):
        basis, actions = coupling_basis(*factors), [matrices[factor] for factor in factors]
        assert len(basis) == round(np.prod([np.einsum("gii->g", m) for m in actions], axis=0).mean())
        assert np.allclose(np.einsum("gai,gbj,gck,pijk->gpabc", *actions, basis), basis, atol=1e-14)
        assert np.allclose(np.einsum("pijk,qijk->pq", basis, basis), np.eye(len(basis)))


def test_products_decompose():
    assert str(decompose(*[PlanarIrrep("O2", 2)] * 2)) == "trivial + pseudoscalar + frequency(4)"
    assert str(decompose(*[PlanarIrrep("SO2", 1)] * 3)) == "3 * frequency(1) + frequency(3)"


def test_linear_under_so2_multiplies_by_a_complex_matrix(backend, device):
    model = create_model("SO2", "x: 5 * frequency(2)", "linear(x, 3 * frequency(2))").to(device)
    (name, weight), *_ = model.named_parameters()

    def multiply(x, weight):
        real, imaginary = weight.view(2, 5, 3)
        return as_real(as_complex(x) @ torch.complex(real, -imaginary)) / 10**0.5

    inputs = [draw_normal(7, 10), weight.detach().cpu()]
    assert_matches(lambda x, w: torch.func.functional_call(model, {name: w}, x), multiply, inputs, 2, device)


@pytest.mark.parametrize("group", ["SO2", "O2", "D(7)"])
@pytest.mark.parametrize(
    "result",
    [
        f"linear(x, gated({TYPE}), bias=true) |> gate |> layer_norm |> batch_norm |> norm_activation",
        f"tensor_product(x, x, {TYPE} + frequency(5))",
        "concat(select(x, vector) * dot(x, x), norm(x))",
    ],
)
def test_layers_on_rows_are_equivariant(reference, group, result):
    assert_equivariant(create_model(group, f"x: {TYPE}", result), draw_normal(6, 11))


@pytest.mark.parametrize("group", ["SO2", "O2"])
def test_message_passing_in_the_plane_is_equivariant(reference, group):
    message = f"tensor_product(sender(x, g), harmonics(r, 2), {TYPE}, weights=bessel(norm(r), 3, 4.0))"
    result = f"aggregate({message}, g)"
    model = create_model(group, f"x: nodes of {TYPE}, r: edges of vector, g: graph", result)
    assert_equivariant(model, draw_normal(4, 11), draw_normal(9, 2), torch.randint(4, (2, 9)))


def test_harmonics_are_powers_of_the_direction(backend, device):
    def compute_powers(r):
        z = as_complex(r) / r.norm(dim=1, keepdim=True)
        return torch.cat([torch.ones_like(z.real), *(2**0.5 * as_real(z**k) for k in (1, 2, 3))], dim=1)

    model = create_model("O2", "r: edges of vector", "harmonics(r, 3)")
    assert_matches(model, compute_powers, [draw_normal(5, 2)], 2, device)
    assert model(torch.zeros(1, 2, device=device).double()).tolist() == [[1, 0, 0, 0, 0, 0, 0]]


def test_verify_measures_each_element_of_a_restriction_once(reference):
    arguments = "O2", "x: vector", "restrict(x, C(5)) |> linear"
    results = verify_model(check_model(format_spec(*arguments)).models[0], create_model(*arguments), 1)
    assert [r.subject for r in results if "kernels" not in r.subject] == ["C(5), at 5 elements"]


def test_a_test_under_o2_includes_reflections():
    def rotate(x):
        return as_real(1j * as_complex(x))

    types = {"inputs": ["vector"], "outputs": ["vector"]}
    assert_equivariant(rotate, draw_normal(3, 2), group="SO2", **types)
    with pytest.raises(AssertionError, match="not equivariant"):
        assert_equivariant(rotate, draw_normal(3, 2), group="O2", **types)
