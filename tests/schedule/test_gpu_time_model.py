"""The counts of GPU kernels, and the times that the model predicts from them."""

import numpy as np
import pytest

from bench import time_model as fitting
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.schedule import gpu
from gcomp.schedule.gpu import rows
from gcomp.schedule.gpu.counts import KernelCounts, count_kernels
from gcomp.schedule.gpu.rows.task import Config
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.gpu.time_model import H200, compute_occupancy, predict_kernel_seconds
from gcomp.schedule.module_builder import ModuleBuilder, load_index
from tests.gpu.operations import MACE_LARGE, NEQUIP_LARGE, create_point_conv_op, derive_backward
from tests.schedule.test_cost import SCATTER

TARGET = GpuTarget.parse("cuda:90")


def count_scatter(module, rows, targets):
    (counts,) = count_kernels(SCATTER, module.kernel_module, [rows, targets], TARGET).values()
    return counts


def build_segment_sums():
    module = ModuleBuilder(SCATTER)
    builder, lanes = KernelBuilder(module.kernel_module, "sums", module.sizes["targets0"]), ir.lanes(8)
    total = builder.variable(ir.zeros((8,)))
    bounds = (
        load_index(builder, module.indices[0].starts, builder.program + n, module.sizes["rows"] + 1)
        for n in (0, 1)
    )
    with builder.loop(*bounds) as position:
        x = builder.load(module.inputs[0], builder.load(module.indices[0].order, position) * 8 + lanes)
        builder.accumulate(total, x * x)
    builder.store(module.outputs[0], builder.program * 8 + lanes, builder.state(total))
    return module


def test_a_loop_over_an_index_runs_once_for_each_row():
    data, order = (100 + 7) * 8 * 4, 100 * 8
    counts = count_scatter(build_segment_sums(), 100, 7)
    assert (counts.launches, counts.programs, counts.flops, counts.barriers) == (1, 7, 100 * 16, 0)
    assert (counts.memory_bytes, counts.cache_bytes) == (data + order + 8 * 8, data + order + 14 * 8)


def test_large_launches_are_counted_from_a_sample():
    assert count_scatter(build_segment_sums(), 10**9, 777_777).flops == pytest.approx(16e9, rel=1e-3)


def test_a_branch_counts_for_the_programs_that_take_it_and_a_hoisted_value_once():
    module = ModuleBuilder(SCATTER)
    builder = KernelBuilder(module.kernel_module, "branch", 10)
    x = builder.load(module.inputs[0], ir.lanes(8))
    square = builder.define(x * x)
    with builder.if_then(builder.program < 3), builder.loop(0, builder.program * 4, 2) as column:
        builder.store(module.outputs[0], column + ir.lanes(8), square + x)
    assert count_scatter(module, 5, 5).flops == (10 + 0 + 2 + 4) * 8


@pytest.mark.parametrize("edge_count", [96_000, 960_000])
@pytest.mark.parametrize(
    ("features", "depth"), [("128x0e+128x1o", 64), (MACE_LARGE, 64), (NEQUIP_LARGE, 128), ("40x0e+24x1o", 48)]
)
def test_a_point_convolution_moves_its_weights_once_each_way_with_no_barrier(features, depth, edge_count):
    forward = create_point_conv_op(features, 3, depth)
    weight_count, sizes = forward.inputs[3].width // depth, [edge_count, edge_count // 40, edge_count // 40]
    # The backward pass has the weights and their gradients, and reads those for two products.
    for operation, product_count, transfer_count in ((forward, 1, 2), (derive_backward(forward), 3, 5)):
        counts = count_kernels(operation, gpu.schedule(operation, TARGET), sizes, TARGET)
        assert not any(each.barriers for kernel, each in counts.items() if "segments" in kernel.name)
        weight_bytes = transfer_count * 4 * edge_count * weight_count
        assert weight_bytes < sum(each.memory_bytes for each in counts.values()) < 2.5 * weight_bytes
        # In TF32's time, a float16 split costs 1.5 products and a TF32 split 3. Tiles add padding.
        tensor_flops = (3 * product_count - 1.5) * 2 * edge_count * weight_count * depth
        assert tensor_flops <= sum(each.tensor_flops for each in counts.values()) < 1.8 * tensor_flops


def test_the_paths_of_an_input_irrep_gather_it_once():
    operation, sizes = create_point_conv_op("128x0e+128x1o", 3, 64), [120_000, 3000, 3000]
    kernel_module = gpu.schedule(operation, TARGET)
    counts = count_kernels(operation, kernel_module, sizes, TARGET)[kernel_module.kernels[2]]
    # For each edge 1,280 weights and 512 inputs, and for each node 5,120 outputs.
    assert counts.cache_bytes == pytest.approx(4 * (120_000 * (1280 + 512) + 3000 * 5120), rel=0.05)


def test_the_prediction_is_the_longest_bound_plus_the_stalls():
    idle = KernelCounts(launches=1, programs=1320)
    launch = predict_kernel_seconds(idle)
    both = idle._replace(memory_bytes=H200.memory * 2e-3, instructions=H200.issue * 1e-3)
    assert predict_kernel_seconds(both) == pytest.approx(launch + 2e-3)
    assert predict_kernel_seconds(both._replace(cache_bytes=H200.cache * 3e-3)) == pytest.approx(
        launch + 3e-3
    )
    stalls = predict_kernel_seconds(idle._replace(barriers=1320 * 100), occupancy=2) - launch
    assert stalls == pytest.approx(5 * 100 * H200.barrier_seconds)
    assert predict_kernel_seconds(KernelCounts()) == 0


def test_occupancy_is_limited_by_registers_shared_memory_and_warps():
    assert [compute_occupancy(1, 168, 0), compute_occupancy(4, 64, 100_000)] == [12, 2]
    assert [compute_occupancy(8, 16, 0), compute_occupancy(1, 16, 0)] == [8, 32]


def test_the_rates_are_those_of_the_fit_and_have_the_documented_error():
    measurements = fitting.read_measurements()
    assert pytest.approx(fitting.fit_rates(measurements), rel=0.01) == H200
    factors = np.percentile(fitting.compute_held_out_factors(measurements), [50, 90, 100])
    assert factors == pytest.approx([1.20, 1.61, 4.61], abs=0.01)


def test_a_schedule_that_the_model_predicts_to_be_much_slower_is_not_chosen(monkeypatch):
    operation, slow_config = (
        derive_backward(create_point_conv_op(MACE_LARGE, 3, 64)),
        Config(max_elements=1, register_budget=8, max_unsplit_registers=8),
    )
    monkeypatch.setattr(rows, "_ALTERNATIVE_CONFIG", Config())
    monkeypatch.setattr(rows, "_DEFAULT_CONFIG", slow_config)
    assert gpu.select_config(operation, TARGET) == Config()
    monkeypatch.setattr(rows, "_DEFAULT_CONFIG", Config(unroll=1))
    assert gpu.select_config(operation, TARGET).unroll == 1
