"""`linear` on regular fields beside a dense layer of the same width, which has its expanded matrix."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import gcomp
from bench.inputs import randn
from bench.measure import Case, Settings, Work

# The group, the source and target fields, and the rows
_LAYERS = [
    ("p4m", 96, 384, 1024),
    ("p4m", 384, 96, 1024),
    ("p4m", 96, 384, 1),
    ("p4m", 50, 70, 300),
    ("p4m", 3, 3, 8192),
    ("p4", 100, 200, 512),
    ("p6m", 32, 64, 512),
    ("C(8)", 64, 64, 512),
    ("p432", 20, 30, 512),
]


def _convolve_rows(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """On some processors oneDNN multiplies twice as fast as the BLAS library."""
    # On one thread, torch calls it for a 1x1 kernel only if the batch has at least 16 images.
    batch_size = next((n for n in range(16, len(x)) if len(x) % n == 0), 1)
    grid = x.view(batch_size, -1, 1, x.shape[1]).permute(0, 3, 1, 2)
    return F.conv2d(grid, matrix[:, :, None, None]).permute(0, 2, 3, 1).flatten(0, 2)


def generate_cases(settings: Settings) -> Iterator[Case]:
    for layer in _LAYERS:
        yield from _generate_layer_cases(settings, *layer)


def _generate_layer_cases(
    settings: Settings, group: str, source: int, target: int, row_count: int
) -> Iterator[Case]:
    spec = f"group {group}\nmodel Layer(x: {source} * regular) {{ return linear(x, {target} * regular) }}"
    model = gcomp.loads(spec).Layer().to(settings.device, settings.dtype)
    x = randn(settings, row_count, model.inputs["x"].width).requires_grad_()
    matrix = model(torch.eye(x.shape[1]).to(x)).detach().T.contiguous().requires_grad_()
    grad_output = randn(settings, row_count, len(matrix))

    def forward(function: Callable[[], torch.Tensor], weight: torch.Tensor) -> Work:
        return torch.no_grad()(lambda: [function()])

    def backward(function: Callable[[], torch.Tensor], weight: torch.Tensor) -> Work:
        return lambda: torch.autograd.grad(function(), [x, weight], grad_output)[:1]

    dense = {"dense": lambda: F.linear(x, matrix), "dense, oneDNN": lambda: _convolve_rows(x, matrix)}
    shape = f"{matrix.shape[1]} to {len(matrix)} channels, {row_count} rows"
    for kind, step in (("forward", forward), ("with backward", backward)):
        peers = {name: step(function, matrix) for name, function in dense.items()}
        yield Case(f"{group} linear, {kind}", shape, step(lambda: model(x), *model.parameters()), peers)
