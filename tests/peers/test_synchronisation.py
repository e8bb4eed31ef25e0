"""Runs the adapters' GPU code on CPU tensors, and records ops that would synchronise."""

import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import gcomp
from tests.peers.potentials import assert_within
from tests.peers.small_potentials import (
    DEVICE_REPEATS,
    HOSTS,
    compute_gradients,
    compute_loss,
    count_fast_paths,
    create_accelerated_model,
    create_host_model,
    get_predictor,
    select_device_code,
    use_one_thread,
)

PACKAGE_DIRECTORY, TORCH_DIRECTORY = (str(Path(package.__file__).parent) for package in (gcomp, torch))
# They read a tensor's values, return a tensor whose shape depends on those, or upload host data.
SYNCHRONISING_FUNCTIONS = {
    *("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *(
        "nonzero",
        "argwhere",
        "masked_select",
        "unique",
        "unique_consecutive",
        "bincount",
        "repeat_interleave",
    ),
    *("tensor", "as_tensor", "new_tensor"),
}


class SynchronisationRecorder(TorchFunctionMode):
    """Records `file: function` for the calls that gcomp's own code makes."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in SYNCHRONISING_FUNCTIONS or (
            name in ("__getitem__", "__setitem__") and is_synchronising_index(args[1])
        ):
            frame = sys._getframe(1)
            while frame.f_code.co_filename.startswith(TORCH_DIRECTORY):
                frame = frame.f_back
            if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
                self.calls.add(f"{Path(frame.f_code.co_filename).name}: {name}")
        return function(*args, **kwargs or {})


def is_synchronising_index(index):
    """A mask, a scalar tensor, or a list, which is uploaded."""
    return any(
        isinstance(part, list) or (torch.is_tensor(part) and (part.dtype == torch.bool or part.dim() == 0))
        for part in (index if isinstance(index, tuple) else [index])
    )


def run_step(name, model):
    output = get_predictor(name, repeats=DEVICE_REPEATS)(model)
    gradients = [compute_gradients(compute_loss(output), model.parameters())] if model.training else []
    return [output["energy"], output["forces"], *gradients]


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("tabulate", [False, True], ids=["exact", "tables"])
@pytest.mark.parametrize("name", HOSTS)
def test_a_step_after_a_weight_update_is_right_and_reads_no_value(name, tabulate, is_training):
    host = create_host_model(name).train(is_training)
    model = create_accelerated_model(name, tabulate=tabulate).train(is_training)
    with select_device_code():
        run_step(name, model)  # the first step uploads constants
        for weight in (*model.parameters(), *host.parameters()):
            weight.data.mul_(1.2)
        with count_fast_paths() as counts, SynchronisationRecorder() as recorder:
            actual = run_step(name, model)
    assert recorder.calls == set()
    assert counts == {"sorts": 1} | ({"tables": 1} if tabulate else {})
    assert_within(actual, run_step(name, host), 1e-5 if tabulate else 1e-9)


@pytest.mark.parametrize("name", HOSTS)
def test_the_recorder_sees_the_reads_of_the_cpu_code(name):
    model = create_accelerated_model(name, tabulate=True)
    with use_one_thread(), SynchronisationRecorder() as recorder:
        run_step(name, model.eval())
    assert "knots.py: __float__" in recorder.calls
