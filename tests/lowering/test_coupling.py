from math import sqrt

import pytest
import torch

from gcomp.algebra.expression import walk
from gcomp.algebra.rowwise import varies_by_lane
from gcomp.lowering.coupling import list_point_conv_paths, lower_point_conv
from gcomp.runtime.graph import Graph
from gcomp.runtime.ops import define
from gcomp.symbolic.o3 import parse_irreps
from tests.lowering.execution import to_ir_mul, to_mul_ir
from tests.oracles.compare import assert_matches
from tests.oracles.e3nn_graph import convolve, create_tensor_product, o3


def run_point_conv(types, graph, x, y, radial, weight):
    op = define(lower_point_conv(*types, radial.shape[1]))
    inputs = (to_ir_mul(x, types[0]), to_ir_mul(y, types[1]), radial, weight.flatten())
    out = op(
        *inputs, *graph.senders, *graph.receivers, [graph.num_edges, graph.num_nodes, graph.num_receivers]
    )
    return to_mul_ir(out, list_point_conv_paths(*types)[0])


def test_the_output_is_sorted_and_merged():
    output, paths = list_point_conv_paths(*map(parse_irreps, ("4x1o + 2x0e", "0e + 1o", "1e + 1o + 0e + 3o")))
    assert str(output) == "6x0e + 6x1o + 4x1e"
    assert paths == [(0, 0, 1, 0), (0, 1, 0, 0), (0, 1, 2, 0), (1, 0, 0, 4), (1, 1, 1, 4)]


@pytest.mark.parametrize(
    ("irreps", "dtype"),
    [
        (("5x0e + 3x1o", "0e + 1o + 2e", "0e + 1o + 2e"), torch.float32),
        (("1o + 2x0e", "2x1o", "0e + 1o + 1e"), torch.float64),
    ],
)
def test_point_conv_matches_e3nn(backend, device, irreps, dtype):
    x, y, keep = map(o3.Irreps, irreps)
    paths = [(i, j, ir) for i, a in enumerate(x) for j, b in enumerate(y) for ir in a.ir * b.ir if ir in keep]
    order = sorted(range(len(paths)), key=lambda n: (paths[n][2].l, paths[n][2].p))
    out = o3.Irreps([(x[paths[n][0]].mul, paths[n][2]) for n in order])
    product = create_tensor_product(
        x, y, out, [(i, j, order.index(n), "uvu", True) for n, (i, j, _) in enumerate(paths)]
    )
    shapes = [(y[j].mul, x[i].mul) for i, j, _ in paths]
    edges = torch.tensor([[0, 3, 1, 3, 2], [2, 0, 2, 0, 2]])

    def oracle(x, y, radial, weight):
        parts = (radial @ weight / sqrt(3)).split([v * u for v, u in shapes], dim=1)
        weights = torch.cat([part.unflatten(1, shape).mT.flatten(1) for part, shape in zip(parts, shapes)], 1)
        return convolve(product, x, y, weights, edges, 3)

    types, graph = list(map(parse_irreps, irreps)), Graph(edges, 4, 3).to(device)
    sizes = [(4, x.dim), (5, y.dim), (5, 3), (3, product.weight_numel)]
    inputs = [torch.randn(size, dtype=dtype) for size in sizes]
    assert_matches(lambda *inputs: run_point_conv(types, graph, *inputs), oracle, inputs, 2, device)


def test_coefficients_stay_outside_the_channel_loop():
    (loop,) = lower_point_conv(*map(parse_irreps, ("32x2e", "3o", "3o")), 8).loops
    varying = set()
    for expr in walk(write.value for write in loop.writes):
        if varying.intersection(expr.args) or (expr.op == "read" and varies_by_lane(expr.data)):
            varying.add(expr)
    assert sum(expr.op == "product" for expr in varying) <= 5 + 5 * 7
    assert all(set(expr.data) == {1} for expr in varying if expr.op == "sum")
