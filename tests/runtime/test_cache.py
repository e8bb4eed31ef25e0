"""Tests the kernel cache with corrupt entries, concurrent processes and an unwritable disk."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gcomp
from gcomp.jit import cache, llvm_runner
from gcomp.lowering.geometry import lower_envelope

SUM_OF_UNIT_MESSAGES = """
import torch, gcomp
conv = gcomp.nn.TensorProductConv("0e", "0e", "0e", [(0, 0, 0, "uvu", True)])
print("ready", flush=True)
ones = torch.ones(120, 1)
print(conv(ones[:1], ones, ones, torch.zeros(2, 120, dtype=torch.long)).item())
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start_process():
    return subprocess.Popen([sys.executable, "-c", SUM_OF_UNIT_MESSAGES], stdout=subprocess.PIPE, text=True)


def read_result(process):
    return process.communicate(timeout=300)[0].split()[-1]


def test_an_entry_is_created_once():
    assert (
        cache.fetch_entry("entry", lambda: b"first")
        == cache.fetch_entry("entry", lambda: b"second")
        == b"first"
    )


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_corrupt_entry_is_recreated(cache_directory, corrupt):
    cache.fetch_entry("entry", lambda: b"first")
    path = cache_directory / "kernels" / "entry"
    path.write_bytes(corrupt(path.read_bytes()))
    assert (
        cache.fetch_entry("entry", lambda: b"second")
        == cache.fetch_entry("entry", lambda: b"third")
        == b"second"
    )


def test_an_uncreatable_cache_directory_is_not_an_error(cache_directory):
    cache_directory.write_text("not a directory")
    assert cache.fetch_entry("entry", lambda: b"compiled") == b"compiled"


def test_a_full_disk_leaves_no_part_of_an_entry(cache_directory, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert cache.fetch_entry("entry", lambda: b"compiled") == b"compiled"
    assert not list((cache_directory / "kernels").iterdir())


def test_only_the_owner_has_access(cache_directory):
    cache.fetch_entry("entry", lambda: b"compiled")
    assert (cache_directory / "kernels").stat().st_mode & 0o077 == 0


def test_a_world_writable_directory_is_not_trusted(cache_directory):
    cache.fetch_entry("entry", lambda: b"planted")
    (cache_directory / "kernels").chmod(0o777)
    with pytest.warns(UserWarning, match="others"):
        assert cache.fetch_entry("entry", lambda: b"compiled") == b"compiled"


def test_a_read_only_cache_is_read(monkeypatch):
    cache.fetch_entry("shipped", lambda: b"shipped")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Permissions do not bind root.
    assert cache.fetch_entry("shipped", lambda: b"compiled") == b"shipped"
    assert (
        cache.fetch_entry("new", lambda: b"first") == cache.fetch_entry("new", lambda: b"second") == b"first"
    )


def test_each_processor_has_its_own_entries(cache_directory, monkeypatch):
    operation = lower_envelope(1.0)
    llvm_runner.prepare(operation, "digest", torch.float32)
    generic = llvm_runner.get_host_processor()._replace(name="generic", features="")
    monkeypatch.setattr(llvm_runner, "get_host_processor", lambda: generic)
    llvm_runner.prepare(operation, "digest", torch.float32)
    assert len(list((cache_directory / "kernels").iterdir())) == 2


def test_threads_compile_and_run_at_once():
    def run_convolution(width):
        conv = gcomp.nn.TensorProductConv(f"{width}x0e", "0e", f"{width}x0e", [(0, 0, 0, "uvu", True)])
        ones = torch.ones(5, width, requires_grad=True)
        out = conv(ones[:1], ones[:, :1], ones, torch.zeros(2, 5, dtype=torch.long))
        return out.sum().item(), torch.autograd.grad(out.sum(), ones)[0].sum().item()

    widths = [61, 62, 63, 64] * 2
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_convolution, widths)) == [(5 * width, 15 * width) for width in widths]


def test_eight_processes_share_a_cold_cache_and_one_is_killed():
    killed_process, *others = (start_process() for _ in range(8))
    assert killed_process.stdout.readline() == "ready\n"
    os.kill(killed_process.pid, signal.SIGKILL)
    killed_process.communicate()
    assert [read_result(process) for process in others] == ["120.0"] * 7
    assert read_result(start_process()) == "120.0"
