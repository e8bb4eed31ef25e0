"""The trained SevenNet-0 on the Triton kernels: on a GPU, or else in the interpreter."""

import pytest
from torch.profiler import ProfilerActivity, profile

import gcomp
from tests.gpu.checked import DEVICE
from tests.oracles.compare import assert_close

pytest.importorskip("triton")
pytest.importorskip("sevenn")


@pytest.mark.slow
def test_accelerated_sevennet_matches_the_energy_and_forces_of_the_host(monkeypatch):
    from ase.build import molecule

    from bench.hosts import create_sevennet_prediction, load_sevennet_0

    water, host = molecule("H2O"), load_sevennet_0().to(DEVICE)
    water.rattle(0.1, seed=0)
    predict = create_sevennet_prediction(host, [water])
    model = gcomp.accelerate(load_sevennet_0()).to(DEVICE)
    predict(model)  # so that the first call's self-check against the host is over
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    with profile(activities=[ProfilerActivity.CPU]) as events:
        results = predict(model)
    for name, actual, expected in zip(("energy", "forces"), results, predict(host)):
        assert_close(actual, expected, name)
    # Five layers, forward and backward: none has fallen back to the host's code.
    assert sum(event.name.startswith("gcomp::point_conv") for event in events.events()) >= 10
