"""On a GPU: no step of an accelerated SevenNet synchronises in gcomp's code. Needs only sevenn and e3nn."""

import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import gcomp
from tests.peers.potentials import assert_within
from tests.peers.small_potentials import (
    DEVICE_REPEATS,
    HOSTS,
    build_crystal,
    compute_gradients,
    compute_loss,
    create_host_model,
)

pytestmark = pytest.mark.gpu

PACKAGE_DIRECTORY, TORCH_DIRECTORY = (str(Path(package.__file__).parent) for package in (gcomp, torch))


@contextmanager
def record_synchronisations():
    """Collects the innermost frame outside torch of each synchronising call, as `path:line`."""
    locations = []

    def record_warning(message, *args, **kwargs):
        if "called a synchronizing" in str(message):
            frames = traceback.extract_stack()[:-1]
            skipped = (
                TORCH_DIRECTORY,
                str(Path(warnings.__file__).parent / "_py_warnings.py"),
                warnings.__file__,
            )
            outside = [frame for frame in frames if not frame.filename.startswith(skipped)] or frames
            locations.append(f"{outside[-1].filename}:{outside[-1].lineno}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("tabulate", [False, True], ids=["exact", "tables"])
def test_gcomp_adds_no_synchronisation_to_a_step(tabulate, is_training):
    host, model = (create_host_model("sevennet", torch.float32).cuda().train(is_training) for _ in range(2))
    gcomp.accelerate(model, tabulate=tabulate)
    predict = HOSTS["sevennet"].create_predictor(host, build_crystal(DEVICE_REPEATS))

    def run_step(model):
        output = predict(model)
        gradients = [compute_gradients(compute_loss(output), model.parameters())] if is_training else []
        return [output["energy"], output["forces"], *gradients]

    results, locations = {}, {}
    for candidate in (model, host):
        # The first steps compile kernels, upload constants, and let TorchScript profile the host's code.
        for _ in range(3):
            run_step(candidate)
        for weight in candidate.parameters():
            weight.data.mul_(1.2)
        with record_synchronisations() as locations[candidate]:
            results[candidate] = run_step(candidate)
    report = str(gcomp.interop.report(model))
    print(report, "\naccelerated:", locations[model], "\nhost:", locations[host])
    assert "host's code" not in report and ("tables whose knots the GPU selected" in report) == tabulate
    assert locations[host], "SevenNet reads the atom count, so the recorder must see that"
    assert not [location for location in locations[model] if location.startswith(PACKAGE_DIRECTORY)]
    assert len(locations[model]) <= len(locations[host])
    assert_within(results[model], results[host], 2e-4)
