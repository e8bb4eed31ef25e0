"""A point convolution alone, and the block of the radial network's last layer and the convolution."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import torch
from e3nn import o3
from torch import nn

import gcomp
from bench import peers
from bench.gpu_jobs.catalog import is_gcomp
from bench.gpu_jobs.workloads import Check, Workload
from bench.inputs import Atoms, create_system, randn
from bench.measure import Settings, Work
from bench.products import PRODUCTS, Product
from bench.reference_models import copy_weights, list_weights, points

_CUTOFF = 6.0
_BLOCK_SPEC = """
group {group}
model Block(x: nodes of {features}, y: edges of {harmonics}, hidden: edges of {hidden_width}x0e, g: graph) {{
    return point_conv(x, y, hidden, g, keep={harmonics})
}}
"""


def create_workloads(name: str, library: str, settings: Settings) -> Iterator[Check | Workload]:
    (product,) = (product for product in PRODUCTS if product.name.lower().replace(" ", "-") == name)
    harmonics = o3.Irreps(product.harmonics)
    reference = points.Convolution(
        o3.Irreps(product.features), harmonics.lmax, product.radial[-1:], harmonics, None, harmonics[1].ir.p
    )
    bind = partial(_bind_peer, reference, library)
    if is_gcomp(library):
        bind = partial(_bind_gcomp, *_create_gcomp_modules(product, reference, settings))
    oracle = deepcopy(reference).to(settings.device, torch.float64)
    reference.to(settings.device)
    on_gpu = settings.device.type == "cuda"

    system = create_system(64 if on_gpu else 21, _CUTOFF, settings)
    inputs = _create_inputs(reference, system, settings)
    actual = _create_calls(*bind(system), inputs)
    expected = _create_calls(*_bind_peer(oracle, "e3nn", system), [tensor.double() for tensor in inputs])
    yield from (Check(name, actual[name], expected[name], 1e-5) for name in actual)

    system = create_system(3000 if on_gpu else 21, _CUTOFF, settings)
    if library == "cuequivariance":  # Its best setting; the layout of random inputs does not matter.
        bind = partial(bind, converts_layout=False)
    calls = _create_calls(*bind(system), _create_inputs(reference, system, settings))
    yield from (Workload(name, str(system), call) for name, call in calls.items())


def _create_gcomp_modules(
    product: Product, reference: points.Convolution, settings: Settings
) -> tuple[nn.Module, nn.Module]:
    spec = _BLOCK_SPEC.format(
        group="O3" if "o" in product.harmonics else "SO3",
        features=product.features,
        harmonics=product.harmonics,
        hidden_width=product.radial[-1],
    )
    block, tensor_product = gcomp.loads(spec).Block(), reference.product
    copy_weights(block, reference)
    irreps = tensor_product.irreps_in1, tensor_product.irreps_in2, tensor_product.irreps_out
    return gcomp.nn.TensorProductConv(*irreps, peers.list_paths(tensor_product)), block.to(settings.device)


def _bind_gcomp(
    convolution: nn.Module, block: nn.Module, system: Atoms
) -> tuple[Callable, nn.Module, object]:
    return convolution, block, gcomp.Graph(system.edge_index, system.count)


def _bind_peer(
    reference: points.Convolution, library: str, system: Atoms, **options: bool
) -> tuple[Callable, nn.Module, object]:
    block = peers.replace_convolutions(reference, library, system, **options)
    return block.convolve, block, system.edge_index


def _create_inputs(reference: points.Convolution, system: Atoms, settings: Settings) -> list[torch.Tensor]:
    """x, y, the edge weights, the radial network's hidden layer, and the output's gradient."""
    product, edge_count = reference.product, system.edge_index.shape[1]
    shapes = [
        (system.count, product.irreps_in1.dim),
        (edge_count, product.irreps_in2.dim),
        (edge_count, product.weight_numel),
        (edge_count, reference.radial.hs[0]),
        (system.count, product.irreps_out.dim),
    ]
    return [randn(settings, *shape).requires_grad_() for shape in shapes]


def _create_calls(
    convolve: Callable, block: nn.Module, graph: object, inputs: list[torch.Tensor]
) -> dict[str, Work]:
    x, y, weight, hidden, grad_output = inputs
    differentiate = torch.autograd.grad

    def run_double_backward() -> tuple[torch.Tensor, ...]:
        block_inputs = (x, y, hidden)
        gradients = differentiate(block(x, y, hidden, graph), block_inputs, grad_output, create_graph=True)
        tangents = [tensor.detach() for tensor in block_inputs]
        return differentiate(gradients, (x, hidden, *list_weights(block), grad_output), tangents)

    return {
        "conv forward": torch.no_grad()(lambda: [convolve(x, y, weight, graph)]),
        "conv with backward": lambda: differentiate(
            convolve(x, y, weight, graph), (x, y, weight), grad_output
        ),
        "block forward": torch.no_grad()(lambda: [block(x, y, hidden, graph)]),
        "block forces": lambda: differentiate(block(x, y, hidden, graph), (x, y, hidden), grad_output),
        "block double backward": run_double_backward,
    }
