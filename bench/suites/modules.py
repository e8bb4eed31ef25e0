"""The modules of `gcomp.nn` that work on rows, beside e3nn's."""

from collections.abc import Callable, Iterator, Sequence

import e3nn.nn
import torch
import torch.nn.functional as F
from e3nn import o3

import gcomp
from bench.inputs import list_compile_modes, randn
from bench.measure import Case, Settings, Work
from bench.products import PRODUCTS
from bench.reference_models import copy_weights, list_weights

_HIDDEN, _WIDE, _HARMONICS = "32x0e+32x1o+32x2e", "128x0e+128x1o+128x2e", "0e+1o+2e"

# The class, a name for the shape, and the arguments.
_MODULES = [
    ("Linear", "32 channels", (_HIDDEN, _HIDDEN), {}),
    ("Linear", "128 channels", (_WIDE, _WIDE), {}),
    ("Linear", "256 scalars", ("256x0e", "256x0e"), {"biases": True}),
    ("FullyConnectedTensorProduct", "32 channels and harmonics", (_HIDDEN, _HARMONICS, _HIDDEN), {}),
    ("FullyConnectedTensorProduct", "128 channels and 4 species", (_WIDE, "4x0e", _WIDE), {}),
    ("FullyConnectedTensorProduct", "32 channels and 89 species", (_HIDDEN, "89x0e", _HIDDEN), {}),
    ("FullyConnectedTensorProduct", "16 channels squared", ("16x0e+16x1o",) * 3, {}),
    ("TensorProduct", PRODUCTS[-1].name, PRODUCTS[-1].arguments(), {"shared_weights": False}),
    ("SphericalHarmonics", "to degree 3", ([0, 1, 2, 3], True, "component"), {}),
    ("Gate", "32 channels", ("32x0e", [F.silu], "64x0e", [torch.sigmoid], "32x1o+32x2e"), {}),
]


def generate_pass_cases(
    work: str,
    shape: str,
    ours: Callable,
    theirs: Callable,
    inputs: Sequence[torch.Tensor],
    settings: Settings,
) -> Iterator[Case]:
    """The forward pass, and then with the gradients of the inputs and of any parameters."""
    peers, grad_output = list_compile_modes("e3nn", theirs, settings), torch.randn_like(theirs(*inputs))

    def forward(function: Callable, _: Callable) -> Work:
        return torch.no_grad()(lambda: [function(*inputs)])

    def backward(function: Callable, owner: Callable) -> Work:
        leaves = [*inputs, *(list_weights(owner) if isinstance(owner, torch.nn.Module) else [])]
        return lambda: torch.autograd.grad(function(*inputs), leaves, grad_output)

    for title, step in (("forward", forward), ("with backward", backward)):
        steps = {name: step(peer, theirs) for name, peer in peers.items()}
        yield Case(f"{work}, {title}", shape, step(ours, ours), steps)


def list_input_widths(module: torch.nn.Module) -> list[int]:
    if not isinstance(module, o3.TensorProduct):
        return [module.irreps_in.dim]
    return [module.irreps_in1.dim, module.irreps_in2.dim] + [module.weight_numel] * (
        not module.shared_weights
    )


def generate_cases(settings: Settings) -> Iterator[Case]:
    for class_name, name, arguments, options in _MODULES:
        ours, theirs = (
            getattr(package, class_name)(*arguments, **options).to(settings.device, settings.dtype)
            for package in (gcomp.nn, e3nn.nn if class_name == "Gate" else o3)
        )
        copy_weights(ours, theirs)
        for rows in (100, 50_000) if settings.device.type == "cuda" else (20, 2000):
            inputs = [randn(settings, rows, width).requires_grad_() for width in list_input_widths(theirs)]
            yield from generate_pass_cases(class_name, f"{name}, {rows} rows", ours, theirs, inputs, settings)
