"""Against escnn, in the environment of escnn-requirements.txt. Its filters have float32 precision."""

import pytest
import torch

from tests.oracles.compare import assert_close
from tests.peers.fitting import fit_weights, run
from tests.specs import create_model, format_spec, load_package

nn = pytest.importorskip("escnn.nn")
gspaces = pytest.importorskip("escnn.gspaces")
pytestmark = pytest.mark.slow

SPACES = {
    "p2": lambda: gspaces.rot2dOnR2(2),
    "p4": lambda: gspaces.rot2dOnR2(4),
    "pmm": lambda: gspaces.flipRot2dOnR2(2),
    "p4m": lambda: gspaces.flipRot2dOnR2(4),
}
SUMS = "trivial + regular + vector"


def create_field_type(group, text):
    space = SPACES[group]()
    kinds = {"trivial": space.trivial_repr, "regular": space.regular_repr}
    if group in ("p4", "p4m"):
        kinds["vector"] = space.irrep(1) if group == "p4" else space.irrep(1, 1)
    return nn.FieldType(space, [kinds[name] for name in text.split(" + ")])


@pytest.mark.parametrize(
    ("group", "text"), [("p2", "regular"), ("pmm", "regular + regular"), ("p4", SUMS), ("p4m", SUMS)]
)
def test_elements_and_channels_have_escnns_order(group, text):
    type = create_field_type(group, text)
    port, x = create_model(group, f"x: grid of {text}", "x").inputs["x"], torch.randn(2, type.size, 5, 5)
    assert len(port.elements) == type.fibergroup.order()
    for number, element in enumerate(type.fibergroup.elements):
        assert_close(port.act(number, x), type.transform(x, element))


@pytest.mark.parametrize("group", ["p4", "p4m"])
@pytest.mark.parametrize(
    ("source", "target", "ours", "theirs", "options"),
    [
        ("trivial", "regular + regular", "conv", "R2Conv", {"padding": 1}),
        ("regular + regular", "regular", "conv", "R2Conv", {"stride": 2, "padding": 1}),
        ("regular + regular", "regular + regular", "conv", "R2Conv", {"groups": 2}),
        (SUMS, "vector + trivial", "conv", "R2Conv", {"dilation": 2, "padding": 1}),
        ("regular", "vector + regular", "conv_transpose", "R2ConvTransposed", {"stride": 2}),
    ],
)
def test_each_of_escnns_convolutions_is_one_of_ours(group, source, target, ours, theirs, options):
    """The weights are fitted on one input, and the results compared on another."""
    peer = getattr(nn, theirs)(
        create_field_type(group, source), create_field_type(group, target), 3, **options
    )
    torch.nn.init.normal_(peer.bias)
    arguments = ", ".join(f"{name}={value}" for name, value in options.items())
    built = create_model(group, f"x: grid of {source}", f"{ours}(x, {target}, 3, {arguments})")
    fitting, x = torch.randn(2, 4, peer.in_type.size, 7, 7)
    assert_close(fit_weights(built, fitting, run(peer, fitting))(x.double()).float(), run(peer, x))


@pytest.mark.parametrize(
    ("result", "peer"),
    [
        ("group_pool(x, max)", lambda type: nn.GroupPooling(type)),
        ("pool(x, max, 2)", lambda type: nn.PointwiseMaxPool(type, 2)),
        ("pool(x, mean, 4, 2, 1)", lambda type: nn.PointwiseAvgPool(type, 4, 2, 1)),
        ("upsample(x, 2, linear)", lambda type: nn.R2Upsampling(type, 2)),
        ("batch_norm(x)", lambda type: nn.InnerBatchNorm(type)),
        ("restrict(x, p4)", lambda type: nn.RestrictionModule(type, (None, 4))),
    ],
)
def test_the_other_layers_match(result, peer):
    built, x = (
        load_package(format_spec("p4m", "x: grid of 2 * regular", result)).M(),
        torch.randn(3, 16, 6, 4),
    )
    assert_close(built(x), run(peer(create_field_type("p4m", "regular + regular")), x))
