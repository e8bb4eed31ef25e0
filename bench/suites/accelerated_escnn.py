"""A training step of escnn's networks after `gcomp.accelerate`, beside the same networks before it."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import gcomp
from bench.accelerated import is_installed
from bench.inputs import randn
from bench.measure import Case, Settings, Work

# The group, and the fields of each layer
_CLASSIFIERS = [
    ("C(8)", (24, 48, 48, 96, 96, 64)),
    ("D(8)", (12, 24, 24, 48, 48, 32)),
    ("SO2", (16, 32, 32, 64, 64, 64)),
    ("C(8)", (6, 10, 10, 14, 20, 12)),
    ("D(8)", (4, 6, 6, 11, 11, 9)),
    ("SO2", (8, 12, 12, 20, 20, 24)),
]
_BATCH_SIZE = 16
# A ReLU input or a maximum that rounds to the other side changes a few gradients completely.
_TOLERANCE = 2e-2


def _create_case(work: str, shape: str, host: torch.nn.Module, settings: Settings) -> Case:
    images = randn(settings, _BATCH_SIZE, 1, 29, 29)
    labels = torch.randint(10, (_BATCH_SIZE,), device=settings.device)

    def step(model: torch.nn.Module) -> Work:
        weights = [weight for weight in model.parameters() if weight.requires_grad]

        def run() -> list[torch.Tensor]:
            logits = model(images)
            return [logits, torch.autograd.grad(F.cross_entropy(logits, labels), weights)[0]]

        return run

    ours = gcomp.accelerate(copy.deepcopy(host.to(settings.device)))
    shape = f"{shape}, {_BATCH_SIZE}x29x29"
    return Case(f"{work}, training step", shape, step(ours), {"escnn": step(host)}, _TOLERANCE)


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("escnn"):
        return

    from bench.reference_models import escnn_networks as networks

    for group, widths in _CLASSIFIERS:
        is_fourier = group == "SO2"
        host = (
            networks.create_fourier_classifier(widths)
            if is_fourier
            else networks.create_classifier(group, widths)
        )
        yield _create_case(f"{group} classifier", f"fields {list(widths)}", host, settings)
    yield _create_case("Wide ResNet", "D(8) to D(1)", networks.create_wide_resnet(), settings)
