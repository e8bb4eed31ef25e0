"""Moves the weights of a trained escnn network into the model of a spec."""

from typing import Any

from torch import Tensor, nn

from gcomp.interop.acceleration import require_module


def load_escnn_weights[Model: nn.Module](
    spec_model: Model, escnn_model: nn.Module, example: Tensor | None = None, *, verify: bool = True
) -> Model:
    """Give `spec_model` the weights with which it computes what `escnn_model` does, and return it.

    Each layer with weights takes those of the first unused module that it can reproduce. With `verify`, the
    modules are in the order of their calls on `example`, by default a random input, and both models must then
    agree on it. Without it they are in the order of `escnn_model.modules()`. A mismatch raises `ValueError`,
    and changes neither model.
    """
    # Here, so that importing gcomp needs no escnn.
    from gcomp.interop.adapters.escnn.loading import compute_state

    require_module(escnn_model)
    state: Any = compute_state(spec_model, escnn_model, example, verify)
    spec_model.load_state_dict(state, strict=False)
    return spec_model
