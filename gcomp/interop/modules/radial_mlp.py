"""Translates a radial network of `torch.nn` layers: `Linear`, `LayerNorm` and `SiLU` in turn, then `Linear`.

Its input is a basis on the edges, concatenated with an embedding of each sender and one of each receiver.
The first layer multiplies those embeddings once a node.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from gcomp.algebra.expression import ONE, Expr, MatmulAccess, StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.interop.adapter import UnsupportedError, get_class_path, require_class
from gcomp.interop.modules.compiled import RECEIVERS, SENDERS
from gcomp.interop.modules.e3nn import read_activation
from gcomp.interop.modules.radial import ComputedWeight, DenseLayer
from gcomp.interop.modules.translator import Translator
from gcomp.lowering.operations import create_op
from gcomp.nn.activations import Activation
from gcomp.program.ir import Value

# From a linear layer to its `[out, in]` weight and its bias
ParameterGetter = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


def translate_radial_mlp(
    translator: Translator,
    layers: Sequence[Any],
    get_parameters: ParameterGetter,
    basis: Value,
    embeddings: tuple[Value, Value],
) -> tuple[Value, DenseLayer]:
    """Return the last hidden layer followed by a column of ones, and the last layer, whose bias is the last
    row of its matrix. `embeddings` are on the nodes."""
    *hidden_layers, last = layers
    if not hidden_layers or len(hidden_layers) % 3:
        raise UnsupportedError("its radial network does not repeat Linear, LayerNorm and SiLU")
    inputs = [basis, *embeddings]
    for linear, norm, activation in zip(*(hidden_layers[n::3] for n in range(3))):
        require_class(norm, get_class_path(nn.LayerNorm))
        centered = _translate_centered_linear(translator, partial(get_parameters, linear), inputs)
        inputs = [_translate_norm(translator, norm, read_activation(activation), centered)]
    width = int(inputs[0].shape[1])
    copy = make_loop(width, [(StridedAccess(1, 0), read(StridedAccess(0, 0)))])
    padding = create_op(
        "append_one", [width], width + 1, [copy, make_loop(1, [(StridedAccess(1, width, 0), ONE)])]
    )
    matrix = ComputedWeight(_stack_parameters, partial(get_parameters, last))
    return translator.apply(padding, *inputs), DenseLayer(matrix, 1.0, read_activation(None))


def _stack_parameters(get_parameters: Any) -> torch.Tensor:
    weight, bias = get_parameters()
    return torch.cat([weight.T, bias[None]])


def _center_parameters(get_parameters: Any) -> torch.Tensor:
    matrix = _stack_parameters(get_parameters)
    return matrix - matrix.mean(1, keepdim=True)


def _translate_centered_linear(translator: Translator, get_parameters: Any, inputs: list[Value]) -> Value:
    """The mean of each output row is linear in the parameters, so it is subtracted from those."""
    owner, depths = ComputedWeight(_center_parameters, get_parameters), [int(x.shape[1]) for x in inputs]
    row_count, width = owner.weight.shape
    matrix, spec = translator.add_weight(owner), OperandSpec(row_count * width, "shared")

    def multiply(x: Value, first_row: int, depth: int) -> Value:
        product = read(MatmulAccess(0, 0, depth, 1, first_row * width, width))
        op = create_op("linear", [depth, spec], width, [make_loop(width, [(StridedAccess(2, 0), product)])])
        return translator.apply(op, x, matrix, name="linear")

    y, *node_terms = map(multiply, inputs, accumulate(depths, initial=0), depths)
    if node_terms:
        indices = translator.get_index(SENDERS), translator.get_index(RECEIVERS)
        context = translator.apply(lower_pair_sum(width), *node_terms, indices=indices, name="context")
        y = translator.map_columns("add", Expr.__add__, y, context)
    bias = read(StridedAccess(0, (row_count - 1) * width))
    copy = make_loop(width, [(StridedAccess(1, 0), bias)])
    op = create_op("bias", [spec], OperandSpec(width, "shared"), [copy])
    return translator.map_columns("bias", Expr.__add__, y, translator.apply(op, matrix))


def lower_pair_sum(width: int) -> RowwiseOp:
    """`out[edge] = first[sender] + second[receiver]`."""
    loop = make_loop(width, [(StridedAccess(2, 0), read(StridedAccess(0, 0)) + read(StridedAccess(1, 0)))])
    return create_op("pair_sum", [OperandSpec(width, 0), OperandSpec(width, 1)], width, [loop])


def _translate_norm(translator: Translator, norm: Any, activation: Activation, x: Value) -> Value:
    """`x` is centered."""
    width, value = int(x.shape[1]), read(StridedAccess(0, 0))
    loop = make_loop(width, [(StridedAccess(1, 0, 0), value * value)])
    squares = translator.apply(create_op("square_sum", [width], 1, [loop]), x, name="squares")

    def normalize(x: Expr, square_sum: Expr, weight: Expr, bias: Expr) -> Expr:
        return activation(x / apply("sqrt", square_sum / width + norm.eps) * weight + bias)

    parameters = translator.add_weight(norm), translator.add_weight(norm, "bias")
    return translator.map_columns("layer_norm", normalize, x, squares, *parameters)
