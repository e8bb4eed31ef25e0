import copy

import pytest
import torch

import gcomp
from gcomp.interop import load_escnn_weights

gspaces, nn = pytest.importorskip("escnn.gspaces"), pytest.importorskip("escnn.nn")
group = pytest.importorskip("escnn.group")

C4, C8, SO2 = gspaces.rot2dOnR2(4), gspaces.rot2dOnR2(8), gspaces.rot2dOnR2(-1)


class Classifier(torch.nn.Module):
    """Its modules are registered in another order than they are called."""

    def __init__(self):
        super().__init__()
        self.image, hidden = C8.type(C8.trivial_repr), C8.type(*2 * [C8.regular_repr])
        self.head = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.SiLU(), torch.nn.Linear(5, 3))
        self.last, self.middle = nn.R2Conv(hidden, hidden, 3), nn.R2Conv(hidden, hidden, 3)
        self.first = nn.SequentialModule(
            nn.R2Conv(self.image, hidden, 5, 1), nn.InnerBatchNorm(hidden, eps=0.01)
        )
        self.activation, self.pool = nn.ReLU(hidden), nn.GroupPooling(hidden)

    def forward(self, x):
        h = self.last(self.activation(self.middle(self.activation(self.first(self.image(x))))))
        return self.head(self.pool(h).tensor.mean((2, 3)))


CLASSIFIER = """
group steerable(C(8))
model M(x: grid of trivial) {
    h = x |> conv(2 * regular, 5, padding=1) |> batch_norm |> relu |> conv(2 * regular, 3) |> relu
    h = h |> conv(2 * regular, 3) |> group_pool(max) |> global_pool(mean)
    return h |> mlp(5, bias=true) |> linear(3 * trivial, bias=true)
}
"""


def create_restricted_network():
    space = gspaces.flipRot2dOnR2(4)
    hidden = space.type(*2 * [space.regular_repr])
    restriction = nn.RestrictionModule(hidden, (0, 1))
    coarse = (disentangle := nn.DisentangleModule(restriction.out_type)).out_type
    return nn.SequentialModule(
        nn.R2Conv(space.type(space.trivial_repr, space.irrep(1, 1)), hidden, 3),
        nn.R2ConvTransposed(hidden, hidden, 3, stride=2, groups=2),
        *(
            restriction,
            disentangle,
            nn.ELU(coarse),
            nn.R2Conv(coarse, coarse.gspace.type(coarse.gspace.regular_repr), 1),
        ),
    )


def create_fourier_network():
    activation = nn.FourierELU(SO2, 2, SO2.fibergroup.bl_irreps(2), N=12)
    hidden, image = activation.in_type, SO2.type(SO2.trivial_repr)
    last = nn.R2Conv(hidden, SO2.type(SO2.irrep(1)), 3)
    return nn.SequentialModule(nn.R2Conv(image, hidden, 5), nn.IIDBatchNorm2d(hidden), activation, last)


def create_row_network():
    space = gspaces.no_base_space(group.dihedral_group(5))
    source, hidden = space.type(space.irrep(1, 1), space.trivial_repr), space.type(*2 * [space.regular_repr])
    return nn.SequentialModule(
        nn.Linear(source, hidden), nn.ReLU(hidden), nn.Linear(hidden, space.type(space.irrep(1, 2)))
    )


def create_voxel_network(space, *representations):
    scalars, hidden = space.type(space.trivial_repr), space.type(*representations)
    activation = nn.ReLU(hidden) if space.fibergroup.order() > 0 else nn.IdentityModule(hidden)
    return nn.SequentialModule(nn.R3Conv(scalars, hidden, 3), activation, nn.R3Conv(hidden, scalars, 3))


SIGNAL = "2 * (trivial + frequency(1) + frequency(2))"
# The host, and the group, the argument and the result of a spec
NETWORKS = {
    "p4m": (
        create_restricted_network,
        "p4m",
        "grid[5, 5] of trivial + frequency(1)",
        "x |> conv(2 * regular, 3) |> conv_transpose(2 * regular, 3, 2, groups=2) "
        "|> restrict(pm) |> elu |> linear(regular, bias=true)",
    ),
    "SO(2)": (
        create_fourier_network,
        "steerable(SO2)",
        "grid[9, 9] of trivial",
        f"x |> conv({SIGNAL}, 5) |> batch_norm |> fourier_activation(elu, samples=12) "
        "|> conv(frequency(1), 3)",
    ),
    "rows": (
        create_row_network,
        "D(5)",
        "frequency(1) + trivial",
        "x |> linear(2 * regular, bias=true) |> relu |> linear(frequency(2))",
    ),
    "octahedral": (
        lambda: create_voxel_network(space := gspaces.octaOnR3(), space.regular_repr),
        "p432",
        "grid[5, 5, 5] of trivial",
        "x |> conv(regular, 3) |> relu |> conv(trivial, 3)",
    ),
    "SO(3)": (
        lambda: create_voxel_network(space := gspaces.rot3dOnR3(), space.irrep(1), space.irrep(2)),
        "steerable(SO3)",
        "grid[5, 5, 5] of 0e",
        "x |> conv(1e + 2e, 3) |> conv(0e, 3)",
    ),
}


def run_host(host, x):
    return host(host.in_type(x)).tensor if isinstance(host, nn.SequentialModule) else host(x)


def train_briefly(host, x):
    optimizer = torch.optim.Adam(host.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (run_host(host, x) - 1).square().mean().backward()
        optimizer.step()
    return host


def assert_close(actual, expected):
    assert actual.shape == expected.shape and (actual - expected).norm() <= 2e-5 * expected.norm()


def test_a_classifier_agrees_in_evaluation_and_in_training():
    x = torch.randn(3, 1, 11, 10)
    host = train_briefly(Classifier(), x)
    model = load_escnn_weights(
        gcomp.loads(CLASSIFIER.replace("batch_norm", "batch_norm(eps=0.01)")).M(), host
    )
    assert host.training and model.training
    assert_close(model(x), host(x))
    assert_close(model.eval()(x), host.eval()(x))


@pytest.mark.parametrize(
    "name", [*list(NETWORKS)[:3], *(pytest.param(x, marks=pytest.mark.slow) for x in list(NETWORKS)[3:])]
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_network_agrees_after_loading(name, verify):
    create, group_name, argument, result = NETWORKS[name]
    model = gcomp.loads(f"group {group_name}\nmodel M(x: {argument}) {{ return {result} }}").M().eval()
    port = model.inputs["x"]
    x = torch.randn(3, port.width, *(port.shapes[0] if port.shapes else ()))
    host = train_briefly(create(), x).eval()
    assert_close(load_escnn_weights(model, host, verify=verify)(x), run_host(host, x))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "5, padding=1",
            "3, padding=1",
            r"conv_1: .* first.0 \(R2Conv\): the layer has kernel_size \[3, 3\]",
        ),
        ("5, padding=1", "5, padding=1, sigma=0.3", "lacks some of its filters"),
        ("5, padding=1", "5, padding=1, bias=false", "write `bias=true`"),
        ("2 * regular, 5", "3 * regular, 5", "`3 \\* regular` has 24 channels, and the module has 16"),
        ("2 * regular, 5", "16 * trivial, 5", "has no fields for `16 \\* trivial`"),
        ("C(8)", "D(8)", "does not contain D"),
        ("|> batch_norm", "", r"no layer for the module first.1 \(InnerBatchNorm\)"),
        ("batch_norm", "batch_norm |> batch_norm", "batch_norm_2: all of its kind are used"),
        ("batch_norm", "batch_norm(affine=false)", "affine=false"),
        ("batch_norm", "layer_norm", "layer_norm_1 has weights"),
        ("group_pool(max)", "group_pool(mean)", "all weights fit, but the results differ"),
    ],
)
def test_a_mismatch_is_named_and_loads_nothing(old, new, message):
    host, model = (
        train_briefly(Classifier(), torch.randn(3, 1, 9, 9)),
        gcomp.loads(CLASSIFIER.replace(old, new)).M(),
    )
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_escnn_weights(model, host, torch.randn(2, 1, 9, 9))
    assert all(map(torch.equal, state.values(), model.state_dict().values()))


def test_the_arguments_are_checked():
    model = gcomp.loads(CLASSIFIER).M()
    with pytest.raises(TypeError, match="spec_model should be the model of a spec, got Classifier"):
        load_escnn_weights(Classifier(), model)
    with pytest.raises(ValueError, match=r"failed on a tensor of shape \[2, 3\]"):
        load_escnn_weights(model, Classifier(), torch.zeros(2, 3))
