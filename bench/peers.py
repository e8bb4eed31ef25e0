"""Other libraries' gather, tensor product and sum. Each is made from an e3nn product and a graph."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from math import gcd

import numpy as np
import torch
from e3nn import o3

from bench.inputs import Atoms, list_compile_modes
from bench.measure import Settings
from bench.reference_models.points import Convolution, multiply_and_sum

# From (x, y, weight, edge_index). A library that prepares the graph does so beforehand, and is not timed.
Convolve = Callable[..., torch.Tensor]


def list_paths(product: o3.TensorProduct) -> list[tuple]:
    return [tuple(instruction)[:5] for instruction in product.instructions]


def _create_luna(product: o3.TensorProduct, system: Atoms) -> Convolve:
    from LunaEquivariance import TensorProductConv

    irreps = map(str, (product.irreps_in1, product.irreps_in2, product.irreps_out))
    options = {"internal_weights": False, "shared_weights": False, "dtype": system.vectors.dtype}
    conv = TensorProductConv(*irreps, list_paths(product), **options).cuda()
    graph = conv.create_graph(*system.edge_index, system.count)
    return lambda x, y, weight, _: conv(x, y, weight, graph=graph)


def _create_open_equivariance(deterministic: bool, product: o3.TensorProduct, system: Atoms) -> Convolve:
    import openequivariance as oeq

    irreps = (oeq.Irreps(str(each)) for each in (product.irreps_in1, product.irreps_in2, product.irreps_out))
    dtype = np.float64 if system.vectors.dtype == torch.float64 else np.float32
    problem = oeq.TPProblem(
        *irreps,
        list_paths(product),
        shared_weights=False,
        internal_weights=False,
        irrep_dtype=dtype,
        weight_dtype=dtype,
    )
    conv = oeq.TensorProductConv(problem, deterministic=deterministic)
    senders, receivers = system.edge_index
    by_sender = torch.argsort(senders, stable=True) if deterministic else None
    return lambda x, y, weight, _: conv(x, y, weight, receivers, senders, by_sender)


def _create_cu_equivariance(
    product: o3.TensorProduct, system: Atoms, converts_layout: bool = True
) -> Convolve:
    """Its fast kernel needs segments of one width, so the channels are cut to their common divisor."""
    import cuequivariance as cue
    import cuequivariance_torch as cuet

    width = gcd(*(channels for channels, _ in product.irreps_in1))
    form = cue.SegmentedTensorProduct.from_subscripts("u,u,,u")

    def add_segments(operand: int, irreps: o3.Irreps, shape: tuple[int, ...]) -> list[list[list[int]]]:
        """By summand, component and piece."""
        return [
            [
                [form.add_segment(operand, shape) for _ in range(channels // (shape or (1,))[0])]
                for _ in range(ir.dim)
            ]
            for channels, ir in irreps
        ]

    xs, ys = add_segments(1, product.irreps_in1, (width,)), add_segments(2, product.irreps_in2, ())
    outs = add_segments(3, product.irreps_out, (width,))
    for path in product.instructions:
        x, y, out = xs[path.i_in1], ys[path.i_in2], outs[path.i_out]
        coupling = path.path_weight * o3.wigner_3j(
            *(len(parts) // 2 for parts in (x, y, out)), dtype=torch.float64
        )
        for piece in range(len(x[0])):
            weight = form.add_segment(0, (width,))
            for i, j, k in (coupling.abs() > 1e-12).nonzero().tolist():
                form.add_path(weight, x[i][piece], y[j][0], out[k][piece], c=coupling[i, j, k].item())

    device, method = system.vectors.device, "uniform_1d" if system.vectors.is_cuda else "naive"
    polynomial = cue.SegmentedPolynomial.eval_last_operand(form)
    conv = cuet.SegmentedPolynomial(polynomial, method=method).to(device)
    to_ir_mul, to_mul_ir = (
        cuet.TransposeIrrepsLayout(cue.Irreps("O3", str(irreps)), source=source, target=target, device=device)
        for irreps, source, target in (
            (product.irreps_in1, cue.mul_ir, cue.ir_mul),
            (product.irreps_out, cue.ir_mul, cue.mul_ir),
        )
    )

    def convolve(x, y, weight, edge_index):
        gather, scatter = {1: edge_index[0]}, {0: edge_index[1]}
        if not converts_layout:
            return conv([weight, x, y], gather, {0: x}, scatter)[0]
        return to_mul_ir(conv([weight, to_ir_mul(x), y], gather, {0: x}, scatter)[0])

    return convolve


_FACTORIES: dict[str, Callable[..., Convolve]] = {
    "lunaequivariance": _create_luna,
    "openequivariance": partial(_create_open_equivariance, True),
    "openequivariance-atomic": partial(_create_open_equivariance, False),
    "cuequivariance": _create_cu_equivariance,
}


def create_e3nn_convolutions(product: o3.TensorProduct, settings: Settings) -> dict[str, Convolve]:
    """The gather stays eager: on several threads, Inductor's code for its gradient corrupts memory."""

    def prepend_gather(reduce: Callable) -> Convolve:
        return lambda x, y, weight, edges: reduce(x.index_select(0, edges[0]), y, weight, edges[1], len(x))

    modes = list_compile_modes("e3nn", partial(multiply_and_sum, product), settings)
    return {name: prepend_gather(rest) for name, rest in modes.items()}


def replace_convolutions(
    reference: torch.nn.Module, library: str, system: Atoms, **options: bool
) -> torch.nn.Module:
    """A copy of an e3nn model whose convolutions run in `library`."""
    model = deepcopy(reference)
    for module in model.modules():
        if isinstance(module, Convolution) and library != "e3nn":
            module.convolve = _FACTORIES[library](module.product, system, **options)
    return model
