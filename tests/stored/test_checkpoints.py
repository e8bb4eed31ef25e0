"""Checkpoints of format 1 keep loading, and keep their meaning.

`python -m tests.stored.test_checkpoints` records one for each spec that has none. It never replaces one.
"""

import os
import re

import pytest
import torch
from torch.utils import _pytree as pytree

import gcomp
from gcomp.layers.framework.registry import load_layers
from tests.oracles.compare import assert_close
from tests.stored.fixtures import SPECS, build_model, draw_arguments


def get_checkpoint_path(name):
    return SPECS[name].parents[1] / "format-1" / f"{name}.pt"


def record_checkpoint(name):
    torch.manual_seed(0)
    model = build_model(name)
    for _ in range(3):  # so that the running statistics are no longer the first ones
        model.train()(*draw_arguments(model))
    values = draw_arguments(model, rows=2)
    with torch.no_grad():
        outputs = pytree.tree_leaves(model.eval()(*values))
    torch.save(
        {"state": dict(model.state_dict()), "arguments": values, "outputs": outputs},
        get_checkpoint_path(name),
    )


@pytest.mark.parametrize("name", SPECS)
def test_a_checkpoint_loads_and_gives_its_outputs(name, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    stored, model = torch.load(get_checkpoint_path(name), weights_only=True), gcomp.load(SPECS[name]).M()
    model.double().eval().load_state_dict(stored["state"])
    outputs = pytree.tree_leaves(model(*stored["arguments"]))
    for index, (actual, expected) in enumerate(zip(outputs, stored["outputs"], strict=True)):
        assert expected.abs().max() > 0
        assert_close(actual, expected, f"output {index}")


def test_every_layer_is_in_a_stored_spec():
    used = {
        word for path in SPECS.values() for word in re.findall(r"\w+", re.sub("#.*", "", path.read_text()))
    }
    used.add("reverse")  # It only copies rows, and refuses the random graphs of these checkpoints.
    assert not set(load_layers()) - used, "add a spec to tests/stored/specs, and record its checkpoint"


if __name__ == "__main__":
    os.environ["GCOMP_BACKEND"] = "reference"
    for missing in (name for name in SPECS if not get_checkpoint_path(name).exists()):
        record_checkpoint(missing)
