import inspect
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from typer.testing import CliRunner

from gcomp.algebra.operation import compute_digest
from gcomp.cli.main import app
from gcomp.cli.workload import KernelCall
from gcomp.jit.workspace import collect_projections
from gcomp.runtime.ops import define
from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning
from tests.gpu.checked import DEVICE, run_reference
from tests.gpu.convolutions import create_convolution
from tests.gpu.operations import create_linear_op, create_point_conv_op
from tests.oracles.compare import assert_close
from tests.schedule.random_maps import draw_arguments
from tests.specs import EXAMPLES

pytest.importorskip("triton")

from gcomp.cli import tune
from gcomp.jit import autotune, triton_runner, triton_source

CONV = KernelCall(create_convolution("p2", 2, 2, kernel=1, padding=0, outputs=("target",)), (1, 2, 2, 2, 2))
POINT_CONV = KernelCall(create_point_conv_op("2x0e", 0, 2), (5, 2, 2))


@pytest.fixture(autouse=True)
def limit_candidates(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_TUNING_FILE", str(tmp_path / "tuned.json"))
    monkeypatch.setattr(
        gpu, "list_candidates", lambda *arguments, whole=gpu.list_candidates: whole(*arguments)[:3]
    )


@pytest.fixture
def timings(monkeypatch):
    """The seconds that a mock timer returns, in order. It fails when they run out."""
    seconds = []
    monkeypatch.setattr(autotune, "measure_seconds", lambda function: seconds.pop(0))
    return seconds


@pytest.fixture
def variant():
    return triton_runner.get_variant(torch.float32, DEVICE)


@pytest.fixture
def executed_configs(monkeypatch):
    """The configuration of each run. None stands for the one that the tuning tables select."""
    configs = []

    def create_program(operation, target, config):
        program = triton_source.load_triton_module(operation, target, config)
        return program._replace(launcher=lambda *a: configs.append(config) or program.launcher(*a))

    monkeypatch.setattr(triton_runner, "load_triton_module", create_program)
    return configs


def corrupt_configs(monkeypatch, module, configs):
    def create_program(operation, target, config):
        program, scale = (
            triton_source.load_triton_module(operation, target, config),
            1.01 if config in configs else 1,
        )
        return program._replace(launcher=lambda *arguments: [x * scale for x in program.launcher(*arguments)])

    monkeypatch.setattr(module, "load_triton_module", create_program)


def prepare_tuning_call(call, variant):
    """A function of the sizes, which runs the operation as under `cudnn.benchmark`."""
    run = triton_runner.prepare(
        call.operation, compute_digest(call.operation), variant._replace(is_tuning=True)
    )

    def run_call(sizes=call.sizes):
        tensors = draw_arguments(call.operation, sizes, torch.float32, DEVICE)[:-1]
        for actual, expected in zip(
            run(tensors, sizes), run_reference(call.operation, tensors, sizes), strict=True
        ):
            assert_close(actual, expected)

    return run_call


@pytest.mark.parametrize("call", [CONV, POINT_CONV], ids=["grid", "graph"])
def test_the_fastest_candidate_is_the_best(call, variant, timings):
    configs = gpu.list_candidates(call.operation, variant.target)
    timings += range(len(configs), 0, -1)
    result = tune.benchmark_call(call, variant)
    assert (result.best_config, result.incorrect_configs, timings) == (configs[-1], [], [])


def test_a_saved_candidate_replaces_the_cached_source(variant):
    def get_kernel_source(config=None):
        kernels = triton_source.load_triton_module(CONV.operation, variant.target, config).kernels
        return [(inspect.getsource(function.fn), options) for function, options in kernels]

    default_source, config = get_kernel_source(), gpu.list_candidates(CONV.operation, variant.target)[-1]
    tuning.save_entry(tuning.get_user_table(), CONV.operation, variant.target, config)
    assert get_kernel_source() == get_kernel_source(config) != default_source


def test_a_speedup_within_the_noise_changes_nothing():
    assert autotune.TuningResult({"default": 1.0, "second": 0.99, "third": 1.2}, []).best_config == "default"


@pytest.mark.parametrize("correct_count", [0, 1])
def test_an_incorrect_candidate_is_reported_and_not_timed(monkeypatch, variant, timings, correct_count):
    configs = gpu.list_candidates(CONV.operation, variant.target)
    corrupt_configs(monkeypatch, tune, configs[correct_count:])
    timings += [1.0] * correct_count
    result = tune.benchmark_call(CONV, variant)
    assert (list(result.seconds), result.incorrect_configs) == (
        configs[:correct_count],
        configs[correct_count:],
    )


def test_the_first_call_saves_the_fastest_candidate_and_no_later_call_times(
    variant, timings, executed_configs
):
    configs = gpu.list_candidates(CONV.operation, variant.target)
    timings += [1.0, *range(len(configs), 0, -1)]
    run_call = prepare_tuning_call(CONV, variant)
    run_call()
    assert not timings and tuning.select_candidate(CONV.operation, variant.target, configs) == configs[-1]
    assert executed_configs[-1] == configs[-1]
    executed_configs.clear()
    run_call()
    prepare_tuning_call(CONV, variant)()
    assert executed_configs == [configs[-1], None]


def test_a_short_call_defers_tuning_until_the_inputs_grow(variant, timings):
    run_call = prepare_tuning_call(CONV, variant)
    timings.append(1e-6)
    run_call()
    run_call()
    assert not timings and not tuning.get_user_table().exists()
    timings += [1.0] * 4
    run_call((9, *CONV.sizes[1:]))
    assert len(tuning.read_table(tuning.get_user_table())) == 1


def test_a_first_call_rejects_a_candidate_that_differs(monkeypatch, variant, timings):
    configs = gpu.list_candidates(CONV.operation, variant.target)
    corrupt_configs(monkeypatch, triton_runner, configs[1:])
    timings += [1.0, 1.0]
    with pytest.warns(UserWarning, match="differs from the default schedule"):
        prepare_tuning_call(CONV, variant)()
    assert tuning.select_candidate(CONV.operation, variant.target, configs) == configs[0]


def test_a_table_that_cannot_be_written_does_not_fail_the_call(variant, timings):
    Path(f"{tuning.get_user_table()}.lock").mkdir()
    timings += [1.0] * 4
    with pytest.warns(UserWarning, match="for this process only"):
        prepare_tuning_call(CONV, variant)()


def test_nothing_is_timed_during_a_capture(monkeypatch, variant, timings):
    run_call = prepare_tuning_call(CONV, variant)
    with monkeypatch.context() as patch:
        patch.setattr(autotune, "is_plain_eager", lambda: False)
        run_call()
    assert not tuning.get_user_table().exists()
    timings += [1.0] * 4
    run_call()
    assert tuning.get_user_table().exists()


def test_nothing_is_timed_during_a_trace_with_real_tensors(monkeypatch, variant, timings):
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    monkeypatch.setattr(triton_runner, "get_variant", lambda *_: variant._replace(is_tuning=True))
    op = define(operation := create_linear_op("3x0e", "7x0e"))
    tensors = draw_arguments(operation, [2], torch.float32, DEVICE)[:-1]
    make_fx(lambda *tensors: op(*tensors, [2]))(*tensors)
    timings.append(1e-6)
    op(*tensors, [2])
    assert not timings


@pytest.mark.gpu
def test_cudnn_benchmark_tunes_with_the_real_timer():
    op, sizes = define(operation := create_linear_op("128x0e", "96x0e")), [1_000_000]
    x, weight = (torch.randn(shape, device=DEVICE) for shape in operation.shapes(sizes)[:2])
    expected = op(x, weight, sizes)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert_close(op(x, weight, sizes), expected.double())
    assert len(tuning.read_table(tuning.get_user_table())) == 1


@pytest.mark.parametrize("ship", [False, True])
def test_the_command_tunes_every_operation_into_the_given_table(tmp_path, monkeypatch, ship):
    spec = tmp_path / "net.geq"
    spec.write_text("group O3\nmodel M(x: 2x0e) { return linear(x) }")
    monkeypatch.setattr(tuning, "SHIPPED_TABLE", tmp_path / "shipped.json")
    monkeypatch.setattr(tune, "_get_current_gpu", lambda: (DEVICE, "a mock GPU"))
    monkeypatch.setattr(autotune, "measure_seconds", lambda function: 1e-6)
    result = CliRunner().invoke(app, ["tune", str(spec), *["--ship"] * ship], catch_exceptions=False)
    written, other = (tuning.get_user_table(), tuning.SHIPPED_TABLE)[:: -1 if ship else 1]
    assert result.exit_code == 0 and not other.exists()
    assert len(tuning.read_table(written)) == result.stdout.count("tuned 1.0 us") >= 3


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["tune", str(EXAMPLES / "p4cnn.geq")], catch_exceptions=False)
    assert result.exit_code == 1 and "on a GPU, and torch finds none" in result.stderr
    assert not tuning.get_user_table().exists()


def test_tuning_runs_save_no_radial_weights(variant, timings):
    timings += [1.0] * (1 + 3)  # the baseline, and each candidate
    with collect_projections() as collected:
        prepare_tuning_call(KernelCall(create_point_conv_op("8x0e", 0, 9), (4, 2, 2)), variant)()
    assert (len(collected), timings) == (1, [])
