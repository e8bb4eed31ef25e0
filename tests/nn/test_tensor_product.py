from math import sqrt

import pytest
import torch

from gcomp.lowering.paths import Instruction
from gcomp.nn import FullyConnectedTensorProduct, TensorProduct, TensorProductConv
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import convolve, create_tensor_product, o3, use_float64
from tests.specs import draw_normal

IRREPS = ("3x0e + 2x1o", "0e + 1o", "2x1o + 4x0e + 1e")


def create_module_pair(*irreps, **options):
    with use_float64():
        return FullyConnectedTensorProduct(*irreps, **options), o3.FullyConnectedTensorProduct(
            *irreps, **options
        )


def test_a_fully_connected_product_takes_the_parameters_of_e3nn(backend, device):
    ours, theirs = create_module_pair(*IRREPS)
    ours.load_state_dict(dict(theirs.named_parameters()))
    assert [(*p[:5], p.path_shape) for p in ours.instructions] == [
        (*p[:5], p[6]) for p in theirs.instructions
    ]
    assert_matches(ours.to(device), theirs, [draw_normal(3, 9), draw_normal(3, 4)], 1, device)


WIDE = {
    "y is single": ("9x1o", "1o", "10x1e", "uvw"),
    "y is narrow": ("9x1o", "3x0e", "10x1o", "uvw"),
    "both are wide": ("9x0e", "8x1o", "3x1o", "uvw"),
    "x is narrow": ("2x1o", "9x1o", "8x0e", "uvw"),
    "the output is single": ("9x1o", "9x0e", "1o", "uvw"),
    "x is scalars": ("9x0o", "2x1o", "8x1e", "uvw"),
    "y is scalars": ("2x1o", "9x0e", "8x1o", "uvw"),
    "diagonal": ("9x1o", "9x1o", "10x0e", "uuw"),
    "triangle": ("4x1o", "4x0e", "5x1o", "u<vw"),
}


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "per row"])
@pytest.mark.parametrize("case", WIDE)
def test_wide_paths_match_e3nn(backend, device, case, shared):
    *irreps, mode = WIDE[case]
    arguments = (*irreps, [(0, 0, 0, mode, True)])
    ours, theirs = (
        TensorProduct(*arguments, shared_weights=shared),
        create_tensor_product(*arguments, shared_weights=shared),
    )
    weight = draw_normal(*([] if shared else [2]), ours.weight_numel)
    inputs = [draw_normal(2, ours.irreps_in1.dim), draw_normal(2, ours.irreps_in2.dim), weight]
    assert_matches(ours, theirs, inputs, 1, device)


@pytest.mark.parametrize("on_graph", [False, True], ids=["rows", "graph"])
def test_matrix_products_and_other_paths_share_an_output(on_graph):
    paths = [(0, 1, 0, "uvu", True), (1, 0, 0, "uvw", True), (1, 0, 0, "uvu", False), (1, 1, 2, "uvw", True)]
    arguments = ("9x0e + 9x1o", "0e + 2x1o", "9x1o + 2x2e + 8x0e", paths)
    ours = (TensorProductConv if on_graph else TensorProduct)(*arguments, shared_weights=True)
    theirs, edges = create_tensor_product(*arguments, shared_weights=True), torch.randint(5, (2, 5))
    inputs = [draw_normal(5, 36), draw_normal(5, 7), draw_normal(ours.weight_numel)]
    if on_graph:
        assert_matches(lambda *a: ours(*a, edges), lambda *a: convolve(theirs, *a, edges), inputs, 2)
    else:
        assert_matches(ours, theirs, inputs, 2)


def test_shared_weights_keep_the_kernels_of_a_wide_product_small():
    def blocks(channels):
        irreps = f"{channels}x0e + {channels}x1o"
        program = FullyConnectedTensorProduct(irreps, "0e + 1o", irreps)._executable.program
        return sum(len(node.operation.loops) for node in program.kernels)

    assert blocks(256) == blocks(16)


@pytest.mark.parametrize(
    "batches",
    [[(), (), (1,)], [(2, 1), (3,), (1, 1, 1)], [(1,), (1,), (4,)], [(2, 0), (1,), (2, 1)]],
    ids=str,
)
def test_leading_axes_broadcast(batches):
    ours, theirs = create_module_pair(*IRREPS, shared_weights=False)
    inputs = [draw_normal(*batch, width) for batch, width in zip(batches, (9, 4, ours.weight_numel))]
    assert ours(*inputs).shape == (*torch.broadcast_shapes(*batches), 13)
    if ours(*inputs).numel():
        assert_matches(ours, theirs, inputs)


@pytest.mark.parametrize("shared", [True, False])
def test_weights_split_into_paths_and_join_again(shared):
    ours, theirs = create_module_pair(*IRREPS, shared_weights=shared, internal_weights=False)
    x, y, weight = (
        draw_normal(2, 9),
        draw_normal(2, 4),
        draw_normal(*([] if shared else [2]), ours.weight_numel),
    )
    views = list(ours.weight_views(weight))
    assert all(torch.equal(a, b) for a, b in zip(views, theirs.weight_views(weight), strict=True))
    assert_close(ours(x, y, views), theirs(x, y, weight))


@pytest.mark.parametrize("irreps", ["0e + 1o + 2x0e", "3x0e + 1o"])
def test_repeated_irreps_share_one_normalisation(irreps):
    product = FullyConnectedTensorProduct(irreps, "0e", "0e + 1o")
    assert_close(product(torch.ones(6), torch.ones(1), torch.ones(4)), torch.tensor([sqrt(3), 1, 1, 1]))


def test_a_product_built_in_float32_is_exact_after_double():
    parent = torch.nn.ModuleList([FullyConnectedTensorProduct("1o", "1o", "0e")])
    torch.nn.init.ones_(parent[0].weight)
    x, y = torch.arange(1.0, 7).reshape(2, 3)
    assert parent[0](x, y).item() == pytest.approx(32 / sqrt(3), rel=1e-6)
    assert parent.double()[0](x.double(), y.double()).item() == pytest.approx(32 / sqrt(3), rel=1e-14)
    assert torch.get_default_dtype() == torch.float32


def test_a_given_coupling_replaces_the_clebsch_gordan_tensor():
    coupling, x, y = draw_normal(3, 5, 5), draw_normal(4, 3), draw_normal(4, 5)
    product = TensorProduct("1o", "2e", "2o", [Instruction(0, 0, 0, "uuu", False, 0.5, coupling=coupling)])
    assert_close(product(x, y), 0.5 * torch.einsum("ijk,ni,nj->nk", coupling, x, y))
    with pytest.raises(ValueError, match=r"should have the shape \(3, 5, 3\), got \(3, 5, 5\)"):
        TensorProduct("1o", "2e", "1o", [Instruction(0, 0, 0, "uuu", False, 0.5, coupling=coupling)])


def test_irreps_may_be_lists():
    product = FullyConnectedTensorProduct(
        [(3, (0, 1)), (2, "1o")], ["0e", o3.Irrep("1o")], o3.Irreps(IRREPS[2])
    )
    assert (str(product.irreps_in1), str(product.irreps_in2), str(product.irreps_out)) == IRREPS


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(2, 8), (2, 4), (2, 26)], ValueError, r"x should have the shape \[..., 9\], got \[2, 8\]"),
        ([(2, 9), (), (2, 26)], ValueError, r"y should have the shape \[..., 4\], got \[\]"),
        ([(2, 9), (3, 4), (2, 32)], ValueError, r"axes of x \[2, 9\] and y \[3, 4\] and weight"),
        ([(2, 9), (2, 4)], TypeError, "weight should be a tensor, got NoneType"),
    ],
)
def test_an_invalid_argument_is_reported(shapes, error, message):
    with pytest.raises(error, match=message):
        FullyConnectedTensorProduct(*IRREPS, shared_weights=False)(*(torch.ones(shape) for shape in shapes))
