import re
from collections import Counter
from dataclasses import replace

import pytest

from gcomp.schedule.gpu import list_candidates
from gcomp.schedule.gpu.convolution.config import Config
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.symbolic.representations import regular, trivial
from tests.gpu.chip import CHIPS, compile_reports
from tests.gpu.convolutions import add_epilogue, add_relayout_epilogue, create_convolution

triton = pytest.importorskip("triton")

TENSOR_CORE_OPCODES = ("HGMMA", "HMMA", "DMMA")
# The share of a main loop's instructions that may access spilled registers.
MAX_LOCAL_FRACTION = 0.05
# Triton 3.6 puts no fence before a warpgroup product whose operand came by cp.async. Later versions do.
FENCES_EACH_PRODUCT = not triton.__version__.startswith("3.6")


def count_opcodes(opcodes, *prefixes):
    return sum(count for opcode, count in opcodes.items() if opcode.startswith(prefixes))


def find_product_loop(kernel):
    """Return the opcode counts of the only innermost loop of the SASS that uses tensor cores."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+)(.*);", kernel.assembly)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    jumps = [(int(operands.split("0x")[-1], 16), at) for at, opcode, operands in code if opcode == "BRA"]
    loops = {(a, b): Counter(opcode for at, opcode, _ in code if a <= at <= b) for a, b in jumps}
    loops = {span: opcodes for span, opcodes in loops.items() if count_opcodes(opcodes, *TENSOR_CORE_OPCODES)}
    (loop,) = (
        loops[a, b] for a, b in loops if not any((c, d) != (a, b) and a <= c and d <= b for c, d in loops)
    )
    return loop


def compile_products(conv, chip="cuda:90", dtype="float32", tf32=False, **changes):
    """Return the product kernels of the best generated schedule, with `changes` to its tilings."""
    config = next(c for c in list_candidates(conv, GpuTarget.parse(chip, dtype, tf32)) if all(c.tilings))
    config = replace(config, tilings=tuple(replace(tiling, **changes) for tiling in config.tilings))
    kernels = [
        k
        for k in compile_reports(conv, chip, dtype, tf32, config)
        if re.search(r"_(target|filter\d+)$", k.name)
    ]
    assert len(kernels) >= len(conv.outputs)
    return kernels


def assert_default_fits_shared_memory(conv, chip, dtype="float32"):
    kernels = compile_reports(conv, chip, dtype, code=False)
    assert kernels and max(kernel.shared_memory for kernel in kernels) <= GpuTarget.parse(chip).shared_memory


def test_a_p4m_step_loads_each_operand_once_and_writes_no_shared_memory():
    for kernel in compile_products(create_convolution("p4m", 32, 32)):
        loop = find_product_loop(kernel)
        # 12 products of 3 terms, 16 deep, and an instruction is 8 deep.
        assert count_opcodes(loop, *TENSOR_CORE_OPCODES) == count_opcodes(loop, "HGMMA") == 72, kernel.name
        # Each thread copies 8 floats of each of 8 members, and 2 floats of each part of 8 right operands.
        assert loop["LDGSTS.E.BYPASS.128"] == 16 and 16 <= loop["LDGSTS.E.64"] <= 18, kernel.name
        assert count_opcodes(loop, "STS", "CALL") == 0, kernel.name
        assert count_opcodes(loop, "BAR") <= (39 if FENCES_EACH_PRODUCT else 3), kernel.name
        assert count_opcodes(loop, "LDL", "STL") <= MAX_LOCAL_FRACTION * loop.total(), kernel.name
        # Two buffers of the patch, so that one loads while the other is multiplied.
        assert 2 * 8 * 128 * 16 * 4 < kernel.shared_memory <= 227 * 1024, kernel.name
        assert not re.search(r"\b(atom|red)\.", kernel.ptx), kernel.name


def test_transposed_products_have_no_wait_between_them():
    for kernel in compile_products(create_convolution("p4", 32, 32), transposed=True):
        loop = find_product_loop(kernel)
        assert count_opcodes(loop, "HMMA") and count_opcodes(loop, "WARPGROUP", "MEMBAR", "LDL") == 0, (
            kernel.name
        )
        assert count_opcodes(loop, "BAR") <= 3, kernel.name


def test_a_kernel_that_reuses_the_grid_copies_through_the_l1_cache():
    (kernel,) = compile_products(
        create_convolution("p4", 32, 32, outputs=("target",)), reuses_grid=True, stages=2
    )
    copies = {opcode for opcode in find_product_loop(kernel) if opcode.startswith("LDGSTS")}
    assert copies == {"LDGSTS.E.64"}


def test_tensor_core_instructions_follow_the_precision():
    conv = create_convolution("p4", 64, 16, outputs=("target",))
    variants = [{}, {"float16_split": True}, {"tf32": True}]
    loops = [find_product_loop(*compile_products(conv, **variant)) for variant in variants]
    # 6 products 16 deep. An instruction is 8 deep in TF32, and 16 in float16.
    assert [count_opcodes(loop, "HGMMA") for loop in loops] == [36, 18, 12]


@pytest.mark.parametrize("dtype, opcode", [("bfloat16", r"HGMMA\S*\.F32\.BF16"), ("float64", "DMMA")])
def test_other_types_use_their_own_tensor_cores(dtype, opcode):
    for kernel in compile_products(create_convolution("p4", 16, 16), dtype=dtype):
        assert re.search(opcode, kernel.assembly), kernel.name


def test_blackwell_keeps_its_products():
    """A kernel that outgrows the tensor memory compiles without an error, to a trap."""
    for kernel in compile_products(create_convolution("p4", 32, 37), chip="cuda:100"):
        assert "tcgen05.mma" in kernel.ptx, kernel.name


def test_the_copies_around_the_library_are_vectorized_and_have_no_barrier():
    kernels = compile_reports(add_epilogue(create_convolution("p4m", 32, 32)), dtype="bfloat16")
    kernels += compile_reports(
        create_convolution("p4m", 11, 11, outputs=("filter",)), config=Config(True, (None,))
    )
    copies = [kernel for kernel in kernels if kernel.name.endswith(("_epilogue", "_patches"))]
    assert len(copies) == 2
    for kernel in copies:
        assert "LDG.E.128" in kernel.assembly and "STG.E.128" in kernel.assembly, kernel.name
    assert "BAR" not in copies[1].assembly


@pytest.mark.parametrize("chip", CHIPS)
def test_a_lifting_layer_and_a_group_layer_fit_each_chip(chip):
    assert_default_fits_shared_memory(
        create_convolution("p4m", 3, 11, representations=(trivial, regular)), chip
    )
    assert_default_fits_shared_memory(create_convolution("p4", 10, 10), chip)


@pytest.mark.slow
def test_groups_and_epilogues_add_no_local_memory_traffic_to_the_main_loop():
    for conv in (
        add_epilogue(create_convolution("p4m", 46, 46, groups=2)),
        add_relayout_epilogue(create_convolution("p4m", 23, 23)),
    ):
        loop = find_product_loop(*compile_products(conv))
        assert count_opcodes(loop, "LDL", "STL") <= MAX_LOCAL_FRACTION * loop.total()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("chip", CHIPS)
def test_wide_layers_and_large_groups_fit_each_chip_in_each_type(chip, dtype):
    for conv in (
        create_convolution("p4m", 160, 160),
        create_convolution("p4m", 10, 3, kernel=5, stride=2).adjoint(),
        create_convolution("p432", 8, 8, groups=2),
    ):
        assert_default_fits_shared_memory(conv, chip, dtype)
