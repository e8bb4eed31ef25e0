import random
from dataclasses import replace
from itertools import chain, product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gcomp
from gcomp.kernel import ir
from gcomp.schedule.gpu import list_candidates, schedule
from gcomp.schedule.gpu.convolution import library
from gcomp.schedule.gpu.convolution.config import Config, Tiling
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.symbolic.representations import regular, trivial, vector
from tests.gpu.checked import DEVICE, assert_matches_reference, run_reference, run_sanitized
from tests.gpu.convolutions import add_epilogue, add_relayout_epilogue, create_convolution
from tests.oracles.compare import assert_close, compute_derivatives
from tests.schedule.random_maps import draw_arguments

pytest.importorskip("triton")

H100 = GpuTarget.parse("cuda:90")
H100_TF32, H100_BFLOAT16 = GpuTarget.parse("cuda:90", tf32=True), GpuTarget.parse("cuda:90", "bfloat16")
METHODS = ["factored", "dense", "library"]


def build_config(conv, method, pass_count=1):
    """Small tiles, for each output that `method` does not hand to the library."""
    options = {"float16_split": method == "float16 split", "transposed": method == "transposed"}
    tiling = Tiling(16, 16, 16, pass_count, warps=4, stages=2, **options)
    tilings = (
        None if method == "library" and library.supports_operand(conv, n) else tiling for n in conv.outputs
    )
    return Config(method == "dense", tuple(tilings))


def create_inputs(conv, sizes, dtype=torch.float32):
    return draw_arguments(conv, sizes, dtype, DEVICE)[:-1]


def run_method(conv, tensors, sizes, method):
    return run_sanitized(conv, tensors, sizes, build_config(conv, method))


def reduce_to_one_axis(conv):
    return replace(conv, taps=tuple((3 * y + x,) for y, x in conv.taps), stride=(1,), divisor=(1,))


def move_taps(conv, function):
    # Moving the taps leaves the pattern, and so its factorization, as it is.
    return replace(conv, taps=tuple(function(*tap) for tap in conv.taps))


@pytest.fixture
def tf32(request):
    matmul, previous = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", previous))
    matmul.fp32_precision = "tf32"


def truncate_to_tf32(array):
    return (array.view(np.int32) & ~0x1FFF).view(np.float32)


@pytest.fixture
def truncating_dots(monkeypatch):
    """Make the interpreter drop the low bits of float32 operands, as tensor cores do."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def truncate(operand):
        is_float32 = operand.data.dtype == np.float32
        return TensorHandle(truncate_to_tf32(operand.data), operand.dtype) if is_float32 else operand

    create_dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: create_dot(self, truncate(a), truncate(b), *rest),
    )


CASES = {
    "odd fields": (lambda: create_convolution("p4", 3, 5), [2, 3, 4, 3, 4]),
    "several tiles of fields": (
        lambda: create_convolution("p2", 16, 19, kernel=1, padding=0),
        [1, 3, 2, 3, 2],
    ),
    "several tiles to an orbit": (
        lambda: create_convolution("p1", 32, 2, kernel=2, padding=0),
        [1, 3, 3, 2, 2],
    ),
    "several parts": (lambda: create_convolution("p2", 1, 2), [7, 5, 2, 5, 2]),
    "lifting": (
        lambda: create_convolution("p4", 3, 2, padding=0, representations=(trivial, regular)),
        [1, 4, 5, 2, 3],
    ),
    "unreached modes": (
        lambda: create_convolution("p4", 2, 2, 1, padding=0, representations=(vector, regular)),
        [1, 2, 3, 2, 3],
    ),
    "stride": (lambda: create_convolution("p2", 2, 3, stride=2), [2, 5, 3, 3, 2]),
    "divisor": (lambda: create_convolution("p2", 2, 3, stride=2).adjoint(), [2, 3, 2, 5, 3]),
    "a target beyond the source": (lambda: create_convolution("p2", 2, 1, padding=3), [1, 1, 2, 5, 6]),
    "three axes": (
        lambda: create_convolution("p23", 1, 1, 2, representations=(vector, trivial)),
        [2, 1, 2, 1, 2, 3, 2],
    ),
    "depthwise": (lambda: create_convolution("p2", 3, 6, groups=3), [1, 2, 3, 2, 3]),
    "slices of groups": (lambda: create_convolution("p2", 36, 40, 1, padding=0, groups=4), [1, 2, 2, 2, 2]),
    "the adjoint of slices": (
        lambda: create_convolution("p2", 34, 32, 1, padding=0, groups=2).adjoint(),
        [1, 2, 2, 2, 2],
    ),
    "an epilogue": (lambda: add_epilogue(create_convolution("p4", 2, 3)), [2, 3, 3, 3, 3]),
    "a public result": (lambda: add_relayout_epilogue(create_convolution("p4", 2, 3)), [2, 3, 3, 3, 3]),
    "an epilogue on slices": (
        lambda: add_epilogue(create_convolution("p2", 32, 34, 1, padding=0, groups=2)),
        [1, 2, 2, 2, 2],
    ),
    "a hexagon": (lambda: replace(create_convolution("p2", 2, 3, stride=2), hexagonal=True), [2, 5, 5, 3, 3]),
    "an epilogue on a hexagon": (
        lambda: add_epilogue(replace(create_convolution("p1", 2, 3), hexagonal=True)),
        [2, *[3] * 4],
    ),
    "a strided hexagon's adjoint": (
        lambda: replace(create_convolution("p2", 2, 3, stride=2), hexagonal=True).adjoint(),
        [2, 3, 3, 5, 5],
    ),
    "a public result of groups": (
        lambda: add_relayout_epilogue(create_convolution("p2", 4, 6, groups=2)),
        [1, 2, 3, 2, 3],
    ),
    "a transposed public result": (
        lambda: add_relayout_epilogue(create_convolution("p2", 4, 6, stride=2, groups=2).adjoint()),
        [1, 2, 2, 3, 4],
    ),
    "dilation": (
        lambda: move_taps(create_convolution("p2", 2, 3), lambda y, x: (2 * y, 3 * x)),
        [2, 4, 5, 4, 5],
    ),
    "uneven taps": (
        lambda: move_taps(create_convolution("p2", 2, 3), lambda y, x: (y**3 + y * y + y, x)),
        [1, 4, 3, 3, 4],
    ),
    "one axis": (lambda: reduce_to_one_axis(create_convolution("p2", 2, 2)), [2, 5, 5]),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_each_method_matches_the_reference(case, method):
    build_convolution, sizes = CASES[case]
    conv = build_convolution()
    assert_matches_reference(conv, sizes, config=build_config(conv, method))


@pytest.mark.parametrize("pass_count", [1, 2])
def test_a_two_dimensional_irrep_is_correct_in_any_number_of_passes(pass_count):
    conv = create_convolution("p4m", 2, 3, kernel=2, padding=0)
    assert_matches_reference(conv, [1, 3, 3, 2, 2], config=build_config(conv, "factored", pass_count))


@pytest.mark.parametrize("option", ["transposed", "reuses_grid"])
@pytest.mark.parametrize("fields, groups", [(3, 1), (32, 1), (62, 2)])
def test_tuning_variants_match_the_reference(option, fields, groups):
    conv = create_convolution("p2", fields, 32, kernel=2, padding=0, groups=groups)
    tilings = (
        Tiling(pixels, columns, 16, 1, 4, 2, **{option: True}) for pixels, columns in ((32, 16), (16, 64))
    )
    assert_matches_reference(conv, [1, 2, 3, 1, 2], config=Config(False, tuple(tilings)))


@pytest.mark.parametrize("seed", range(12))
def test_the_library_takes_any_padding_and_any_pair_of_shapes(seed):
    generator = random.Random(seed)
    step, shift = ([generator.randint(*bounds) for _ in range(2)] for bounds in ((1, 3), (-3, 2)))
    conv = create_convolution("p1", 1, 2, generator.randint(1, 3), padding=0, outputs=("target", "filter"))
    conv = move_taps(conv, lambda *tap: tuple(n * d + s for n, d, s in zip(tap, step, shift)))
    conv = replace(conv, stride=(generator.randint(1, 3), generator.randint(1, 3)))
    conv = conv.adjoint() if seed % 2 else conv
    for _ in range(8):
        sizes = [2, *(generator.randint(1, 7) for _ in range(4))]
        assert_matches_reference(conv, sizes, config=build_config(conv, "library"))


def test_the_library_sums_a_filter_gradient_over_bounded_chunks(monkeypatch):
    # 24 rows of 9 taps, 2 components and 2 fields in float32.
    monkeypatch.setattr(library, "MAX_PATCH_BYTES", 24 * 36 * 4)
    conv, sizes = (
        replace(create_convolution("p2", 2, 3, outputs=("filter",)), name="chunked"),
        [3, 5, 4, 5, 4],
    )
    tensors = create_inputs(conv, sizes)
    with CallRecorder() as recorder:
        (actual,) = run_method(conv, tensors, sizes, "library")
    assert [arguments[0].shape for arguments in recorder.calls["mm"]] == [(36, 24), (36, 24), (36, 12)]
    assert_close(actual, run_reference(conv, tensors, sizes)[0])


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.flags = {}, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.calls.setdefault(function.overloadpacket.__name__, []).append(arguments)
        self.flags[function.overloadpacket.__name__] = get_global_flags()
        return function(*arguments, **(keywords or {}))


def get_global_flags():
    cudnn = torch.backends.cudnn
    return (
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision,
    )


@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_library_gets_its_precision_as_arguments_and_its_grid_in_place(
    request, allows_tf32, is_transposed
):
    if allows_tf32:
        request.getfixturevalue("tf32")
    conv, sizes = create_convolution("p4", 2, 3, stride=2), [2, 5, 5, 3, 3]
    conv, sizes = (conv.adjoint(), [2, 3, 3, 5, 5]) if is_transposed else (conv, sizes)
    tensors, flags = create_inputs(conv, sizes), get_global_flags()
    with CallRecorder() as recorder:
        target, _ = run_method(conv, tensors, sizes, "library")
    ((grid, weight, *_, benchmark, deterministic, _, allow_tf32),) = recorder.calls["_convolution"]
    assert (benchmark, deterministic, allow_tf32) == (False, True, allows_tf32)
    assert get_global_flags() == flags and recorder.flags["_convolution"] == flags
    # In float32 the weight gradient is cuBLAS's. Otherwise it is cuDNN's, with deterministic algorithms.
    assert recorder.flags.get("convolution_backward") == ((False, True, *flags[2:]) if allows_tf32 else None)
    assert grid.data_ptr() == tensors[0].data_ptr() and target._base is None
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (grid, weight))


def test_the_library_keeps_float32_under_autocast():
    conv, sizes = create_convolution("p4", 2, 3), [2, 3, 3, 3, 3]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_matches_reference(conv, sizes, torch.float32, build_config(conv, "library"))


@pytest.mark.slow
@pytest.mark.parametrize("name, before, after", [("p4m", 11, 23), ("p4m", 45, 10), ("p4", 10, 10)])
def test_every_candidate_matches_the_reference(name, before, after):
    conv = create_convolution(name, before, after, kernel=1, padding=0)
    # The interpreter ignores the number of stages.
    for config in {
        replace(c, tilings=tuple(t and replace(t, stages=1) for t in c.tilings))
        for c in list_candidates(conv, H100)
    }:
        assert_matches_reference(conv, [1, 2, 2, 2, 2], torch.float32, config)


@pytest.mark.parametrize("method", ["factored", "float16 split"])
@pytest.mark.parametrize("source_scale, other_scale", [(1, 1), (1e-25, 1e20), (1e30, 1e-3), (1e-15, 1e-15)])
def test_split_products_keep_float32_accuracy_and_range(truncating_dots, method, source_scale, other_scale):
    conv, sizes = create_convolution("p4", 5, 3), [1, 3, 3, 3, 3]
    source, *others = create_inputs(conv, sizes)
    tensors = [source * source_scale, *(tensor * other_scale for tensor in others)]
    for actual, expected in zip(
        run_method(conv, tensors, sizes, method), run_reference(conv, tensors, sizes)
    ):
        assert (actual - expected).abs().max() <= 5e-7 * expected.abs().max()


def test_the_float16_split_keeps_small_images_and_fields_beside_large_ones():
    conv, sizes = create_convolution("p4", 2, 3, outputs=("target",)), [2, 2, 2, 2, 2]
    source, weight = create_inputs(conv, sizes)
    source[4:] *= 1e-20
    source[:, ::2] *= 1e6
    weight[:, 0] *= 1e-6
    weight[:, :, 1] *= 1e12
    (actual,) = run_method(conv, [source, weight], sizes, "float16 split")
    (expected,) = run_reference(conv, [source, weight], sizes)
    for rows, field in product((slice(4), slice(4, 8)), range(3)):
        assert_close(actual[rows, field::3], expected[rows, field::3])


def test_tf32_operands_are_rounded_and_not_truncated(truncating_dots, tf32):
    conv, sizes = create_convolution("p4", 16, 4), [1, 4, 4, 4, 4]
    tensors = create_inputs(conv, sizes)
    rounded = [((t.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for t in tensors]
    outputs = run_method(conv, tensors, sizes, "factored"), run_reference(conv, rounded, sizes)
    for actual, dense_tf32, expected in zip(*outputs, run_reference(conv, tensors, sizes), strict=True):
        # Truncation gives 2.5 times the error of the dense product of rounded operands.
        assert 0.5 < (actual - expected).norm() / (dense_tf32 - expected).norm() < 1.25


@pytest.mark.parametrize("method", ["factored", "library"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_correct_to_a_few_roundings(dtype, method):
    conv, sizes = create_convolution("p4", 3, 5), [1, 3, 3, 3, 3]
    tensors = create_inputs(conv, sizes, dtype)
    for actual, expected in zip(
        run_method(conv, tensors, sizes, method), run_reference(conv, tensors, sizes)
    ):
        assert actual.dtype == dtype
        assert (actual - expected).abs().max() <= 3 * torch.finfo(dtype).eps * expected.abs().max()


def assert_same_non_finite_values(conv, tensors, sizes, method):
    """Return the outputs. Their infinities and NaNs equal the reference's, and the rest is close."""
    outputs = run_method(conv, tensors, sizes, method)
    for actual, expected in zip(outputs, run_reference(conv, tensors, sizes), strict=True):
        is_finite = expected.isfinite()
        torch.testing.assert_close(actual[~is_finite].double(), expected[~is_finite], equal_nan=True)
        assert_close(actual[is_finite], expected[is_finite])
    return outputs


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value, is_adjoint", [(torch.nan, False), (torch.inf, True)])
def test_a_non_finite_value_stays_in_its_group(method, value, is_adjoint):
    conv, sizes = create_convolution("p2", 4, 4, kernel=2, padding=0, groups=2), [1, 2, 3, 1, 2]
    conv, sizes = (conv.adjoint(), [1, 1, 2, 2, 3]) if is_adjoint else (conv, sizes)
    tensors = create_inputs(conv, sizes)
    tensors[0][1, 1] = tensors[2][0, 4] = value  # both in group 0
    for output in assert_same_non_finite_values(conv, tensors, sizes, method):
        groups = output.unflatten(-1, (-1, 2, 2)).isfinite()
        assert groups[..., 1, :].all() and not groups[..., 0, :].all()


@pytest.mark.parametrize("method", [*METHODS, "float16 split"])
@pytest.mark.parametrize("value", [1e35, 3e38])
@pytest.mark.parametrize("is_in_source", [True, False])
def test_large_finite_values_give_finite_results(method, value, is_in_source):
    conv, sizes = create_convolution("p2", 1, 2, kernel=2, padding=0), [1, 2, 3, 1, 2]
    # Sums of two values of 3e38 overflow in the group transform, though no product or result does.
    tensors = [
        tensor.sign() * value if (index == 0) == is_in_source else tensor * 1e-4
        for index, tensor in enumerate(create_inputs(conv, sizes))
    ]
    assert all(
        output.isfinite().all() for output in assert_same_non_finite_values(conv, tensors, sizes, method)
    )


@pytest.mark.parametrize("method", [*METHODS, "float16 split", "transposed"])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_infinity_gives_signed_infinities(method, operand):
    conv, sizes = create_convolution("p2", 2, 2, kernel=2, padding=0), [1, 2, 3, 1, 2]
    tensors = create_inputs(conv, sizes)
    tensors[operand].view(-1)[0] = -torch.inf
    target, _ = assert_same_non_finite_values(conv, tensors, sizes, method)
    assert target.isinf().any() and target.isfinite().any() and not target.isnan().any()


@pytest.mark.parametrize(
    "case",
    [
        "an epilogue on a hexagon",
        "a public result of groups",
        "unreached modes",
        *(pytest.param(case, marks=pytest.mark.slow) for case in ("divisor", "a hexagon")),
    ],
)
def test_a_recomputed_tile_keeps_its_geometry_and_epilogue(case):
    build_convolution, sizes = CASES[case]
    conv = build_convolution()
    tensors = create_inputs(conv, sizes)
    tensors[0].mul_(1e36)
    assert_same_non_finite_values(conv, tensors, sizes, "factored")


def describe_default(conv, target):
    config = list_candidates(conv, target)[0]
    return [("dense" if config.dense else "factored") if tiling else "library" for tiling in config.tilings]


@pytest.mark.parametrize("name, fields", list(product(("p4", "p4m"), (10, 23, 160))))
def test_the_default_of_a_group_layer_depends_on_the_precision(name, fields):
    conv = create_convolution(name, fields, fields)
    assert describe_default(conv, H100) == ["factored", "factored"]
    assert describe_default(conv, H100_TF32) == ["library", "factored"]
    assert describe_default(conv, H100_BFLOAT16) == ["library", "library"]


@pytest.mark.parametrize("target", [H100, H100_TF32])
@pytest.mark.parametrize("outputs", [("target",), ("filter",)])
def test_the_library_is_the_default_for_lifting_layers_and_large_groups(target, outputs):
    for conv in (
        create_convolution("p4m", 1, 11, representations=(trivial, regular)),
        create_convolution("p432", 16, 16, kernel=1),
    ):
        assert describe_default(replace(conv, outputs=outputs), target) == ["library"]


def test_the_library_is_the_default_where_the_generated_kernel_would_mostly_multiply_zeros():
    conv = create_convolution("p4m", 32, 32, outputs=("target",))
    assert describe_default(replace(conv, divisor=(2, 2)), H100) == ["factored"]
    assert describe_default(replace(conv, divisor=(4, 4)), H100) == ["library"]


@pytest.mark.slow
def test_a_model_runs_on_the_library_through_its_second_derivative(monkeypatch):
    model = gcomp.loads("""
        group p4
        model Net(x: grid of 1 * trivial) {
            x = conv(x, 2 * regular, kernel=3, padding=2, dilation=2, boundary=circular) |> tanh
            x = conv(x, 1 * regular, kernel=3, stride=2, padding=1)
            return conv_transpose(x, 1 * trivial, kernel=3, stride=2, bias=false)
        }""").Net().double()  # fmt: skip
    names, parameters = zip(*model.named_parameters())
    inputs = [torch.randn(1, 1, 3, 3, dtype=torch.float64), *parameters]

    def run_on_backend(backend, device):
        monkeypatch.setenv("GCOMP_BACKEND", backend)
        return compute_derivatives(
            lambda x, *weights: torch.func.functional_call(model, dict(zip(names, weights)), (x,)),
            [tensor.to(device) for tensor in inputs],
            order=2,
        )

    expected = run_on_backend("reference", "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = run_on_backend("triton", DEVICE)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::_convolution"] >= 12 and counts["aten::convolution_backward"] >= 3
    for pair in zip(chain(*actual), chain(*expected), strict=True):
        assert_close(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8])
def test_every_candidate_is_accurate_and_repeatable_under_cudnns_default_flags(groups):
    from gcomp.jit import triton_runner

    conv, sizes = create_convolution("p4m", 32, 32, groups=groups), [8, 16, 16, 16, 16]
    tensors = create_inputs(conv, sizes)
    expected = run_reference(conv, tensors, sizes)
    for config in list_candidates(conv, triton_runner.get_variant(torch.float32, DEVICE).target)[:5]:
        first, second = (run_sanitized(conv, tensors, sizes, config) for _ in range(2))
        assert all(map(torch.equal, first, second)), config
        for pair in zip(first, expected):
            assert_close(*pair, str(config))


@pytest.mark.parametrize("target", [H100, H100_TF32, H100_BFLOAT16])
def test_the_first_candidates_offer_both_schedules_for_each_output(target):
    tilings = [config.tilings for config in list_candidates(create_convolution("p4m", 32, 32), target)[:3]]
    assert all({tiling is None for tiling in choices} == {False, True} for choices in zip(*tilings))


def test_the_library_needs_one_generated_kernel_for_a_plain_layer():
    kernel_module = schedule(create_convolution("p4m", 32, 32, outputs=("target",)), H100_TF32)
    assert [type(step) for step in kernel_module.steps] == [ir.Kernel, ir.LibraryCall]
    assert kernel_module.steps[1].results == tuple(kernel_module.results)
