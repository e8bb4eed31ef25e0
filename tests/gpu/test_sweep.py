"""Every kernel of every example and adapter, through double backward. Run with `pytest -m slow tests/gpu`."""

from functools import cache

import pytest
import torch

import gcomp
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.cli import workload
from tests.gpu.adapters import PARTS
from tests.gpu.checked import DEVICE, assert_matches_reference, run_reference
from tests.gpu.chip import CHIPS, assert_fits
from tests.gpu.operations import (
    MACE_LARGE,
    NEQUIP_LARGE,
    create_point_conv_op,
    create_weighted_conv_op,
    derive_backward,
)
from tests.schedule.random_maps import draw_arguments, draw_rowwise_op
from tests.specs import EXAMPLES

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARD_COUNT = 8
LARGE = {
    "mace_weights": lambda: create_weighted_conv_op(MACE_LARGE, 3),
    "mace_radial": lambda: create_point_conv_op(MACE_LARGE, 3, 64),
    "nequip_weights": lambda: create_weighted_conv_op(NEQUIP_LARGE, 3),
    "nequip_radial": lambda: create_point_conv_op(NEQUIP_LARGE, 3, 128),
}


@cache
def list_operations(spec):
    return workload.list_kernel_calls(gcomp.load(spec))


@pytest.fixture(
    params=[(spec, n) for spec in sorted(EXAMPLES.glob("*.geq")) for n in range(SHARD_COUNT)],
    ids=lambda p: f"{p[0].stem}_{p[1]}",
)
def operations(request):
    spec, index = request.param
    assert list_operations(spec)
    return list_operations(spec)[index::SHARD_COUNT]


def shrink_sizes(operation, sizes):
    if isinstance(operation, RowwiseOp):
        return [5] + [2] * operation.index_count
    _, source, target = operation.grids(sizes)
    return [1, *(min(extent, 4) for extent in (*source, *target))]


def equalize_classes(operation, tensors):
    """Make the rows of each input with a `class_index` equal within each class, as that hint requires."""
    for spec, tensor in zip(operation.inputs if isinstance(operation, RowwiseOp) else (), tensors):
        if spec.class_index is not None:
            tensor.copy_(tensor[tensors[len(operation.inputs) :: 3][spec.class_index]])
    return tensors


def draw_valid_arguments(operation, sizes):
    tensors = equalize_classes(operation, draw_arguments(operation, sizes, torch.float32, DEVICE)[:-1])
    if all(result.isfinite().all() for result in run_reference(operation, tensors, sizes)):
        return tensors
    # Some input is a variance or a sum of squares, and a single column may be an index of rows.
    for tensor in filter(torch.is_floating_point, tensors):
        tensor.uniform_(0.3, 0.5).mul_(10 if tensor.shape[-1] == 1 else 1)
    return equalize_classes(operation, tensors)


def test_example_kernels_match_the_reference(operations):
    for operation, sizes in operations:
        # The interpreter takes minutes to transform a wide steerable filter. See test_steerable.py.
        if getattr(operation, "profiles", None) and str(DEVICE) == "cpu":
            continue
        small_sizes = shrink_sizes(operation, sizes)
        assert_matches_reference(operation, small_sizes, tensors=draw_valid_arguments(operation, small_sizes))


def test_example_kernels_fit_sm_90(operations):
    for operation, _ in operations:
        assert_fits(operation)


@pytest.mark.parametrize("order", range(3))
@pytest.mark.parametrize("name", LARGE)
def test_large_point_convolutions_are_correct_and_fit_sm_90(name, order):
    operation = LARGE[name]()
    for _ in range(order):
        operation = derive_backward(operation)
    assert_matches_reference(operation, [3, 2, 2], torch.float32)
    assert_fits(operation)


@pytest.mark.parametrize("order", range(3))
@pytest.mark.parametrize("name", PARTS)
def test_the_kernels_of_adapters_are_correct_and_fit_sm_90(name, order):
    for kernel in PARTS[name]():
        operation = kernel.operation
        for _ in range(order):
            operation = derive_backward(operation)
        assert_matches_reference(operation, [3] + [2] * operation.index_count, torch.float32)
        assert_fits(operation)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_all_kinds_of_row_kernel_compile_everywhere(chip, dtype):
    assert_fits(derive_backward(create_point_conv_op("64x0e+64x1o", 1, 64)), chip, dtype)
    for seed in range(3):
        assert_fits(draw_rowwise_op(seed), chip, dtype)
