"""Functions of sequences. One is described by the leading shape of its rows, and by how many of the last axes
of that shape index tokens."""

from typing import Any

import torch
import torch.nn.functional as F

from gcomp.support.torch_internals import are_transforms_active, is_fake, is_forward_ad_active
from gcomp.symbolic.stencils import IntTuple

# A batch axis and a token axis, for an argument with fewer than two leading dimensions
_UNIT_AXES = (1, 1)


def get_batch_shape(shape: IntTuple, token_axis_count: int) -> IntTuple:
    return shape[:-token_axis_count]


def spread_over_tokens(x: torch.Tensor, shape: IntTuple) -> torch.Tensor:
    """Copy each sequence's row to each of its tokens."""
    return x[:, None].expand(-1, shape[-1], -1).flatten(0, 1).contiguous()


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_sequence: tuple[IntTuple, int],
    key_sequence: tuple[IntTuple, int],
    head_shape: IntTuple,
    scale: float,
) -> torch.Tensor:
    """Each row of the operands and of the result has the layout `head_shape`: `[head, channel]`."""
    query = _split_heads(query, *query_sequence, head_shape)
    key, value = (_split_heads(x, *key_sequence, head_shape) for x in (key, value))
    # torch's fused kernels have neither forward-mode nor second derivatives.
    if is_forward_ad_active() or are_transforms_active() or _may_trace_second_derivative(query, key, value):
        result = _compute_probabilities(query, key, scale) @ value
    else:
        result = F.scaled_dot_product_attention(query, key, value, scale=scale)
        if torch.is_grad_enabled() and result.requires_grad and not torch.compiler.is_compiling():
            result = _DifferentiableGradient.apply(result, query, key, value, scale)
    return result.transpose(1, 2).flatten(2).flatten(0, 1)


def _may_trace_second_derivative(*operands: torch.Tensor) -> bool:
    """Under `make_fx` the fused backward kernel runs even if it is bypassed."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    return any(is_fake(x) and x.requires_grad for x in operands)


def _split_heads(
    x: torch.Tensor, shape: IntTuple, token_axis_count: int, head_shape: IntTuple
) -> torch.Tensor:
    """Return a view of the shape `[batch, head, token, channel]`. `shape` may be empty."""
    tokens = x.reshape(_UNIT_AXES + shape + head_shape).flatten(-2 - token_axis_count, -3)
    return tokens.flatten(0, -4).transpose(1, 2)


def _compute_probabilities(query: torch.Tensor, key: torch.Tensor, scale: float) -> torch.Tensor:
    return (scale * query @ key.mT).softmax(-1)


class _DifferentiableGradient(torch.autograd.Function):
    """The identity on the fused result. Under `create_graph` it bypasses the fused backward kernel."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *arguments: Any) -> torch.Tensor:
        *operands, ctx.scale = arguments
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Any) -> tuple[torch.Tensor | None, ...]:
        if grad_output is None or not torch.is_grad_enabled():
            return grad_output, None, None, None, None
        query, key, value = (x.to(grad_output.dtype) for x in ctx.saved_tensors)
        probabilities = _compute_probabilities(query, key, ctx.scale)
        products = probabilities * (grad_output @ value.mT)
        grad_logits = ctx.scale * (products - probabilities * products.sum(-1, keepdim=True))
        return None, grad_logits @ key, grad_logits.mT @ query, probabilities.mT @ grad_output, None
