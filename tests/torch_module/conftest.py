import pytest
import torch

from tests.stored.fixtures import SPECS, build_model


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    """All back ends sit below what these tests exercise, and this one compiles nothing."""
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


@pytest.fixture(params=SPECS)
def model(request):
    return build_model(request.param)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
