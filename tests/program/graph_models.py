"""Compares a model on a small graph with the same spec run without passes."""

import torch

from tests.oracles.compare import assert_matches
from tests.specs import create_model, draw_normal, format_spec, list_operations, load_unfused

NODE_COUNT, PAIR_COUNT = 5, 6


def list_kernel_names(parameters, result):
    return [operation.name for operation in list_operations(format_spec("O3", parameters, result))]


def draw_arguments(model):
    """Each edge has a reverse, and the last node has no edge. Edge inputs other than `r` are not paired."""
    index, vectors = torch.randint(NODE_COUNT - 1, (2, PAIR_COUNT)), draw_normal(PAIR_COUNT, 3)
    arguments = {
        "g": torch.cat([index, index.flip(0)], 1),
        "r": torch.cat([vectors, -vectors]),
        "species": torch.tensor([1, 0, 1, 1, 0]),
    }
    return {
        name: arguments[name]
        if name in arguments
        else draw_normal(2 * PAIR_COUNT if name == "e" else NODE_COUNT, port.width)
        for name, port in model.inputs.items()
    }


def assert_matches_unfused(parameters, result, order, device="cpu"):
    """Compare the value, and the derivatives in all floating-point inputs and all weights."""
    model = create_model("O3", parameters, result)
    oracle = load_unfused(format_spec("O3", parameters, result))().double()
    arguments = draw_arguments(model)
    variables = {name: x for name, x in arguments.items() if x.is_floating_point()}
    weights = dict(model.named_parameters())

    def bind_arguments(module):
        def call_module(*tensors):
            inputs = {name: x.to(tensors[0].device) for name, x in arguments.items()}
            inputs |= zip(variables, tensors)
            state = dict(zip(weights, tensors[len(variables) :]))
            return torch.func.functional_call(module, state, tuple(inputs.values()))

        return call_module

    tensors = [*variables.values(), *weights.values()]
    assert_matches(bind_arguments(model), bind_arguments(oracle), tensors, order, device)
