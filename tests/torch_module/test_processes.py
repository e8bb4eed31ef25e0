"""Models that go to another process."""

import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gcomp
from gcomp.jit import cache, llvm_runner
from tests.specs import format_spec, load_package
from tests.stored.fixtures import SPECS, draw_arguments

LOAD_AND_RUN = """
import torch
model, arguments, expected = torch.load("saved.pt", weights_only=False, map_location="cpu")
assert torch.equal(model(*arguments), expected)
"""


def test_a_loaded_model_unpickles_in_a_fresh_process_with_no_cache_and_no_spec(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    spec = tmp_path / "spec.geq"
    spec.write_text(SPECS["points"].read_text() + '# """; raise SystemExit(1)\n')
    model = gcomp.load(spec, channels=3).M().double()
    spec.unlink()
    values = draw_arguments(model)
    expected = model(*values)
    torch.save(
        (model.cuda() if torch.cuda.is_available() else model, values, expected), tmp_path / "saved.pt"
    )
    environment = os.environ | {"GCOMP_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN], cwd=tmp_path, env=environment, check=True)


def test_a_pickle_does_not_depend_on_this_version_of_the_compiler(monkeypatch):
    model, file = load_package(format_spec("O3", "x: 2x0e", "linear(x)")).M(), io.BytesIO()
    torch.save(model, file)
    monkeypatch.setattr(cache, "hash_sources", lambda *packages: "a later compiler")
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(restored) is not type(model) and torch.equal(restored(torch.eye(2)), model(torch.eye(2)))


GATE = format_spec("O3", "x: 2x0e + 1o", "x |> linear(3x0e + 1o) |> gate")

LOAD_DERIVATIVES = f"""
import gcomp, torch
gcomp.loads({GATE!r})
x, expected = torch.load("saved.pt")
assert all(map(torch.equal, torch.export.load("program.pt2").module()(x), expected))
"""

COMPILE_AND_DIFFERENTIATE = f"""
import gcomp, sys, torch
from torch._dynamo.utils import counters
model, x = gcomp.loads({GATE!r}).M(), torch.randn(3, 5, requires_grad=True)
actual = torch.autograd.grad(torch.compile(model, fullgraph=True)(x).sum(), x)
assert counters["aot_autograd"]["autograd_cache_hit"] == int(sys.argv[1])
torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum(), x))
"""


def run_with_no_cache(script, directory, *words):
    environment = os.environ | {
        "GCOMP_CACHE_DIR": tempfile.mkdtemp(dir=directory),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
    }
    subprocess.run([sys.executable, "-c", script, *words], cwd=directory, env=environment, check=True)


def test_an_exported_program_of_derivatives_loads_in_a_fresh_process(tmp_path):
    model, x = load_package(GATE).M().requires_grad_(False), torch.randn(3, 5)

    def derivatives(x):
        gradient = torch.func.grad(lambda at: model(at).sum())
        return torch.func.jvp(gradient, (x,), (x,))

    torch.export.save(torch.export.export(make_fx(derivatives)(x), (x,)), tmp_path / "program.pt2")
    torch.save((x, derivatives(x)), tmp_path / "saved.pt")
    run_with_no_cache(LOAD_DERIVATIVES, tmp_path)


@pytest.mark.slow
def test_a_second_process_runs_derivatives_from_inductors_cache(tmp_path):
    for hits in "01":
        run_with_no_cache(COMPILE_AND_DIFFERENTIATE, tmp_path, hits)


def _compare_in_child(model, x, expected):
    # numpy, since torch's own loops would wait for the lost threads.
    assert (model(x).numpy() == expected.numpy()).all()
    assert load_package(format_spec("O3", "x: 7x0e", "relu(x)")).M()(x[:1, :7].abs()).sum() > 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@torch.no_grad()
def test_a_forked_child_runs_and_compiles_after_its_parent_used_threads(monkeypatch, request):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model, x = load_package(format_spec("O3", "x: 64x0e", "tanh(x)")).M(), torch.randn(20_000, 64)
    child = multiprocessing.get_context("fork").Process(target=_compare_in_child, args=(model, x, model(x)))
    # As if other threads were compiling at that moment.
    llvm_runner._lock.acquire()
    threading.Timer(0.1, llvm_runner._lock.release).start()
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_team_with_fewer_threads_than_torch_asks_for_does_all_the_work():
    code = """
import gcomp, torch
torch.set_num_threads(3)
model, x = gcomp.loads("group O3\\nmodel M(x: 64x0e) { return relu(x) }").M(), torch.randn(20_000, 64)
assert model(x).equal(torch.from_numpy(x.numpy().clip(0)))
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"OMP_THREAD_LIMIT": "2"}, check=True)


LOAD_AMONG_FAR_APART_PAGES = """
import ctypes, mmap, gcomp, torch
from gcomp.jit import llvm_runner
libc, load = ctypes.CDLL(None), llvm_runner._link_object
libc.mmap.restype = ctypes.c_ssize_t

def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

def crowded_load(*arguments):
    start = reserve(2**36)
    while reserve(mmap.PAGESIZE) > start:
        pass
    for gap in range(1, 16):
        libc.munmap(ctypes.c_void_p(start + gap * 2**32), mmap.PAGESIZE)
    return load(*arguments)

llvm_runner._link_object = crowded_load
model, x = gcomp.loads("group p4\\nmodel M(x: regular) { return layer_norm(x) }").M(), torch.randn(2, 4)
torch.testing.assert_close(model(x), torch.layer_norm(x, [4]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_kernels_load_when_the_free_pages_lie_gigabytes_apart(tmp_path):
    run_with_no_cache(LOAD_AMONG_FAR_APART_PAGES, tmp_path)
