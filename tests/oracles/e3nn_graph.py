"""e3nn in float64, and its tensor product over the edges of a graph."""

from contextlib import contextmanager

import e3nn
import torch
from e3nn import o3

# TorchScript only makes small products slower to build.
e3nn.set_optimization_defaults(jit_mode="eager", optimize_einsums=False)


@contextmanager
def use_float64():
    """e3nn stores its coefficients in torch's default dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def create_tensor_product(*args, shared_weights=False, **options):
    with use_float64():
        return o3.TensorProduct(*args, shared_weights=shared_weights, internal_weights=False, **options)


def convolve(product, x, y, weight, edge_index, receivers=None):
    messages = product(x[edge_index[0]], y, weight)
    out = messages.new_zeros(len(x) if receivers is None else receivers, messages.shape[1])
    return out.index_add(0, edge_index[1], messages)
