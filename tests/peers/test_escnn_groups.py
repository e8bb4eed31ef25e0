"""Against escnn beyond the square grid: the cubic groups, and finite groups with no lattice.

There the two libraries order elements and choose bases differently, so each test first finds the isomorphism.
"""

from itertools import product

import numpy as np
import pytest
import torch

from gcomp.symbolic.groups import lattice_group
from tests.oracles.compare import assert_close
from tests.peers.fitting import fit_weights, run
from tests.specs import create_model, format_spec, load_package

nn = pytest.importorskip("escnn.nn")
gspaces = pytest.importorskip("escnn.gspaces")
groups = pytest.importorskip("escnn.group")
pytestmark = pytest.mark.slow

CUBIC = {"p432": gspaces.octaOnR3, "pm3m": gspaces.fullOctaOnR3}
FINITE = {
    "C(5)": lambda: groups.cyclic_group(5),
    "C(8)": lambda: groups.cyclic_group(8),
    "D(3)": lambda: groups.dihedral_group(3),
    "D(8)": lambda: groups.dihedral_group(8),
    "S(4)": groups.octa_group,
    "permutations([1, 2, 3, 4, 0], [1, 2, 0, 3, 4])": groups.ico_group,
}
# escnn's x runs along the last axis, and its y and z against the axes before.
AXES = np.diag([1, -1, -1])[::-1]


def list_matrices(group, text):
    """Of each element, on the channels of one pixel or row."""
    on_grid = group in CUBIC
    port = create_model(group, f"x: {'grid of ' * on_grid}{text}", "x").inputs["x"]
    units = torch.eye(port.width, dtype=torch.float64).view(port.width, port.width, *[1, 1, 1] * on_grid)
    return np.stack([port.act(element, units).flatten(1).T.numpy() for element in port.elements])


def list_cubic_elements(group, space):
    """escnn's element for each of ours: the one that moves the grid alike."""
    moves = {
        element: AXES @ space.basespace_action(element) @ AXES.T for element in space.fibergroup.elements
    }
    return [
        next(element for element, move in moves.items() if np.allclose(move, ours, atol=1e-6))
        for ours in lattice_group(group).elements
    ]


def find_isomorphic_elements(group, theirs):
    """Each of these groups has two generators at most. Their images are found by trying."""
    table = list_matrices(group, "regular").argmax(1)
    elements = list(theirs.elements)
    their_table = [[elements.index(a @ b) for b in elements] for a in elements]

    def extended(generators, images, other_table, identity):
        found, queue = {0: identity}, [0]
        for element in queue:
            for generator, image in zip(generators, images):
                ours, other = table[generator][element], other_table[image][found[element]]
                queue += [ours] * (ours not in found)
                if found.setdefault(ours, other) != other:
                    return {}
        return found if len(set(found.values())) == len(table) else {}

    pairs = list(product(range(len(table)), repeat=2))
    generators = next(pair for pair in pairs if extended(pair, pair, table, 0))
    identity = elements.index(theirs.identity)
    images = next(filter(None, (extended(generators, pair, their_table, identity) for pair in pairs)))
    return [elements[images[number]] for number in range(len(table))]


def find_matching_type(space, elements, group, text):
    """escnn's type with the same characters, and the orthogonal matrix from our channels to its."""
    host, fields, blocks = space.fibergroup, [], []
    for name in text.split(" + "):
        ours = list_matrices(group, name)
        field = next(
            kind
            for kind in (*host.irreps(), host.regular_representation)
            if kind.size == ours.shape[1]
            and np.allclose(
                [kind.character(e) for e in elements], np.trace(ours, axis1=1, axis2=2), atol=1e-6
            )
        )
        seed = np.random.default_rng(0).normal(size=ours.shape[1:])
        left, _, right = np.linalg.svd(sum(field(e) @ seed @ m.T for e, m in zip(elements, ours)))
        fields.append(field)
        blocks.append(torch.from_numpy(left @ right))
    return nn.FieldType(space, fields), torch.block_diag(*blocks)


def assert_is_one_of_ours(peer, built, source_basis, target_basis, shape):
    def theirs(x):
        result = run(peer, torch.einsum("ij,bj...->bi...", source_basis, x).float())
        return torch.einsum("ij,bi...->bj...", target_basis, result.double())

    if peer.bias is not None:
        torch.nn.init.normal_(peer.bias)
    fitting, x = torch.randn(2, shape[0], peer.in_type.size, *shape[1:], dtype=torch.float64)
    assert_close(fit_weights(built, fitting, theirs(fitting))(x).float(), theirs(x).float())


@pytest.mark.parametrize(
    ("group", "source", "target", "ours", "theirs", "options"),
    [
        ("p432", "trivial", "regular + regular", "conv", "R3Conv", {"padding": 1}),
        ("p432", "regular", "regular", "conv", "R3Conv", {"stride": 2, "padding": 1}),
        ("p432", "vector + irrep(2)", "trivial + vector", "conv", "R3Conv", {"dilation": 2, "padding": 2}),
        ("p432", "vector", "regular", "conv_transpose", "R3ConvTransposed", {"stride": 2}),
        ("pm3m", "trivial + vector", "regular", "conv", "R3Conv", {"padding": 1}),
        ("pm3m", "regular", "vector + irrep(1)", "conv", "R3Conv", {}),
    ],
)
def test_each_of_escnns_cubic_convolutions_is_one_of_ours(group, source, target, ours, theirs, options):
    space = CUBIC[group]()
    elements = list_cubic_elements(group, space)
    (before, into), (after, out_of) = (
        find_matching_type(space, elements, group, t) for t in (source, target)
    )
    arguments = "".join(f", {name}={value}" for name, value in options.items())
    built = create_model(group, f"x: grid of {source}", f"{ours}(x, {target}, 3{arguments})")
    assert_is_one_of_ours(getattr(nn, theirs)(before, after, 3, **options), built, into, out_of, (8, 5, 5, 5))


@pytest.mark.parametrize(
    ("result", "peer"),
    [
        ("group_pool(x, max)", lambda type: nn.GroupPooling(type)),
        ("pool(x, max, 2)", lambda type: nn.PointwiseMaxPool3D(type, 2)),
        ("pool(x, mean, 2)", lambda type: nn.PointwiseAvgPool3D(type, 2)),
        ("upsample(x, 2, linear)", lambda type: nn.R3Upsampling(type, 2)),
        ("batch_norm(x)", lambda type: nn.InnerBatchNorm(type)),
        ("elu(x)", lambda type: nn.ELU(type)),
    ],
)
def test_the_other_cubic_layers_match(result, peer):
    """They treat the components of a regular field alike, so the order of those does not matter."""
    space, x = gspaces.octaOnR3(), torch.randn(2, 48, 4, 2, 4)
    built = load_package(format_spec("p432", "x: grid of 2 * regular", result)).M()
    assert_close(built(x), run(peer(nn.FieldType(space, 2 * [space.regular_repr])), x))


@pytest.mark.parametrize("group", FINITE)
@pytest.mark.parametrize(
    ("source", "target"),
    [("regular", "regular + trivial"), ("irrep(1) + irrep(2) + trivial", "regular + irrep(2)")],
)
def test_linear_layers_span_the_same_maps_as_escnns(group, source, target):
    space = gspaces.no_base_space(FINITE[group]())
    elements = find_isomorphic_elements(group, space.fibergroup)
    (before, into), (after, out_of) = (
        find_matching_type(space, elements, group, t) for t in (source, target)
    )
    peer, built = (
        nn.Linear(before, after),
        create_model(group, f"x: {source}", f"linear(x, {target}, bias=true)"),
    )
    assert sum(w.numel() for w in built.parameters()) == sum(w.numel() for w in peer.parameters())
    assert_is_one_of_ours(peer, built, into, out_of, (64,))


@pytest.mark.parametrize(("group", "order"), [("C(5)", 5), ("D(3)", 6)])
@pytest.mark.parametrize(
    ("result", "peer"),
    [("group_pool(x, max)", lambda type: nn.GroupPooling(type)), ("relu(x)", lambda type: nn.ReLU(type))],
)
def test_the_other_layers_without_a_lattice_match(group, order, result, peer):
    space, x = gspaces.no_base_space(FINITE[group]()), torch.randn(7, 3 * order)
    built = load_package(format_spec(group, "x: 3 * regular", result)).M()
    assert_close(built(x), run(peer(nn.FieldType(space, 3 * [space.regular_repr])), x))
