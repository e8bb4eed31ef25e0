"""Small models that together use every layer, and arguments for them."""

from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import gcomp
from gcomp.runtime.ports import FeatureSpec, IndexSpec
from tests.specs import randomize_weights

SPECS = {path.stem: path for path in sorted(Path(__file__).with_name("specs").glob("*.geq"))}


def build_model(name):
    """In float64 and in eval mode."""
    return randomize_weights(gcomp.load(SPECS[name]).M().double()).eval()


def draw_arguments(model, rows=3, nodes=6, edges=11, side=4):
    """Nodes lie in `rows` graphs. A grid has the least side from `side` on that fits."""
    counts, values = {"nodes": nodes, "edges": edges}, []
    for port in model.inputs.values():
        count = counts.get(port.text.split()[0], rows)
        if isinstance(port, IndexSpec):
            values.append(torch.randint(port.count, (count,)))
        elif isinstance(port, FeatureSpec):
            sides = (
                port.shapes[0]
                if port.shapes
                else [_find_valid_sides(port, axis, side) for axis in port.windows]
            )
            values.append(torch.randn(count, port.width, *sides, dtype=torch.float64))
        else:
            edge_index, batch = torch.randint(max(nodes, 1), (2, edges)), torch.arange(nodes) % max(rows, 1)
            values.append(gcomp.Graph(edge_index, nodes, batch=batch, num_graphs=rows))
    return tuple(values)


def _find_valid_sides(port, windows, minimum):
    sides = range(minimum | port.hexagonal, 200, 1 + port.hexagonal)
    return next((n for n in sides if all(window.fits(n) for window in windows)), minimum)


def is_real(value):
    return torch.is_tensor(value) and value.is_floating_point()


def map_floating(function, values):
    return tuple(function(value) if is_real(value) else value for value in values)


def flatten_all(results):
    return torch.cat([tensor.reshape(-1) for tensor in pytree.tree_leaves(results)])


def compute_loss(results):
    """No norm makes it constant."""
    return flatten_all(results).sin().sum()


def run_with_gradients(function, weights, values):
    """The results, then the gradients of the real arguments and of the weights."""
    values = map_floating(lambda x: x.detach().requires_grad_(), values)
    results = function(*values)
    return flatten_all(results), flatten_all(
        torch.autograd.grad(compute_loss(results), [*filter(is_real, values), *weights])
    )
