"""The oracle chooses no frame: it is a polynomial in the generator of the rotations about each edge."""

import numpy as np
import pytest
import torch

from gcomp.lowering.edge_frames import lower_edge_rotation, lower_from_edge_frame, lower_to_edge_frame
from gcomp.symbolic.edge_frames import list_frame_summands
from gcomp.symbolic.o3 import parse_irreps, wigner_d
from tests.lowering.execution import run_rowwise, to_ir_mul, to_mul_ir
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import o3, use_float64

# Both poles, the boundary between the charts, and one direction inside each chart
VECTORS = [[0, 2, 0], [0, -1, 0], [1, 0, 0], [0.6, -1e-9, -2], [0.3, 0.5, -0.7], [-1.1, -0.4, 0.2]]


def rotate_to_frame(x, r, type, mmax, has_reflections):
    rotation = run_rowwise(lower_edge_rotation(type, mmax), r)
    return run_rowwise(
        lower_to_edge_frame(type, mmax, has_reflections), to_ir_mul(x, type), rotation
    ), rotation


def split_frame_row(z, type, mmax, has_reflections):
    summands = list_frame_summands(type, mmax, has_reflections)
    parts = z.split([count * (2 if m else 1) for count, m, _ in summands], dim=1)
    return [
        (summand, part.unflatten(1, (-1, summand.multiplicity))) for summand, part in zip(summands, parts)
    ]


def multiply_in_frame(x, r, type, mmax, has_reflections):
    """Multiply order m by `m + 1 + i`, and order 0 by 1."""
    z, rotation = rotate_to_frame(x, r, type, mmax, has_reflections)
    parts = [
        (m + 1) * part + torch.stack([-part[:, 1], part[:, 0]], dim=1) if m else part
        for (_, m, _), part in split_frame_row(z, type, mmax, has_reflections)
    ]
    z = torch.cat([part.flatten(1) for part in parts], dim=1)
    return to_mul_ir(run_rowwise(lower_from_edge_frame(type, mmax, has_reflections), z, rotation), type)


def multiply_without_frame(x, r, type, mmax):
    results = []
    for columns, (count, irrep) in zip(type.slices, type.summands):
        with use_float64():
            generators = o3.so3_generators(irrep.degree).to(r)
        generator = torch.einsum("ea,aij->eij", r / r.norm(dim=1, keepdim=True), generators)
        identity, matrix = torch.eye(irrep.dim).to(r), 0
        for m in range(min(irrep.degree, mmax) + 1):
            projector = identity
            for other in set(range(irrep.degree + 1)) - {m}:
                projector = projector @ (generator @ generator + other**2 * identity) / (other**2 - m**2)
            matrix = matrix + ((m + 1) * identity + generator / max(m, 1)) @ projector
        results.append((x[:, columns].unflatten(1, (count, -1)) @ matrix.mT).flatten(1))
    return torch.cat(results, dim=1)


def assert_matches_oracle(irreps, mmax, has_reflections, order, device):
    type, r = parse_irreps(irreps), torch.tensor(VECTORS, dtype=torch.float64)
    assert_matches(
        lambda x, r: multiply_in_frame(x, r, type, mmax, has_reflections),
        lambda x, r: multiply_without_frame(x, r, type, mmax),
        [torch.randn(len(r), type.dim, dtype=r.dtype), r],
        order,
        device,
    )


def test_derivatives_are_right_in_every_direction(backend, device):
    assert_matches_oracle("2x0e + 3x1o + 0o + 2x1e + 2e", 1, True, 1 if backend == "triton" else 2, device)


@pytest.mark.parametrize(("irreps", "mmax", "order"), [("3e + 2x6e", 6, 1), ("4e + 7e", 2, 1), ("2e", 2, 3)])
def test_high_degrees_and_orders(monkeypatch, irreps, mmax, order):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert_matches_oracle(irreps, mmax, False, order, "cpu")


def test_a_reflection_acts_in_the_frame_as_its_type_says(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    type, mirror = parse_irreps("0e + 0o + 2x1o + 1e + 2e + 2o"), np.diag([-1.0, 1.0, 1.0])
    blocks = [np.kron(np.eye(count), wigner_d(irrep, mirror)) for count, irrep in type.summands]
    x, r = torch.randn(2, type.dim).double(), torch.tensor([[0, 0.6, 0.8], [0, -2.0, 1.0]]).double()
    mirrored_x = x @ torch.block_diag(*map(torch.tensor, blocks)).T
    before, after = (
        split_frame_row(rotate_to_frame(y, r, type, 2, True)[0], type, 2, True) for y in (x, mirrored_x)
    )
    assert [summand for summand, _ in before] == [(4, 0, False), (3, 0, True), (5, 1, False), (2, 2, False)]
    for ((_, m, is_sign), part), (_, mirrored_part) in zip(before, after):
        assert_close(mirrored_part, part * r.new_tensor([[1], [-1]] if m else [[-1 if is_sign else 1]]))


def test_an_edge_of_length_zero_keeps_only_degree_zero():
    type = parse_irreps("2x0e + 3x1o + 0o + 2x1e + 2e")
    x, r = torch.randn(1, type.dim).double(), torch.zeros(1, 3).double()
    is_scalar = torch.tensor([1, 1] + [0] * 9 + [1] + [0] * 11)
    assert_matches(
        lambda x, r: multiply_in_frame(x, r, type, 1, True),
        lambda x, r: x * is_scalar + 0 * r[:, :1],
        [x, r],
        2,
    )
