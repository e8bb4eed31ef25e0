"""Finds the weights with which a linear model does what a layer of escnn does."""

import torch


def run(layer, x):
    return layer(layer.in_type(x)).tensor.detach()


@torch.no_grad()
def fit_weights(model, x, expected):
    """The model, with the weights that come closest to the `expected` result on `x`."""

    def result(weights):
        torch.nn.utils.vector_to_parameters(weights, model.parameters())
        return model(x.double()).flatten()

    count = sum(weight.numel() for weight in model.parameters())
    columns = [result(unit) for unit in torch.eye(count, dtype=torch.float64)]
    result(torch.linalg.pinv(torch.stack(columns, 1)) @ expected.double().flatten())
    return model.requires_grad_(False)
