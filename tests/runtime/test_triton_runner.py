"""The path from an operation to a launch. The GPU's driver is mocked."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

import gcomp
from gcomp.algebra.operation import compute_digest
from gcomp.jit import cache, triton_source
from gcomp.schedule.gpu.target import GpuTarget
from tests.gpu.chip import compile_operation, run_with_compiler
from tests.gpu.operations import create_linear_op, create_weighted_conv_op
from tests.runtime.mock_gpu import mock_gpus

pytest.importorskip("triton")

H100 = GpuTarget.parse("cuda:90")


def call_operation(operation, device, row_counts):
    from gcomp.jit import triton_runner

    run = triton_runner.prepare(
        operation, compute_digest(operation), triton_runner.get_variant(torch.float32, device)
    )
    for row_count in row_counts:
        run([torch.zeros(shape, device="meta") for shape in operation.shapes([row_count])[:2]], [row_count])


def _launch_on_the_second_gpu():
    with mock_gpus() as driver:
        call_operation(create_linear_op("16x0e", "17x0e"), torch.device("cuda", 1), [1, 64, 2**33])
    return driver.launches, driver.loads, driver.device_index, driver.is_relaxed


def test_kernels_run_on_the_device_and_stream_of_their_tensors_and_load_once():
    launches, loads, device_index, is_relaxed = run_with_compiler(_launch_on_the_second_gpu)
    assert {(launch.device_index, launch.stream) for launch in launches} == {(1, "stream of 1")}
    assert [launch.arguments[-1] for launch in launches] == [1, 64, 2**33]
    assert loads == [(launches[0].name, 1, "relaxed capture mode")]
    assert (device_index, is_relaxed) == (0, False)


def _run_after_compiling_ahead(directory):
    operation = create_linear_op("16x0e", "18x0e")
    with patch.dict(os.environ, GCOMP_CACHE_DIR=str(directory / "built")):
        compile_operation(operation, H100)
    (directory / "built").rename(directory / "moved")
    # The run takes its source from a package, where it is on other lines.
    source = triton_source.print_package_module([create_linear_op("1o", "1o"), operation])
    (directory / "ahead_kernels.py").write_text(source)
    triton_source.register_package_kernels("ahead_kernels", triton_source.list_package_digests([operation]))
    with (
        mock_gpus() as driver,
        patch.object(sys, "path", [str(directory), *sys.path]),
        patch.dict(os.environ, GCOMP_CACHE_DIR=str(directory / "moved")),
    ):
        call_operation(operation, torch.device("cuda", 0), [7])
    return driver.compiled_names, len(driver.launches), "ahead_kernels" in sys.modules


def test_a_cache_compiled_ahead_serves_a_run_at_another_path(tmp_path):
    assert run_with_compiler(_run_after_compiling_ahead, tmp_path) == ([], 1, True)


def _list_events_of_a_training_step():
    from gcomp.jit import triton_runner

    model = gcomp.loads("group O3\nmodel M(x: 3x1o) { return linear(x, 2x1o) |> norm |> linear(5x0e) }").M()
    events, submit_kernels = [], triton_runner.submit_kernels

    def record_submission(kernels, target):
        events.extend((function.__name__, len(driver.launches)) for function, _ in kernels)
        return submit_kernels(kernels, target)

    recording = patch.object(triton_runner, "submit_kernels", record_submission)
    with mock_gpus(runs_cpu_tensors=True) as driver, recording:
        output = model(torch.ones(4, 9))
        forward_count = len(driver.launches)
        output.sum().backward()
    return dict(reversed(events)), [launch.name for launch in driver.launches], forward_count


def test_all_kernels_of_a_forward_or_backward_program_are_submitted_before_its_first_launch():
    launches_before, names, forward_count = run_with_compiler(_list_events_of_a_training_step)
    assert 1 < forward_count < len(names) - 1
    assert {launches_before[name] for name in names[:forward_count]} == {0}
    assert {launches_before[name] for name in names[forward_count:]} == {forward_count}


def _list_precisions():
    from gcomp.jit.triton_runner import get_variant

    precisions = []
    with mock_gpus():
        for setting in ("none", "tf32", "ieee"):
            torch.backends.cuda.matmul.fp32_precision = setting
            dtypes = (torch.float32, torch.float64, torch.bfloat16)
            precisions.append(
                [get_variant(dtype, torch.device("cuda", 0)).target.precision for dtype in dtypes]
            )
    return precisions


def test_tf32_is_used_only_on_request():
    exact = ["tf32x3", "ieee", "half"]
    assert run_with_compiler(_list_precisions) == [exact, ["tf32", "ieee", "half"], exact]


def _list_tuning_flags():
    from gcomp.jit.triton_runner import get_variant

    def is_tuning(**flags):
        with torch.backends.cudnn.flags(enabled=True, **flags):
            return get_variant(torch.float32, torch.device("cuda", 0)).is_tuning

    with mock_gpus():
        flags = [is_tuning(), is_tuning(benchmark=True), is_tuning(benchmark=True, deterministic=True)]
        torch.use_deterministic_algorithms(True)
        flags.append(is_tuning(benchmark=True))
        torch.use_deterministic_algorithms(False)
    return flags


def test_cudnn_benchmark_requests_tuning_unless_determinism_is_requested():
    assert run_with_compiler(_list_tuning_flags) == [False, True, False, False]


def _build_driver_without_a_compiler(directory):
    from triton.runtime.build import compile_module_from_src

    from gcomp.jit.triton_launch import get_chip_name

    with mock_gpus() as driver, patch.dict(os.environ, PATH="", TRITON_CACHE_DIR=str(directory)):
        os.environ.pop("CC", None)
        driver.get_current_target = lambda: compile_module_from_src("int x;", "driver")
        get_chip_name(torch.device("cuda", 0))


def test_a_missing_c_compiler_is_reported(tmp_path):
    with pytest.raises(RuntimeError, match="needs a C compiler and Python's headers"):
        run_with_compiler(_build_driver_without_a_compiler, tmp_path)


def _run_on_the_cpu():
    from gcomp.jit.triton_runner import get_variant

    get_variant(torch.float32, torch.device("cpu"))


def test_cpu_tensors_need_the_interpreter():
    with pytest.raises(RuntimeError, match=r"cannot run on cpu tensors.*TRITON_INTERPRET=1"):
        run_with_compiler(_run_on_the_cpu)


def test_too_many_edges_are_rejected():
    from gcomp.jit import triton_runner
    from tests.gpu.checked import DEVICE

    operation = create_weighted_conv_op("0e", 0)
    run = triton_runner.prepare(
        operation, compute_digest(operation), triton_runner.get_variant(torch.float32, DEVICE)
    )
    with pytest.raises(ValueError, match="as many edges; got 2147483648"):
        run([], [2**31, 1, 1])


def test_without_triton_packages_are_printed_and_running_says_what_to_install():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from gcomp.lowering.geometry import lower_harmonics\n"
        "from gcomp.jit.triton_source import print_package_module\n"
        "print(print_package_module([lower_harmonics(1)]))\n"
        "import gcomp.jit.triton_runner\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "@triton.jit" in result.stdout
    assert "GPU kernels need Triton" in result.stderr.splitlines()[-1]


def test_a_package_is_imported_only_for_the_exact_kernels_that_it_holds(tmp_path, monkeypatch):
    packaged, other = create_linear_op("5x0e", "3x0e"), create_linear_op("5x0e", "4x0e")
    (tmp_path / "offered_kernels.py").write_text(
        triton_source.print_package_module([packaged, packaged, other])
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(triton_source, "_package_modules", {})
    with patch.object(cache, "hash_sources", lambda *packages: "an older compiler"):
        triton_source.register_package_kernels("offered_kernels", triton_source.list_package_digests([other]))
    triton_source.register_package_kernels("offered_kernels", triton_source.list_package_digests([packaged]))

    triton_source.load_triton_module(other, H100)
    triton_source.load_triton_module(packaged, GpuTarget.parse("cuda:90", "float64"))
    triton_source.load_triton_module(packaged, GpuTarget.parse("cuda:80"))
    assert "offered_kernels" not in sys.modules
    assert triton_source.load_triton_module(packaged, H100).launcher.__module__ == "offered_kernels"
    del sys.modules["offered_kernels"]


def test_a_warm_cache_schedules_nothing(monkeypatch):
    operation = create_linear_op("6x0e", "3x0e")
    first = triton_source.load_triton_module(operation, H100)
    monkeypatch.delattr("gcomp.schedule.gpu.schedule")
    monkeypatch.delattr("gcomp.schedule.gpu.select_config")
    assert triton_source.load_triton_module(operation, H100).launcher.__name__ == first.launcher.__name__
