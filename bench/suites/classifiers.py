"""A training step of the image classifiers in `examples/`, beside the same networks, expanded, in torch."""

from collections.abc import Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

import gcomp
from bench.inputs import EXAMPLES, list_compile_modes, randn
from bench.measure import Case, Settings, Work
from bench.reference_models import copy_weights, lattice


def _create_case(spec: str, name: str, shape: tuple[int, ...], settings: Settings) -> Case:
    ours, reference = getattr(gcomp.load(EXAMPLES / spec), name)(), getattr(lattice, name)()
    copy_weights(ours, reference)
    ours, reference = (model.to(settings.device, settings.dtype) for model in (ours, reference))
    images, labels = randn(settings, *shape), torch.randint(10, shape[:1], device=settings.device)

    def step(model: nn.Module, layout: torch.memory_format = torch.contiguous_format) -> Work:
        batch = images.clone(memory_format=layout)

        def run() -> list[torch.Tensor]:
            logits = model(batch)
            model.zero_grad()
            F.cross_entropy(logits, labels).backward()
            return [logits]

        return run

    layouts = {"torch": torch.contiguous_format, "torch, channels last": torch.channels_last}
    peers = {
        mode: step(model, layout)
        for label, layout in layouts.items()
        for mode, model in list_compile_modes(label, deepcopy(reference), settings).items()
    }
    return Case(f"{spec}, training step", "x".join(map(str, shape)), step(ours), peers)


def generate_cases(settings: Settings) -> Iterator[Case]:
    yield _create_case("p4cnn.geq", "P4CNN", (64, 1, 28, 28), settings)
    yield _create_case("resnet_p4m.geq", "ResNet", (16, 3, 32, 32), settings)
