"""A training step of steerable specs, beside the same networks in escnn."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import nn

import gcomp
from bench.accelerated import is_installed
from bench.inputs import EXAMPLES, randn
from bench.measure import Case, Settings, Work

# Group, fields of each layer, batch size. The first row of each group has the channels of the example.
CLASSIFIERS = [
    ("C(8)", (24, 48, 48, 96, 96, 64), 16),
    ("D(8)", (12, 24, 24, 48, 48, 32), 16),
    ("SO2", (16, 32, 32, 64, 64, 64), 16),
    ("C(8)", (7, 11, 13, 19, 27, 21), 24),
    ("D(8)", (5, 7, 9, 11, 14, 10), 24),
    ("SO2", (6, 10, 13, 18, 22, 30), 24),
]

_FOURIER_SPEC = """
group steerable(SO2)
const widths = {widths}
feature Signal = trivial + frequency(1) + frequency(2) + frequency(3)
block Layer(x, fields, kernel, padding) {{
    h = x |> conv(fields * Signal, kernel, padding=padding, bias=false) |> batch_norm
    return fourier_activation(h, elu, samples=16)
}}
model Classifier(image: grid[29, 29] of trivial) {{
    h = image |> disk_mask |> Layer(widths[0], 7, 1) |> Layer(widths[1], 5, 2) |> blur_pool(stride=2)
    h = h |> Layer(widths[2], 5, 2) |> Layer(widths[3], 5, 2) |> blur_pool(stride=2)
    h = h |> Layer(widths[4], 5, 2) |> conv(widths[5] * trivial, 5, padding=1, bias=false)
    return h |> global_pool(mean) |> mlp(64, bias=true) |> linear(10 * trivial, bias=true)
}}
"""


def create_classifier(group: str, widths: Sequence[int]) -> nn.Module:
    """`examples/steerable_c8.geq` with another group and other widths. SO2 has Fourier activations."""
    if group == "SO2":
        return gcomp.loads(_FOURIER_SPEC.format(widths=list(widths))).Classifier()
    text, remaining = (EXAMPLES / "steerable_c8.geq").read_text().replace("C(8)", group), iter(widths)
    return gcomp.loads(re.sub(r"(?<=Layer\()\d+", lambda _: str(next(remaining)), text)).Classifier()


def _create_case(
    work: str, shape: str, ours: nn.Module, reference: nn.Module, batch_size: int, settings: Settings
) -> Case:
    gcomp.interop.load_escnn_weights(ours, reference)
    images = randn(settings, batch_size, 1, 29, 29)
    labels = torch.randint(10, (batch_size,), device=settings.device)

    def step(model: nn.Module, layout: torch.memory_format = torch.contiguous_format) -> Work:
        model.train().to(settings.device, settings.dtype)
        batch = torch.empty_like(images, memory_format=layout).copy_(images)

        def run() -> list[torch.Tensor]:
            logits = model(batch)
            model.zero_grad()
            F.cross_entropy(logits, labels).backward()
            return [logits]

        return run

    peers = {"escnn": step(reference), "escnn, channels last": step(reference, torch.channels_last)}
    # The loader has compared the models in eval mode. In training, the batch norms of the other two networks
    # take their statistics over larger fields in escnn.
    tolerance = 1e-4 if work[0] in "CD" else math.inf
    return Case(f"{work}, training step", f"{shape}, {batch_size}x29x29", step(ours), peers, tolerance)


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("escnn"):
        return
    from bench.reference_models import escnn_networks

    for group, widths, batch_size in CLASSIFIERS:
        if group == "SO2":
            reference = escnn_networks.create_fourier_classifier(widths)
        else:
            reference = escnn_networks.create_classifier(group, widths)
        models = create_classifier(group, widths), reference
        yield _create_case(f"{group} classifier", f"fields {list(widths)}", *models, batch_size, settings)
    resnets = gcomp.load(EXAMPLES / "wide_resnet.geq").WideResNet(), escnn_networks.create_wide_resnet()
    yield _create_case("wide_resnet.geq", "D(8) to D(1)", *resnets, 16, settings)
