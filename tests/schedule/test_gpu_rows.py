"""The GPU schedule of row-wise ops, against the reference interpreter."""

import pytest
import torch

from gcomp.algebra.expression import StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, Write, make_loop
from gcomp.backends.triton import print_module
from gcomp.lowering import geometry, layout, linear
from gcomp.lowering.radial import Projected
from gcomp.runtime.index import prepare_index
from gcomp.schedule import gpu
from gcomp.schedule.gpu.rows.task import Config
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.symbolic.o3 import parse_irreps
from tests.gpu.checked import DEVICE, assert_matches_reference, run_reference, run_sanitized
from tests.gpu.operations import (
    MACE_LARGE,
    create_linear_op,
    create_point_conv_op,
    create_weighted_conv_op,
    derive_backward,
)
from tests.schedule.random_maps import draw_arguments, draw_rowwise_op

pytest.importorskip("triton")

H100 = GpuTarget.parse("cuda:90")


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 200))]
)
def test_random_ops_match_the_reference(seed, monkeypatch):
    operation = draw_rowwise_op(seed, projections=seed % 4 > 0)
    if seed % 2:
        monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", "20000")
    # A budget of 6 registers splits loops and prevents merging.
    config = (
        Config(max_elements=2, register_budget=6, max_unsplit_registers=6, prefetch=True)
        if seed % 3 == 0
        else None
    )
    for sizes in ([1, 1, 3], [70, 2, 3]):
        assert_matches_reference(operation, sizes, config=config)


TYPICAL = {
    "radial": lambda: create_point_conv_op("130x0e+40x1o", 1, 20),
    "weights": lambda: create_weighted_conv_op("8x0e+8x1o", 1),
    "linear": lambda: create_linear_op("70x0e+3x1o+5x0e+16x2e", "33x0e+20x1o+2x0e+1x2e+4x3o"),
    "harmonics": lambda: geometry.lower_harmonics(2),
    "relayout": lambda: layout.lower_relayout(parse_irreps("11x1o+3x2e"), to_ir_mul=False),
}


@pytest.mark.parametrize("name", TYPICAL)
def test_typical_ops_match_the_reference_through_double_backward(name):
    operation = TYPICAL[name]()
    for _ in range(3):
        assert_matches_reference(operation, [5] + [2] * operation.index_count, torch.float32)
        operation = derive_backward(operation)


@pytest.mark.parametrize("depth", [1, 8, 9, 70])
def test_activated_products_are_correct_and_take_a_dot_unless_they_are_shallow(depth):
    product = Projected(depth, 20)
    activated = make_loop(20, [(StridedAccess(2, 0), apply("tanh", 0.1 * product.weight(0, 0)))])
    operation = RowwiseOp("dense", product.tensors, (OperandSpec(20),), (activated,))
    for _ in range(3):
        assert_matches_reference(operation, [35])
        assert ("tl.dot" in print_module(gpu.schedule(operation, H100), "float32", "ieee")) == (depth > 8)
        operation = derive_backward(operation)


def test_weight_gradients_add_up_over_chunks():
    assert_matches_reference(derive_backward(create_linear_op("20x0e+3x1o", "70x0e+5x1o")), [600])


def create_scatter(lanes):
    writes = [
        (StridedAccess(1, 0), apply("exp", read(StridedAccess(0, 0)))),
        (StridedAccess(1, 1, 0), read(StridedAccess(0, 0))),
    ]
    return RowwiseOp(
        "scatter",
        (OperandSpec(lanes),),
        (OperandSpec(lanes + 2, 0),),
        (make_loop(lanes, writes),),
        index_count=1,
    )


@pytest.mark.parametrize("lanes", [2, 40])
@pytest.mark.parametrize(
    "degrees", [[16], [17], [16, 16, 16], [0, 31, 1, 0, 33, 0], [1, 100, 15, 17], [15, 18, 0, 47, 0]], ids=str
)
def test_segments_are_cut_and_joined_at_any_position(degrees, lanes):
    index = torch.repeat_interleave(torch.tensor(degrees))[torch.randperm(sum(degrees))].to(DEVICE)
    values = torch.randn(len(index), lanes, dtype=torch.float64, device=DEVICE)
    tensors = [values, *prepare_index(index, len(degrees), "index")]
    assert_matches_reference(create_scatter(lanes), [len(index), len(degrees)], tensors=tensors)


@pytest.mark.parametrize("seed", range(4))
def test_invalid_indices_stay_in_bounds(seed):
    operation, sizes = derive_backward(create_weighted_conv_op("40x0e+3x1o", 1)), [40, 3, 2]
    tensors = list(draw_arguments(operation, sizes, torch.float32, DEVICE)[:-1])
    invalid = torch.tensor([-(2**62), -(2**31), -1, 0, 1, 3, 20, 40, 41, 2**31 - 1, 2**31, 2**32 + 1, 2**62])
    for position in range(len(operation.inputs), len(tensors)):
        torch.manual_seed(100 * seed + position)
        tensors[position] = invalid[torch.randint(len(invalid), tensors[position].shape)].to(DEVICE)
    results = run_sanitized(operation, tensors, sizes, checks_races=False)
    assert [result.shape for result in results] == operation.shapes(sizes)[len(operation.inputs) :]


def test_repeated_writes_add_and_untouched_outputs_are_zero():
    write = Write(StridedAccess(1, 2), read(StridedAccess(0, 0)))
    outputs = (OperandSpec(8), OperandSpec(3, "shared"), OperandSpec(2))
    assert_matches_reference(
        RowwiseOp("twice", (OperandSpec(4),), outputs, (VectorLoop(4, (write, write)),)), [3]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_sums_in_float32(dtype):
    # Neither type can count to 4096 in ones.
    count = RowwiseOp(
        "count",
        (OperandSpec(1),),
        (OperandSpec(1, "shared"),),
        (make_loop(1, [(StridedAccess(1, 0), read(StridedAccess(0, 0)))]),),
    )
    assert run_sanitized(count, [torch.ones(4096, 1, dtype=dtype, device=DEVICE)], [4096])[0].item() == 4096

    operation, sizes = derive_backward(create_point_conv_op("8x0e+8x1o", 1, 16)), [20, 2, 2]
    tensors = draw_arguments(operation, sizes, dtype, DEVICE)[:-1]
    for actual, expected in zip(
        run_sanitized(operation, tensors, sizes), run_reference(operation, tensors, sizes)
    ):
        assert actual.dtype == dtype
        assert (actual - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


def test_every_candidate_gives_the_same_result():
    operation = derive_backward(create_point_conv_op("128x0e", 1, 8))
    for config in gpu.list_candidates(operation, H100):
        assert_matches_reference(operation, [3, 2, 2], config=config)


def test_the_backward_pass_reads_per_edge_weights_in_one_pass():
    kernel_module = gpu.schedule(derive_backward(create_weighted_conv_op(MACE_LARGE, 3)), H100)
    readers = [kernel for kernel in kernel_module.kernels if kernel_module.arguments[2] in kernel.buffers]
    assert readers and all("segments" in kernel.name for kernel in readers)


def test_the_components_of_a_linear_layer_share_their_code():
    source = print_module(
        gpu.schedule(create_linear_op("32x0e+32x1o+32x2e", "32x0e+32x1o+32x2e"), H100), "float32", "ieee"
    )
    assert source.count("tl.store") == 1


def test_the_iterations_of_an_unrolled_loop_share_their_code():
    source, target = parse_irreps("32x0e+32x1o+32x2e"), parse_irreps("96x0e+32x1o+32x2e")
    operation = derive_backward(linear.lower_linear(source, target, weights=0))
    # Its 52 loops fit one kernel, beside the one that adds the pieces of long segments.
    assert len(gpu.schedule(operation, H100).kernels) == 2
    assert_matches_reference(operation, [2, 2])
