"""Runs lowered operations, and converts between the `mul_ir` and `ir_mul` layouts."""

import torch

from gcomp.runtime.ops import define


def run_rowwise(operation, *inputs):
    return define(operation)(*inputs, [len(inputs[0])])


def _transpose_summands(x, type, from_mul_ir):
    parts = []
    for columns, (fields, representation) in zip(type.slices, type.summands):
        shape = (fields, representation.dim) if from_mul_ir else (representation.dim, fields)
        parts.append(x[:, columns].unflatten(1, shape).mT.flatten(1))
    return torch.cat(parts, dim=1)


def to_ir_mul(x, type):
    return _transpose_summands(x, type, True)


def to_mul_ir(x, type):
    return _transpose_summands(x, type, False)


def convolve(conv, x, filters, shape):
    """From `[batch, field, component, *grid]` to the same, with a grid of `shape`."""
    rows = x.transpose(1, 2).flatten(3).flatten(1, 2).mT.flatten(0, 1)
    out = define(conv)(rows, filters, [len(x), *x.shape[3:], *shape])
    return out.reshape(len(x), *shape, *conv.target).movedim((-1, -2), (1, 2))
