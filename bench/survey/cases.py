"""Builds the timed cases from a subject's name and a seed."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from bench.hosts import use_default_dtype
from bench.measure import Case, Work
from bench.reference_models import list_weights
from bench.reference_models.lattice import freeze
from bench.survey import (
    arithmetic_layers,
    examples,
    frame_layers,
    grid_layers,
    modules,
    row_layers,
    vision_layers,
)
from bench.survey.subjects import Draw, Maker, Subject
from gcomp.runtime.samples import SampleSizes

MAKERS = (
    grid_layers.MAKERS
    | row_layers.MAKERS
    | arithmetic_layers.MAKERS
    | frame_layers.MAKERS
    | vision_layers.MAKERS
    | examples.MAKERS
    | modules.MAKERS
)

# In float32 a deep model amplifies rounding, and a batch norm of a few rows does so most.
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-7}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def draw_subject(name: str, make: Maker, seed: int, dtype: torch.dtype) -> Subject:
    """The shapes depend on the name and the seed alone."""
    torch.manual_seed(seed)
    with use_default_dtype(dtype), torch.no_grad():
        subject = make(Draw(f"{seed} {name}"))
        for source, target in zip(list_weights(subject.ours), list_weights(subject.peer), strict=True):
            target.copy_(source.view_as(target))
    return subject


def create_case(subject: Subject, size: SampleSizes, dtype: torch.dtype, trains: bool) -> Case:
    """gcomp gets a channels-last grid. The peer is tried in both memory formats."""
    for model in (subject.ours, subject.peer):
        _reset_statistics(model)
    with use_default_dtype(dtype), torch.no_grad():
        arguments = subject.arguments(size)
        result = subject.ours.eval()(*arguments)
    channels_last = _CHANNELS_LAST.get(arguments[0].dim())
    grad_output = torch.randn_like(result) if trains else None
    peers = {
        "peer": _create_work(
            subject, deepcopy(subject.peer) if channels_last else subject.peer, arguments, grad_output, None
        )
    }
    if channels_last:
        peers["peer, channels last"] = _create_work(
            subject, deepcopy(subject.peer), arguments, grad_output, channels_last
        )
    byte_count = sum(x.nbytes for x in [*arguments, result] if torch.is_tensor(x)) * (2 if trains else 1)
    ours = _create_work(
        subject,
        deepcopy(subject.ours) if channels_last else subject.ours,
        arguments,
        grad_output,
        channels_last,
    )
    return Case(
        "training" if trains else "inference",
        subject.shape,
        ours,
        peers,
        _TOLERANCE[dtype],
        min_bytes=byte_count,
    )


def _reset_statistics(model: nn.Module) -> None:
    """The two sides are trained for different numbers of steps."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.fill_(name.endswith("var"))


def _create_work(
    subject: Subject,
    model: nn.Module,
    arguments: Sequence[Any],
    grad_output: torch.Tensor | None,
    layout: torch.memory_format | None,
) -> Work:
    """Inference if `grad_output` is None, else a training step."""

    def convert_layout(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        return x.clone(memory_format=layout if layout and x.dim() > 2 else torch.contiguous_format)

    inputs = list(map(convert_layout, arguments))
    model.train(grad_output is not None)
    if grad_output is None:
        freeze(model, layout or torch.contiguous_format)
        return torch.no_grad()(lambda: [model(*inputs)])
    features = [
        x.requires_grad_()
        for x in inputs
        if not subject.is_model and torch.is_tensor(x) and x.is_floating_point()
    ]
    leaves, grad_output = features + list_weights(model), convert_layout(grad_output)

    def step() -> list[torch.Tensor]:
        result = model(*inputs)
        torch.autograd.grad(result, leaves, grad_output)
        return [result]

    return step
