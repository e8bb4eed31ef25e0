import pytest


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    """The originals need compile nothing."""
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
