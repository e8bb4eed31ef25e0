"""Compiled GPU kernels in the cache, and the processes that compile them."""

import os
import re
import subprocess
import sys
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from gcomp.jit import cache, compile_pool, triton_source
from gcomp.jit.triton_source import load_triton_module
from gcomp.lowering.indexed import lower_gather
from gcomp.schedule.gpu.target import GpuTarget
from tests.gpu.chip import compile_kernels, compile_operation, get_ptx
from tests.gpu.operations import create_linear_op

pytest.importorskip("triton")

from gcomp.jit import triton_compile
from gcomp.jit.triton_compile import KernelJob, compile_operations

H100 = GpuTarget.parse("cuda:90")

SCRIPT_WITHOUT_MAIN_GUARD = """
import os, torch
from gcomp.lowering.indexed import lower_gather
from gcomp.jit.triton_compile import compile_operations
from gcomp.schedule.gpu.target import GpuTarget

def compile_gather(width):
    (kernels,) = compile_operations([lower_gather(width)], GpuTarget.parse("cuda:90"))
    return all(kernel.binary for kernel in kernels)

print("start", compile_gather(3), flush=True)
loader = torch.utils.data.DataLoader(
    [5], batch_size=None, collate_fn=compile_gather, num_workers=1, multiprocessing_context="fork"
)
print(*loader, compile_gather(7))
"""


@pytest.fixture(autouse=True)
def entry_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_CACHE_DIR", str(tmp_path / "cache"))
    # A package that another test has loaded could supply the source instead of the cache.
    monkeypatch.setattr(triton_source, "_package_modules", {})
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def compiled_names(monkeypatch):
    """The kernels that go through the whole compiler."""
    names, run_job = [], compile_pool.Worker.run_job

    def record_job(worker, job, function_name="compile_kernel"):
        names.extend(job[:1] if function_name == "compile_kernel" else ())
        return run_job(worker, job, function_name)

    monkeypatch.setattr(compile_pool.Worker, "run_job", record_job)
    monkeypatch.setattr(triton_compile, "_assemblies", {})
    return names


def test_the_cache_holds_one_entry_for_a_kernel_and_no_intermediate_code(entry_directory):
    (kernel,) = compile_operation(lower_gather(3), H100)
    assert sorted(path.suffix for path in entry_directory.parent.rglob("*.*")) == [".bin", ".py"]
    metadata, _, binary = zlib.decompress(cache.read_entry(kernel.job.entry_name)).partition(b"\0")
    assert binary == kernel.binary and len(metadata) < 4096


def test_a_corrupt_entry_is_compiled_again_and_an_intact_one_is_not(entry_directory, compiled_names):
    (expected,) = compile_operation(lower_gather(3), H100)
    path = entry_directory / expected.job.entry_name
    path.write_bytes(path.read_bytes()[:-1])
    triton_compile._assemblies.clear()
    for _ in range(2):
        assert compile_operation(lower_gather(3), H100)[0].binary == expected.binary
        assert compiled_names == [expected.name] * 2


def test_a_full_disk_is_not_an_error(monkeypatch, entry_directory):
    def fail_to_write(path, content):
        raise OSError(28, "No configs left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    assert compile_operation(lower_gather(3), H100)[0].registers > 0
    assert not list(entry_directory.iterdir())


@pytest.mark.parametrize("chip", ["cuda:90", "hip:gfx942"])
def test_a_cached_kernel_reports_the_resources_and_code_of_a_fresh_one(chip):
    (fresh,), (cached,) = (compile_operation(lower_gather(300), GpuTarget.parse(chip)) for _ in range(2))
    assert (cached.binary, cached.registers, cached.spills) == (fresh.binary, fresh.registers, 0)
    if chip.startswith("hip"):
        assert re.search(rf"\.vgpr_count:\s*{cached.registers}\n", get_ptx(fresh))


@pytest.mark.parametrize("chip", ["cuda:90", "cuda:100", "hip:gfx942"])
def test_a_repeated_kernel_is_only_assembled_and_gives_the_compilers_binary(compiled_names, chip):
    operation, target = create_linear_op("32x0e", "16x0e"), GpuTarget.parse(chip)
    originals = compile_operation(operation, target)
    repeats = compile_operation(replace(operation, name="renamed"), target)
    assert sorted(compiled_names) == sorted(kernel.name for kernel in originals)
    worker = compile_pool.Worker()
    for kernel in repeats:
        assert kernel.metadata.name == kernel.name and kernel.name.startswith("renamed")
        assert kernel.binary == worker.run_job(kernel.job.arguments)[1]
    worker.stop()


def test_a_kernel_that_another_process_has_claimed_is_compiled_last(monkeypatch, compiled_names):
    monkeypatch.setenv("GCOMP_COMPILE_PROCESSES", "1")
    monkeypatch.setattr(compile_pool, "_pool", pool := compile_pool.CompilePool())
    operations = [lower_gather(3), lower_gather(400)]
    claimed, other = (
        KernelJob(*load_triton_module(operation, H100).kernels[0], H100) for operation in operations
    )
    all_submitted = threading.Event()
    pool.submit("barrier", lambda *_: all_submitted.wait())
    with cache.claim_entry(claimed.compute_code_digest()):
        results = compile_operations(operations, H100)
        all_submitted.set()
        assert [kernel.name for (kernel,) in results] == [claimed.name, other.name]
    pool.kill_workers()
    assert compiled_names == [other.name, claimed.name]


def test_a_compiler_error_names_the_kernel():
    ((function, options),) = load_triton_module(lower_gather(3), H100).kernels
    with pytest.raises(RuntimeError, match=rf"(?s)failed to compile {function.fn.__name__}.*power of 2"):
        compile_kernels([(function, options | {"num_warps": 3})], H100)


def test_a_compiler_process_that_was_killed_is_reported_and_replaced():
    job, worker = (
        KernelJob(*load_triton_module(lower_gather(3), H100).kernels[0], H100),
        compile_pool.Worker(),
    )
    expected = worker.run_job(job.arguments)
    worker.kill()
    with pytest.raises(RuntimeError, match=f"exited with status -9 while it compiled {job.name}"):
        worker.run_job(job.arguments)
    assert worker.run_job(job.arguments) == expected
    worker.stop()


@pytest.mark.parametrize("setting", ["0", "-1", "many"])
def test_an_invalid_process_count_is_rejected(monkeypatch, setting):
    monkeypatch.setenv("GCOMP_COMPILE_PROCESSES", setting)
    with pytest.raises(
        ValueError, match=f"GCOMP_COMPILE_PROCESSES must be a positive integer, got '{setting}'"
    ):
        compile_operation(lower_gather(3), H100)


def test_a_script_without_a_main_guard_compiles_before_in_and_after_a_forked_loader(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    (temporary_directory := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, timeout=300)
    assert output.split() == [b"start", b"True", b"True", b"True"]
    assert not list(temporary_directory.glob("gcomp-*"))
