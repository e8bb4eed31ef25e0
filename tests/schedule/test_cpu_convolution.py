from dataclasses import replace

import numpy as np
import pytest
import torch

from gcomp.algebra.derivative import derive_vjp
from gcomp.algebra.expression import StridedAccess, apply, read
from gcomp.algebra.operation import compute_digest, decode, encode
from gcomp.algebra.reference import interpret
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.jit import llvm_runner
from gcomp.lowering.convolution import lower_convolution
from gcomp.lowering.layout import lower_relayout
from gcomp.schedule.cpu import builder
from gcomp.schedule.cpu.convolution import cost_model
from gcomp.schedule.cpu.matmul import choose_fold
from gcomp.schedule.cpu.permutations import match_permutation
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.gauss import split_complex_products
from gcomp.schedule.spectral import build_block_diagonal_form
from gcomp.symbolic.representations import regular, trivial, vector
from gcomp.symbolic.types import FeatureType, Summand
from tests.gpu.convolutions import add_relayout_epilogue
from tests.oracles.compare import assert_close
from tests.symbolic.groups_under_test import GROUPS

PROCESSORS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32)}
AVX512 = CpuTarget(64, 32, False)


def create_convolution(
    name, fields, representations=(regular, regular), size=3, stride=1, padding=1, groups=1
):
    group = GROUPS[name]
    summands = (
        Summand(count, representation(group)) for count, representation in zip(fields, representations)
    )
    geometry = [(value,) * group.rank for value in (size, stride, padding, 1)]
    return replace(lower_convolution(group, *summands, *geometry), groups=groups)


def get_sizes(conv, batch, sides):
    sides = sides[: len(conv.stride)]
    spans = [max(offsets) + min(offsets) for offsets in zip(*conv.taps)]
    return [batch, *sides, *((n - 1 - span) // s + 1 for n, span, s in zip(sides, spans, conv.stride))]


def list_with_gradients(conv, sizes):
    """Return the sizes of `conv` and of each operation in its VJPs."""
    terms = [term for inputs in ((0,), (1,), (0, 1)) for term in derive_vjp(conv, inputs, (0,))]
    return {conv: sizes} | {term.operation: [sizes[n] for n in term.sizes] for term in terms}


def add_epilogue(conv):
    """Add an epilogue with a bias, a residual sum and a ReLU."""
    width = conv.target.width
    value = apply(
        "maximum", read(StridedAccess(0, 0)) + read(StridedAccess(1, 2)) + read(StridedAccess(2, 1)), 0
    )
    inputs = (OperandSpec(width), OperandSpec(width + 2, "shared"), OperandSpec(width + 1))
    return replace(
        conv,
        epilogue=RowwiseOp(
            "end", inputs, (OperandSpec(width),), (make_loop(width, [(StridedAccess(3, 0), value)]),)
        ),
    )


@pytest.fixture
def assert_matches_reference(monkeypatch):
    """Return a function that compares an operation with the reference, on one thread and on three."""
    monkeypatch.setattr(llvm_runner, "fetch_entry", lambda name, make: make())
    monkeypatch.setattr(builder, "_WORK_PER_THREAD", 1)
    thread_count = torch.get_num_threads()

    def compare(conv, sizes, processor="avx512", dtype=torch.float32):
        monkeypatch.setattr(
            llvm_runner, "get_host_target", lambda is_double: CpuTarget(*PROCESSORS[processor], is_double)
        )
        conv.verify()
        random = np.random.default_rng(0)
        inputs = [random.normal(size=shape) for shape in conv.shapes(sizes)[: len(conv.inputs)]]
        reference_outputs = interpret(conv, inputs, [], sizes)
        run = llvm_runner.prepare(conv, compute_digest(conv), dtype)
        for count in (1, 3):
            torch.set_num_threads(count)
            outputs = run([torch.tensor(x, dtype=dtype) for x in inputs], sizes)
            for actual, expected in zip(outputs, reference_outputs, strict=True):
                assert_close(actual, torch.tensor(expected, dtype=dtype))

    yield compare
    torch.set_num_threads(thread_count)


CASES = {
    "unaligned": lambda: create_convolution("p4m", (11, 5)),
    "complex": lambda: create_convolution("p4", (16, 32), padding=0),
    "lifting": lambda: create_convolution("p4m", (3, 10), (trivial, regular), size=5, padding=2),
    "narrowing": lambda: create_convolution("p4", (19, 1), (regular, vector)),
    "strided": lambda: create_convolution("p4", (7, 23), stride=2),
    "even": lambda: create_convolution("p4m", (2, 1), size=4, stride=2),
    "skipping": lambda: create_convolution("p1", (20, 9), size=1, stride=3, padding=0),
    "plain": lambda: create_convolution("p1", (36, 10)),
    "grouped": lambda: create_convolution("p4", (12, 18), groups=6),
    "grouped and strided": lambda: create_convolution("p2", (34, 6), stride=2, groups=2),
    "depthwise": lambda: create_convolution("p4m", (19, 19), groups=19),
    "depthwise and strided": lambda: create_convolution(
        "p4", (5, 5), (vector, regular), size=2, stride=2, groups=5
    ),
    "plain depthwise": lambda: create_convolution("p1", (53, 53), size=5, padding=3, groups=53),
    "plain depthwise and strided": lambda: create_convolution("p1", (7, 7), stride=2, padding=2, groups=7),
    "looped": lambda: create_convolution("p23", (3, 5)),
    "looped and mixed": lambda: create_convolution("p4m", (2, 3), (vector, regular), size=9, padding=4),
    "depthwise in voxel phases": lambda: create_convolution(
        "p432", (2, 2), (trivial, vector), stride=2, groups=2
    ),
    "depthwise in too many phases": lambda: create_convolution("p2", (3, 3), size=4, stride=3, groups=3),
    "looped depthwise": lambda: create_convolution("p4m", (3, 3), size=5, padding=2, groups=3),
}


@pytest.mark.parametrize(
    ("processor", "dtype"),
    [
        ("avx512", torch.float32),
        ("avx2", torch.float64),
        pytest.param("avx2", torch.float32, marks=pytest.mark.slow),
        pytest.param("neon", torch.float32, marks=pytest.mark.slow),
        pytest.param("neon", torch.float64, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_the_reference(assert_matches_reference, case, processor, dtype):
    conv = CASES[case]()
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 2, (7, 5, 2))).items():
        assert_matches_reference(operation, sizes, processor, dtype)


@pytest.mark.parametrize("case", ["unaligned", "strided", "skipping", "narrowing", "plain depthwise"])
def test_hexagonal_grids_match_the_reference(assert_matches_reference, case):
    conv = replace(CASES[case](), hexagonal=True)
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 2, (13, 13))).items():
        assert_matches_reference(operation, sizes)


@pytest.mark.parametrize("side", [1, 3, 201])
def test_every_line_of_a_hexagon_is_visited(assert_matches_reference, side):
    assert_matches_reference(
        add_epilogue(replace(create_convolution("p1", (1, 1)), hexagonal=True)), [3, *[side] * 4]
    )


@pytest.mark.parametrize("case", ["unaligned", "strided", "grouped"])
def test_a_patch_that_overflows_the_cache_takes_several_passes(assert_matches_reference, monkeypatch, case):
    monkeypatch.setattr(cost_model, "_MAX_PANEL_BYTES", 4096)
    conv = CASES[case]()
    assert cost_model.choose_layout(conv, AVX512).pass_count > 1
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 2, (7, 5))).items():
        assert_matches_reference(operation, sizes, "neon" if case == "grouped" else "avx512")


@pytest.mark.parametrize("case", ["unaligned", "strided", "depthwise", "plain"])
def test_the_epilogue_runs_once_on_each_value(assert_matches_reference, case):
    conv = CASES[case]()
    batch, source, target = conv.grids(get_sizes(conv, 2, (7, 5)))
    fused = add_epilogue(conv)
    assert decode(encode(fused)) == fused
    assert_matches_reference(fused, [batch, *source, *target])
    assert_matches_reference(add_epilogue(conv.adjoint()), [batch, *target, *source])


@pytest.mark.parametrize("case", ["unaligned", "strided", "depthwise", "lifting", "looped"])
def test_the_epilogue_can_interleave_fields_and_components(assert_matches_reference, case):
    conv = CASES[case]()
    fused = add_relayout_epilogue(conv)
    assert fused.fused_epilogue.interleaves
    assert_matches_reference(
        fused, get_sizes(conv, 2, (7, 5, 2)), *(("avx2", torch.float64) if case == "strided" else ())
    )


def test_the_epilogue_of_a_transposed_convolution_can_interleave(assert_matches_reference):
    assert_matches_reference(add_relayout_epilogue(CASES["strided"]().adjoint()), [2, 4, 3, 7, 5])


@pytest.mark.parametrize(("name", "fields"), [("p432", 8), ("p23", 21), ("p6m", 2)])
@pytest.mark.parametrize("to_ir_mul", [True, False])
def test_long_transposes_match_the_reference(assert_matches_reference, name, fields, to_ir_mul):
    relayout = lower_relayout(FeatureType((Summand(fields, regular(GROUPS[name])),)), to_ir_mul)
    assert match_permutation(relayout)
    assert_matches_reference(relayout, [5], "avx512" if to_ir_mul else "avx2")


@pytest.mark.parametrize("sides", [(1, 1), (2, 9), (9, 1)])
def test_more_threads_than_grid_lines(assert_matches_reference, sides):
    conv = create_convolution("p4", (4, 4), stride=2)
    for operation, sizes in list_with_gradients(conv, get_sizes(conv, 1, sides)).items():
        assert_matches_reference(operation, sizes)


def test_a_plain_convolution_copies_no_patch():
    assert cost_model.choose_layout(create_convolution("p1", (64, 64)), AVX512).is_indirect


def test_a_strided_input_gradient_iterates_over_the_coarse_grid():
    assert cost_model.choose_layout(
        create_convolution("p4", (16, 16), stride=2).adjoint(), AVX512
    ).outputs == ("source",)


@pytest.mark.parametrize("fields", [10, 11, 23, 45])
def test_unaligned_widths_fill_80_percent_of_the_lanes(fields):
    fold = choose_fold(AVX512, 9 * fields, fields)
    assert fields * fold / AVX512.pad(fields * fold) > 0.8


@pytest.mark.parametrize(("name", "multiplications"), [("p4", 5), ("p4m", 12)])
def test_complex_irreps_take_three_products(name, multiplications):
    conv = create_convolution(name, (1, 1))
    form = split_complex_products(build_block_diagonal_form(conv, conv.factorization))
    assert form.multiplications == 9 * multiplications
