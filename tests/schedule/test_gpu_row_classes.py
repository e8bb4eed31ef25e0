"""Rows of one class share a row of a projection: an edge and its reverse share their radial weights."""

from dataclasses import replace

import pytest
import torch

from gcomp.algebra.derivative import derive_jvp, derive_vjp
from gcomp.algebra.expression import read, substitute
from gcomp.algebra.operation import compute_digest, decode, encode
from gcomp.algebra.rowwise import OperandSpec, VectorLoop, Write
from gcomp.jit.workspace import collect_projections, restore_projections, select_projections
from gcomp.runtime.index import prepare_index
from gcomp.schedule import gpu
from gcomp.schedule.gpu.counts import count_kernels
from gcomp.schedule.gpu.rows.task import Config, ProductTiling
from gcomp.schedule.gpu.target import GpuTarget
from tests.gpu.checked import DEVICE, assert_matches_reference, run_reference, run_sanitized
from tests.gpu.chip import CHIPS, assert_fits
from tests.gpu.operations import create_point_conv_op, derive_backward
from tests.oracles.compare import assert_close
from tests.schedule.random_maps import draw_arguments

pytest.importorskip("triton")

H100 = GpuTarget.parse("cuda:90")
RADIAL, MATRIX = 2, 3


def add_class_index(op):
    inputs = [spec._replace(class_index=2) if n == RADIAL else spec for n, spec in enumerate(op.inputs)]
    return replace(op, inputs=tuple(inputs), index_count=3)


def create_forces_op(forward):
    """Return the gradients of the features and the harmonics, and that of the length. The last is a product
    of a further input, the radial features' derivative, with the same matrix."""
    (term,) = derive_vjp(forward, (0, 1), (0,))
    op = term.operation
    derivative = len(op.inputs)
    mapping = {n: n + 1 for n in range(derivative, len(op.tensors))}
    loops = [loop.remap_operands(mapping) for loop in op.loops]
    length = loops[0].writes[0].destination._replace(tensor=len(op.tensors) + 1, offset=0, stride=0)
    for lanes, writes in forward.loops:
        value = sum(read(destination) * value for destination, value in writes)
        (value,) = substitute([value], lambda access: read(access.remap_operands({RADIAL: derivative})))
        loops.append(VectorLoop(lanes, (Write(length, value),)))
    inputs = (*op.inputs, op.inputs[RADIAL])
    return replace(op, inputs=inputs, outputs=(*op.outputs, OperandSpec(1)), loops=tuple(loops))


def draw_classes(op, classes, dtype=torch.float32):
    """Return arguments whose hinted inputs are equal within `classes`, and the sizes."""
    sizes, classes = [len(classes), 3, 2, len(classes)], classes.to(DEVICE)
    tensors = list(draw_arguments(op, sizes, dtype, DEVICE)[:-4])
    for position, spec in enumerate(op.inputs):
        if spec.class_index is not None:
            tensors[position] = tensors[position][classes]
    return [*tensors, *prepare_index(classes, len(classes), "classes")], sizes


CLASSES = {
    "pairs": lambda: torch.randperm(140) // 2,
    "singletons": lambda: torch.randperm(70),
    "one class": lambda: torch.zeros(70, dtype=torch.long),
    "gaps": lambda: torch.randint(70, (70,)),
}


@pytest.mark.parametrize("name", CLASSES)
def test_any_classes_match_the_reference(name):
    op = add_class_index(create_point_conv_op("32x0e", 0, 9))
    tensors, sizes = draw_classes(op, CLASSES[name]())
    assert_matches_reference(op, sizes, tensors=tensors)


@pytest.mark.parametrize("limit", ["", "2500"], ids=["whole", "chunks"])
@pytest.mark.parametrize("config", [None, Config(prefetch=True, projection=ProductTiling(rows=16))])
def test_derivatives_match_the_reference(config, limit, monkeypatch):
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", limit)
    op = add_class_index(create_point_conv_op("8x0e", 1, 9))
    for op in (derive_backward(op), create_forces_op(op)):  # noqa: B020
        tensors, sizes = draw_classes(op, torch.randperm(21) // 2)
        assert_matches_reference(op, sizes, config=config, tensors=tensors)


def test_only_the_first_row_of_a_class_is_multiplied():
    op = add_class_index(create_point_conv_op("32x0e", 0, 9))
    tensors, sizes = draw_classes(op, torch.tensor([0, 1, 1, 2, 0, 2]))
    (expected,) = run_reference(op, tensors, sizes)
    tensors[RADIAL][[2, 4, 5]] = torch.nan
    assert_close(run_sanitized(op, tensors, sizes)[0], expected)


def test_an_invalid_class_index_stays_in_bounds():
    op = add_class_index(create_point_conv_op("32x0e", 0, 9))
    invalid = torch.tensor([-(2**62), -1, 0, 5, 6, 7, 30, 2**31 - 1, 2**31, 2**62], device=DEVICE)
    for class_count in (1, 6, 50):
        sizes = [6, 3, 2, class_count]
        tensors = list(draw_arguments(op, sizes, torch.float32, DEVICE)[:-1])
        tensors[-3:] = [invalid[torch.randint(len(invalid), tensor.shape)] for tensor in tensors[-3:]]
        assert run_sanitized(op, tensors, sizes, checks_races=False)[0].shape == (2, 32)


def test_the_forces_op_reuses_the_forward_weights():
    forward = add_class_index(create_point_conv_op("8x0e", 1, 9))
    op = create_forces_op(forward)
    tensors, sizes = draw_classes(op, torch.randperm(10) // 2)
    expected = run_reference(op, tensors, sizes)
    with collect_projections() as collected:
        run_sanitized(forward, tensors[:4] + tensors[-9:], sizes)
    saved = select_projections(collected, tensors)
    tensors[RADIAL].fill_(torch.nan)
    with restore_projections(list(saved), [*tensors, *saved.values()]):
        for pair in zip(run_sanitized(op, tensors, sizes), expected, strict=True):
            assert_close(*pair)


def test_pairs_halve_the_products_and_keep_all_programs_busy():
    plain, sizes = create_point_conv_op("128x0e+128x1o", 3, 64), [120_000, 3000, 3000, 120_000]

    def count_projection(op):
        counts = count_kernels(op, gpu.schedule(op, H100), sizes[: 1 + op.index_count], H100)
        return list(counts.values())[:2]

    for before, after in zip(count_projection(plain), count_projection(add_class_index(plain))):
        assert after.programs == before.programs
        assert after.cache_bytes == pytest.approx(before.cache_bytes / 2, rel=0.06)
        assert after.tensor_flops == pytest.approx(before.tensor_flops / 2, rel=0.03)


def test_the_forces_op_has_two_products_and_one_pass_over_the_edges():
    op = create_forces_op(add_class_index(create_point_conv_op("128x0e+128x1o", 2, 64)))
    counts = count_kernels(op, gpu.schedule(op, H100), [40_000, 1000, 1000, 40_000], H100)
    weight_count = op.inputs[MATRIX].width // 64
    # Two products of half the rows, each of three float16 products, which count half.
    assert sum(each.tensor_flops for each in counts.values()) == pytest.approx(
        1.5 * 2 * 40_000 * 64 * weight_count, rel=0.03
    )
    weight_bytes = 4 * 40_000 * weight_count
    assert sum(n.cache_bytes for k, n in counts.items() if "segments" in k.name) < 8 * weight_bytes


@pytest.mark.parametrize("chip", [CHIPS[1], *(pytest.param(c, marks=pytest.mark.slow) for c in CHIPS[::3])])
def test_the_kernels_compile(chip):
    assert_fits(add_class_index(create_point_conv_op("128x0e", 0, 64)), chip)


def test_only_inputs_keep_the_hint_in_derivatives():
    forward = add_class_index(create_point_conv_op("8x0e", 0, 9))
    tangents = [term.operation for term in derive_jvp(forward, (0, RADIAL))]
    for op in (derive_backward(forward), derive_backward(derive_backward(forward)), *tangents):
        op.verify()
        assert [n for n, spec in enumerate(op.tensors) if spec.class_index is not None] == [RADIAL]


def test_the_hint_is_stored_only_where_it_is_set():
    plain = create_point_conv_op("8x0e", 0, 9)
    hinted = add_class_index(plain)
    assert [len(spec) for spec in encode(hinted)["inputs"]] == [3, 3, 4, 3]
    assert decode(encode(hinted)) == hinted
    assert compute_digest(hinted) != compute_digest(replace(plain, index_count=3))
    with pytest.raises(ValueError, match=r"operand 2 .* class_index is invalid"):
        replace(hinted, index_count=2).verify()
