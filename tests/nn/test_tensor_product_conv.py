import copy
import pickle
from math import prod, sqrt

import pytest
import torch

from gcomp.nn import TensorProductConv
from gcomp.runtime.graph import Graph
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.oracles.e3nn_graph import convolve, create_tensor_product, o3

SMALL = ("3x0e + 2x1o", "0e + 1o", "3x1o + 2x0e", [(0, 1, 0, "uvu", True), (1, 1, 1, "uvu", True)])
ONE_EDGE = torch.zeros(2, 1, dtype=torch.int64)


def draw_inputs(conv, edges=5, nodes=4, dtype=torch.float64):
    weight = (conv.weight_numel,) if conv.shared_weights else (edges, conv.weight_numel)
    shapes = [(nodes, conv.irreps_in1.dim), (edges, conv.irreps_in2.dim), weight]
    return [torch.randn(shape, dtype=dtype) for shape in shapes], torch.randint(nodes, (2, edges))


def assert_matches_e3nn(arguments, device="cpu", dtype=torch.float64, order=2, **options):
    conv, product = TensorProductConv(*arguments, **options), create_tensor_product(*arguments, **options)
    assert conv.weight_numel == product.weight_numel
    inputs, edges = draw_inputs(conv, dtype=dtype)
    assert_matches(
        lambda *inputs: conv(*inputs, edges.to(device)),
        lambda *inputs: convolve(product, *inputs, edges),
        inputs,
        order,
        device,
    )


# The multiplicities of x, y and the output.
MODES = {
    "uvw": (3, 2, 4),
    "uvu": (5, 2, 5),
    "uvv": (2, 3, 3),
    "uuw": (3, 3, 2),
    "uuu": (3, 3, 3),
    "uvuv": (3, 2, 6),
    "uvu<v": (3, 3, 3),
    "u<vw": (3, 3, 2),
}


@pytest.mark.parametrize("mode", MODES)
def test_each_connection_mode_matches_e3nn(backend, device, mode):
    irreps = [f"{n}x{irrep}" for n, irrep in zip(MODES[mode], ("1o", "0e", "1o"))]
    assert_matches_e3nn([*irreps, [(0, 0, 0, mode, True)]], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_layer_matches_e3nn(backend, device, dtype):
    assert_matches_e3nn(SMALL, device, dtype)


def test_every_path_of_a_large_layer_has_the_right_gradients():
    x, y = o3.Irreps("128x0e + 64x1o + 32x2e + 32x3o"), o3.Irreps.spherical_harmonics(3)
    paths = [(i, j, ir) for i, a in enumerate(x) for j, b in enumerate(y) for ir in a.ir * b.ir if ir in y]
    out = o3.Irreps([(x[i].mul, ir) for i, _, ir in paths])
    arguments = (x, y, out, [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)])
    conv, product = TensorProductConv(*arguments), create_tensor_product(*arguments)
    assert (len(paths), conv.weight_numel, conv.irreps_out.dim) == (23, 1312, 5472)
    inputs, edges = draw_inputs(conv)
    for part in out.slices():
        assert_matches(
            lambda *inputs, part=part: conv(*inputs, edges)[:, part],
            lambda *inputs, part=part: convolve(product, *inputs, edges)[:, part],
            inputs,
        )


def test_high_degrees_work():
    assert_matches_e3nn(("2x4e", "8e", "2x12e", [(0, 0, 0, "uvu", True)]), order=1)


def test_empty_summands_and_zero_path_weights_add_nothing(backend, device):
    paths = [
        (0, 0, 0, "uvw", True),
        (1, 0, 1, "uvu", True, 0.0),
        (1, 0, 0, "uvw", True),
        (0, 0, 2, "uvu", True),
    ]
    arguments = ("0x1o + 2x1o", "0e", "3x1o + 2x1o + 0x1o", paths)
    assert_matches_e3nn(arguments, device, order=1, path_normalization="path")


@pytest.mark.parametrize("irreps", ["0e + 1o + 2x0e", "3x0e + 1o"])
def test_repeated_irreps_share_one_normalisation(backend, device, irreps):
    paths = [(i, 0, ir.l, "uvw", True) for i, (_, ir) in enumerate(o3.Irreps(irreps))]
    conv = TensorProductConv(irreps, "0e", "0e + 1o", paths)
    out = conv(*(torch.ones(1, n, device=device) for n in (6, 1, 4)), ONE_EDGE.to(device))
    assert_close(out, torch.tensor([[sqrt(3), 1, 1, 1]]))


def test_a_module_serves_both_dtypes_at_full_precision(backend, device):
    conv = TensorProductConv("1o", "1o", "0e", [(0, 0, 0, "uuu", False)])
    for dtype in (torch.float32, torch.float64, torch.float32):
        x, y = torch.arange(1, 7, dtype=dtype, device=device).reshape(2, 1, 3)
        out = torch.nn.Sequential(conv).to(dtype)[0](x, y, None, ONE_EDGE.to(device))
        assert out.dtype == dtype
        assert out.item() == pytest.approx(32 / sqrt(3), rel=1e-14 if dtype == torch.float64 else 1e-6)


def test_instructions_of_a_built_product_keep_their_coefficients():
    product = create_tensor_product(*SMALL, irrep_normalization="norm")
    conv = TensorProductConv(product.irreps_in1, product.irreps_in2, product.irreps_out, product.instructions)
    inputs, edges = draw_inputs(conv)
    assert_close(conv(*inputs, edges), convolve(product, *inputs, edges))
    assert conv.weight_numel == sum(prod(path.path_shape) for path in product.instructions)


def test_internal_weights_are_the_only_state():
    conv = TensorProductConv(*SMALL, internal_weights=True).double()
    (x, y, _), edges = draw_inputs(conv)
    (schema_key,) = TensorProductConv(*SMALL).state_dict()
    assert list(conv.state_dict()) == ["weight", schema_key]
    assert_close(
        conv(x, y, None, edges),
        convolve(create_tensor_product(*SMALL, shared_weights=True), x, y, conv.weight, edges),
    )


def test_there_may_be_more_senders_than_receivers(backend, device):
    conv, product = TensorProductConv(*SMALL), create_tensor_product(*SMALL)
    inputs, edges = draw_inputs(conv)
    edges[1] %= 2
    graph = Graph(edges.int(), 4, 3).to(device)
    assert_matches(lambda *a: conv(*a, graph), lambda *a: convolve(product, *a, edges, 3), inputs, 1, device)


def test_no_edges_give_zeros_for_every_node_and_gradient():
    conv = TensorProductConv(*SMALL)
    inputs, edges = draw_inputs(conv, edges=0)
    out = conv(*(tensor.requires_grad_() for tensor in inputs), edges)
    out.sum().backward()
    assert out.shape == (4, 11) and not out.any()
    assert all(torch.equal(tensor.grad, torch.zeros_like(tensor)) for tensor in inputs)


def test_no_paths_give_zeros(backend, device):
    conv = TensorProductConv(*SMALL[:3], [])
    inputs, edges = draw_inputs(conv)
    rounds = compute_derivatives(
        lambda x, y: conv(x, y, None, edges.to(device)), [t.to(device) for t in inputs[:2]], 1
    )
    assert rounds[0][0].shape == (4, 11) and not any(tensor.any() for tensors in rounds for tensor in tensors)


def test_every_message_into_one_node_counts(backend, device):
    conv = TensorProductConv("0e", "0e", "0e", [(0, 0, 0, "uvu", True)])
    ones = torch.ones(120, 1, device=device)
    assert conv(ones[:1], ones, ones, ONE_EDGE.expand(2, 120).to(device)).item() == 120


def test_many_unsorted_edges_give_the_same_bits_each_time():
    conv = TensorProductConv(*SMALL)
    inputs, edges = draw_inputs(conv, edges=10_000, dtype=torch.float32)
    edges[1] = 2
    first, *others = (compute_derivatives(lambda *a: conv(*a, edges), inputs, 1) for _ in range(20))
    for other in others:
        assert all(torch.equal(a, b) for a, b in zip([*first[0], *first[1]], [*other[0], *other[1]]))


def test_modules_copy_and_pickle():
    conv = TensorProductConv(*SMALL)
    inputs, edges = draw_inputs(conv)
    for other in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(other(*inputs, edges), conv(*inputs, edges))


@pytest.mark.parametrize(
    "prepare", [lambda edges: edges, lambda edges: Graph(edges, 4)], ids=["tensor", "Graph"]
)
def test_a_full_graph_compile_matches_eager_mode(prepare):
    torch.compiler.reset()
    conv = TensorProductConv(*SMALL)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for count in (37, 20, 1, 0):
        inputs, edges = draw_inputs(conv, edges=count)
        graph = prepare(edges)
        assert_matches(lambda *a, g=graph: compiled(*a, g), lambda *a, g=graph: conv(*a, g), inputs)


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda x: x[:, 1:], ValueError, r"x should have the shape \[nodes, 9\], got \[4, 8\]"),
        (0, lambda x: x.long(), TypeError, "x should hold floating-point numbers, got torch.int64"),
        (1, lambda y: y.float(), TypeError, "y should be torch.float64, as x is; got torch.float32"),
        (1, lambda y: y.to("meta"), ValueError, "y should be on cpu, as x is; got meta"),
        (2, lambda w: w[1:], ValueError, r"weight should have the shape \[5, 5\], got \[4, 5\]"),
        (2, lambda w: None, TypeError, "weight should be a tensor, got NoneType"),
        (3, lambda e: e[:, 1:], ValueError, "edge_index should have 5 edges.*got 4"),
        (3, lambda e: e * 0 + 4, IndexError, r"edge_index\[0\] holds 4"),
        (3, lambda e: Graph(e, 6), ValueError, "edge_index should have 4 nodes.*got 6"),
        (3, lambda e: Graph(e, 4).to("meta"), ValueError, "edge_index should be on cpu"),
    ],
)
def test_an_invalid_argument_is_reported(position, change, error, message):
    conv = TensorProductConv(*SMALL)
    inputs, edges = draw_inputs(conv)
    arguments = [*inputs, edges]
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=message):
        conv(*arguments)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ((1, 1, 0, "uvw", True), {}, "holds 0e, 1e, 2e, and no 1o"),
        ((0, 2, 0, "uvu", True), {}, "i_in2 should be at least 0 and below 2"),
        ((0, 0, 1, "uvu", True), {}, "cannot connect the multiplicities"),
        ((0, 1, 0, "uuu", True), {}, "cannot connect the multiplicities"),
        ((0, 1, 0, "uv", True), {}, "should be one of uvw"),
        ((0, 1, 0, "uvw", False), {}, "without weights"),
        ((0, 1, 0, "uvu"), {}, "an instruction is"),
        ((0, 1, 0, "uvu", True, -1), {}, "0 or more"),
        ((0, 1, 0, "uvu", True), {"path_normalization": "mean"}, "element, path, none; got 'mean'"),
        ((0, 1, 0, "uvu", True), {"in1_var": [1]}, "in1_var should hold 2 variances"),
    ],
)
def test_an_invalid_instruction_is_reported(path, options, message):
    with pytest.raises(ValueError, match=message):
        TensorProductConv(*SMALL[:3], [path], **options)
