import ctypes
import os
import struct
import tempfile
import threading

import pytest
import torch

from gcomp.jit import llvm_runner

HAS_GPU = torch.cuda.is_available()

# Triton fixes its mode when it is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    directory = tempfile.TemporaryDirectory(prefix="gcomp-tests-")
    config.add_cleanup(directory.cleanup)
    os.environ.setdefault("GCOMP_CACHE_DIR", directory.name)
    os.environ["GCOMP_VERIFY_PASSES"] = "1"
    # A developer's own tuning table must not change the tests.
    os.environ["GCOMP_TUNING_FILE"] = os.path.join(directory.name, "tuning.json")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class _PoisonedWorkspace(threading.local):
    def __init__(self, *length, create_workspace=llvm_runner._Workspace):
        self._workspace = create_workspace(*length)
        self._address, self._length = struct.unpack("2q", self._workspace.description)

    @property
    def description(self):
        ctypes.memset(self._address, 255, self._length)
        return self._workspace.description


@pytest.fixture(autouse=True)
def poison_workspace(monkeypatch):
    """A CPU kernel that reads what it has not written finds NaN."""
    monkeypatch.setattr(llvm_runner, "_Workspace", _PoisonedWorkspace)
    monkeypatch.setattr(llvm_runner, "_workspace", _PoisonedWorkspace())


@pytest.fixture(params=["reference", "llvm", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("GCOMP_BACKEND", request.param)
    return request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")
