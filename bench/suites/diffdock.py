"""DiffDock's convolution: every `uvw` path, with weights for each edge."""

from collections.abc import Iterator

import torch
from e3nn import o3

import gcomp
from bench.inputs import create_system, randn
from bench.measure import Case, Settings
from bench.suites.modules import generate_pass_cases

_FEATURES, _HARMONICS = "48x0e+10x1o+10x1e+48x0o", "0e+1o+2e"


def generate_cases(settings: Settings) -> Iterator[Case]:
    product = o3.FullyConnectedTensorProduct(_FEATURES, _HARMONICS, _FEATURES, shared_weights=False)
    product.to(settings.device, settings.dtype)
    conv = gcomp.nn.TensorProductConv(_FEATURES, _HARMONICS, _FEATURES, product.instructions)
    for count in (100, 3000) if settings.device.type == "cuda" else (21, 216):
        system = create_system(count, 5.0, settings)
        edges = system.edge_index

        def ours(x, y, weight, edges=edges):
            return conv(x, y, weight, edges)

        def theirs(x, y, weight, edges=edges):
            return torch.zeros_like(x).index_add_(
                0, edges[1], product(x.index_select(0, edges[0]), y, weight)
            )

        shapes = [
            (system.count, conv.irreps_in1.dim),
            (edges.shape[1], 9),
            (edges.shape[1], conv.weight_numel),
        ]
        inputs = [randn(settings, *shape).requires_grad_() for shape in shapes]
        yield from generate_pass_cases(
            "TensorProductConv", f"DiffDock, {system}", ours, theirs, inputs, settings
        )
