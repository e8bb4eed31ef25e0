"""The cases of the lattice suites: a model against its reference model, forward and with backward."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import nn

from bench.inputs import list_compile_modes, randn
from bench.measure import Case, Settings, Work
from bench.reference_models import copy_weights
from bench.reference_models.lattice import freeze

# A ReLU input that rounds to the other side of zero changes a few gradients completely.
_TOLERANCE = 5e-3


def generate_grid_cases(
    work: str, shape: str, ours: nn.Module, reference: nn.Module, size: tuple[int, ...], settings: Settings
) -> Iterator[Case]:
    copy_weights(ours, reference)
    ours, reference = (model.to(settings.device, settings.dtype) for model in (ours, reference))
    image = randn(settings, *size)
    grad_output = torch.randn_like(deepcopy(reference).to("meta")(image.to("meta")), device=settings.device)
    channels_last = torch.channels_last if len(size) == 4 else torch.channels_last_3d

    def forward(model: nn.Module, layout: torch.memory_format) -> Work:
        x = image.contiguous(memory_format=layout)
        freeze(model.eval(), layout)
        return torch.no_grad()(lambda: [model(x)])

    def backward(model: nn.Module, layout: torch.memory_format) -> Work:
        x, gradient = (t.clone(memory_format=layout) for t in (image, grad_output))
        inputs = [x.requires_grad_(), *model.parameters()]
        return lambda: torch.autograd.grad(model(x), inputs, gradient)

    for kind, step in (("forward", forward), ("with backward", backward)):
        peers = {
            mode: step(model, layout)
            for name, layout in {
                "oneDNN": torch.contiguous_format,
                "oneDNN, channels last": channels_last,
            }.items()
            for mode, model in list_compile_modes(name, deepcopy(reference), settings).items()
        }
        yield Case(f"{work}, {kind}", shape, step(deepcopy(ours), channels_last), peers, _TOLERANCE)
