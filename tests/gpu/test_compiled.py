"""What Triton compiles from each kind of row kernel. No GPU is needed."""

import re

import pytest

from gcomp.lowering import geometry, layout
from gcomp.schedule import gpu
from gcomp.schedule.gpu.counts import count_kernels
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.symbolic.o3 import parse_irreps
from tests.gpu.chip import CHIPS, assert_fits, compile_reports
from tests.gpu.operations import (
    create_linear_op,
    create_point_conv_op,
    create_weighted_conv_op,
    derive_backward,
)

pytest.importorskip("triton")


def create_all_kinds_op():
    """Its kernels: the radial weights' product and its two gradients, segments, and the sum of pieces."""
    return derive_backward(create_point_conv_op("128x0e", 1, 64))


def compile_products(*arguments, **options):
    return compile_reports(derive_backward(create_linear_op("64x1o", "64x1o")), *arguments, **options)


@pytest.mark.parametrize("chip", CHIPS)
def test_each_chip_holds_each_kind_of_kernel(chip):
    assert_fits(create_all_kinds_op(), chip)
    assert_fits(derive_backward(geometry.lower_harmonics(2)), chip)
    assert_fits(derive_backward(create_linear_op("64x1o", "64x1o")), chip)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_each_dtype_compiles(dtype):
    assert_fits(create_all_kinds_op(), dtype=dtype)


@pytest.mark.parametrize("depth", [64, 128])
def test_a_resident_matrix_fits_the_shared_memory_of_a_consumer_chip(depth):
    assert_fits(create_point_conv_op("128x0e", 0, depth), "cuda:86")


def test_there_are_no_atomics_and_sizes_have_64_bits():
    for kernel in compile_reports(create_all_kinds_op()):
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), kernel.name
        assert not re.search(r"\.param \.[usb]32", kernel.ptx.split("{")[0]), kernel.name


def test_rows_are_widened_before_they_are_multiplied_by_a_width():
    # An unusual width, so that its products can be told from all others.
    for kernel in compile_reports(create_weighted_conv_op("1001x0e", 0)):
        products = re.findall(r"((?:mul|mad)\.\S+)\s.*\b(?:1001|4004)\b", kernel.ptx)
        assert products and all(re.search(r"wide|64", product) for product in products), kernel.name


def test_float32_products_take_three_tensor_core_steps_unless_tf32_is_enabled():
    for exact, fast in zip(compile_products(), compile_products(tf32=True), strict=True):
        assert exact.assembly.count("HGMMA.64") == 3 * fast.assembly.count("HGMMA.64") > 0


def test_amd_products_are_float32_unless_tf32_is_enabled():
    for exact, fast in zip(
        compile_products("hip:gfx942"), compile_products("hip:gfx942", tf32=True), strict=True
    ):
        assert "v_mfma_f32" in exact.assembly and "xf32" not in exact.assembly
        assert "xf32" in fast.assembly


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [("float64", r"DMMA"), ("float16", r"HGMMA\.\w+\.F32 "), ("bfloat16", r"HGMMA\.\w+\.F32\.BF16")],
)
def test_other_dtypes_use_their_tensor_cores(dtype, instruction):
    for kernel in compile_products(dtype=dtype):
        assert re.search(instruction, kernel.assembly), kernel.name


def test_operands_of_products_are_loaded_16_bytes_at_a_time():
    for kernel in compile_products():
        loads = re.findall(r"LDGSTS\S*", kernel.assembly)
        assert loads and all(".128" in load for load in loads), kernel.name


def test_segments_load_channels_16_bytes_at_a_time_and_need_no_barrier():
    segments, _ = compile_reports(create_weighted_conv_op("128x0e", 1))
    # Two weights and one input; the harmonics and indices are the same for all lanes. The loop is unrolled
    # twice, and has a remainder.
    assert segments.ptx.count("ld.global.v4.b32") == 3 * 3
    assert segments.shared_memory == 0 and "BAR" not in segments.assembly


def test_radial_weights_take_three_float16_products_and_loops_over_edges_no_barrier():
    kernels = compile_reports(create_all_kinds_op())
    # 64 terms are four steps of 16.
    assert len(re.findall(r"HGMMA\.64x128x16\.F32 ", kernels[1].assembly)) == 3 * 4
    (segments,) = [kernel for kernel in kernels if "segments" in kernel.name]
    assert not re.search("BAR|GMMA|LDL|STL", segments.assembly)


def test_counted_instructions_are_close_to_the_compiled_loop():
    operation, target = create_point_conv_op("128x1o", 3, 64), GpuTarget.parse("cuda:90")
    kernel_module = gpu.schedule(operation, target)
    fewer, more = (count_kernels(operation, kernel_module, [n * 100, 100, 100], target) for n in (8, 16))
    # Two programs share the lanes.
    per_edge = (
        more[kernel_module.kernels[2]].instructions - fewer[kernel_module.kernels[2]].instructions
    ) / (800 * 2)
    jumps = re.findall(r"/\*(\w+)\*/[^;]*BRA[^;]* 0x(\w+)", compile_reports(operation)[2].assembly)
    # The shortest loop is the unrolled one's remainder. An instruction has 16 bytes.
    lengths = [(int(source, 16) - int(destination, 16)) // 16 for source, destination in jumps]
    assert per_edge == pytest.approx(min(length for length in lengths if length > 0), rel=0.3)


def test_interleaving_components_stores_16_bytes_at_a_time():
    (kernel,) = compile_reports(layout.lower_relayout(parse_irreps("128x1o+64x3o"), to_ir_mul=False))
    assert set(re.findall(r"STG\S*", kernel.assembly)) == {"STG.E.128"}


@pytest.mark.parametrize("text", ["cuda", "cuda:9", "cuda:sm_90", "hip:90", "cuda:90\n", "tpu:5"])
def test_a_bad_target_is_reported(text):
    with pytest.raises(ValueError, match=r"invalid GPU target .* expected a name such as cuda:90"):
        GpuTarget.parse(text)
