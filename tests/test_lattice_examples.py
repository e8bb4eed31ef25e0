"""Every spec in examples/ is equivariant, and the scripts on grids learn their tasks."""

import re
import subprocess
import sys
from itertools import count

import pytest
import torch

import gcomp
from gcomp.runtime.ports import FeatureSpec, IndexSpec
from tests.export.cases import as_tuple
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES, draw_normal, list_elements, randomize_weights

NODES, EDGES = 4, 6


def draw_argument(port):
    if isinstance(port, IndexSpec):
        return torch.randint(port.count, (NODES,))
    if not isinstance(port, FeatureSpec):
        senders = torch.arange(EDGES) % NODES
        return gcomp.Graph(torch.stack([senders, senders.roll(1)]), NODES, batch=torch.tensor([0, 0, 1, 1]))
    if not port.windows:
        return draw_normal({"edges": EDGES, "nodes": NODES}.get(port.text.split()[0], 1), port.width)
    sides = (next(n for n in count(4) if all(window.fits(n) for window in axis)) for axis in port.windows)
    return draw_normal(1, port.width, *(port.shapes[0] if port.shapes else sides))


def select_elements(port):
    """Return at most two elements, since the reference is slow. Neither is the identity."""
    return port.elements[1:2] + port.elements[2:][-1:] if port.generators else list_elements(port.group)


@pytest.mark.parametrize("spec", sorted(EXAMPLES.glob("*.geq")), ids=lambda path: path.stem)
@torch.no_grad()
def test_every_model_of_a_spec_is_equivariant(spec, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    package = gcomp.load(spec)
    for name in package.__all__:
        model = randomize_weights(getattr(package, name)().double()).eval()
        arguments, last = [draw_argument(port) for port in model.inputs.values()], model.outputs[-1]
        results = as_tuple(model(*arguments))
        assert all(result.abs().max() > 0 for result in results)
        for element in select_elements(last):
            transformed = [port.act(element, x) for port, x in zip(model.inputs.values(), arguments)]
            for port, actual, result in zip(
                model.outputs, as_tuple(model(*transformed)), results, strict=True
            ):
                assert_close(actual, port.act(element, result), f"{name} under {element}")


def run_and_parse_numbers(script):
    """The numbers at the end of each line of results, which follow the last progress bar."""
    run = subprocess.run([sys.executable, EXAMPLES / script], capture_output=True, text=True, check=True)
    lines = run.stdout.rpartition("Training")[2].splitlines()[1:]
    return [float(number) for line in lines for number in re.findall(r"\d+\.\d+(?:e[-+]\d+)?", line)]


@pytest.mark.slow
def test_the_rotated_digit_models_come_in_the_published_order():
    numbers = run_and_parse_numbers("train_rotated_digits.py")
    (plain, pooling, p4cnn), (plain_error, *equivariant_errors) = numbers[::2], numbers[1::2]
    assert plain > pooling > p4cnn
    assert plain_error > 0.01 and max(equivariant_errors) < 1e-5


@pytest.mark.slow
def test_the_unet_segments_rotated_scenes_as_well_as_upright_ones():
    upright, rotated, exported, error = run_and_parse_numbers("train_unet.py")
    assert upright == rotated == exported > 85
    assert error < 1e-5


@pytest.mark.slow
def test_the_flow_network_beats_the_persistence_baseline():
    persistence, network, error = run_and_parse_numbers("train_flow.py")
    assert network < persistence / 5
    assert error < 1e-5


@pytest.mark.slow
def test_the_voxel_network_classifies_the_pieces_in_every_pose():
    upright, rotated, error = run_and_parse_numbers("train_voxels.py")
    assert upright == rotated > 95
    assert error < 1e-5


@pytest.mark.slow
def test_the_vision_transformer_classifies_rotated_digits_as_well_as_upright_ones():
    upright, rotated, error = run_and_parse_numbers("train_vit.py")
    assert upright == rotated > 70
    assert error < 1e-4


@pytest.mark.slow
def test_the_denoiser_learns_to_predict_noise():
    initial_loss, final_loss, error = run_and_parse_numbers("train_diffusion.py")
    assert final_loss < initial_loss / 5
    assert error < 1e-4
