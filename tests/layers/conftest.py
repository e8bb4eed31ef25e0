import pytest


@pytest.fixture
def reference(monkeypatch):
    """For tests of the mathematics, which need compile nothing."""
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
