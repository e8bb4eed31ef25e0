import copy

import pytest
import torch

import gcomp

gspaces, nn = pytest.importorskip("escnn.gspaces"), pytest.importorskip("escnn.nn")
group = pytest.importorskip("escnn.group")

pytestmark = pytest.mark.filterwarnings("error:gcomp")
slow = pytest.mark.slow

C4, C8, D4 = gspaces.rot2dOnR2(4), gspaces.rot2dOnR2(8), gspaces.flipRot2dOnR2(4)
SO2, O2 = gspaces.rot2dOnR2(-1), gspaces.flipRot2dOnR2(-1)


def create_regular_type(space, field_count):
    return nn.FieldType(space, field_count * [space.regular_repr])


def create_mixed_type(space):
    """Equal representations are not adjacent."""
    return space.type(space.trivial_repr, space.regular_repr, space.trivial_repr, space.basespace_action)


def create_irrep_type(space, field_count, max_frequency):
    irreps = [space.irrep(*label) for label in space.fibergroup.bl_irreps(max_frequency)]
    return nn.FieldType(space, field_count * irreps)


def create_regular_convolution(space, *arguments, cls=nn.R2Conv, **options):
    return cls(create_regular_type(space, 2), create_regular_type(space, 4), *arguments, **options)


def create_endomorphism(cls, type, *arguments, **options):
    return cls(type, type, *arguments, **options)


def create_quotient_convolution():
    space = gspaces.rot2dOnR2(16)
    return nn.R2Conv(
        space.type(space.quotient_repr(2)), space.type(space.quotient_repr(4), space.irrep(1)), 5
    )


# Each with the group under which it should run
CONVOLUTIONS = {
    "C8": (lambda: create_regular_convolution(C8, 5, padding=2), "C8"),
    "D8, strided": (
        lambda: create_regular_convolution(gspaces.flipRot2dOnR2(8), 3, (1, 2), 2, bias=False),
        "D8",
    ),
    "lifting, even kernel": (
        lambda: nn.R2Conv(D4.type(D4.trivial_repr), create_regular_type(D4, 2), 4),
        "D4",
    ),
    "groups": (lambda: create_regular_convolution(C4, 3, 1, 1, 2, "circular", groups=2), "C4"),
    "depthwise": (lambda: create_endomorphism(nn.R2Conv, create_regular_type(C8, 3), 3, groups=3), "C8"),
    "mixed types": (lambda: create_endomorphism(nn.R2Conv, create_mixed_type(C4), 3), "C4"),
    "transposed": (
        lambda: create_regular_convolution(C8, 3, 1, 1, 2, groups=2, cls=nn.R2ConvTransposed),
        "C8",
    ),
    "C16 quotients": (create_quotient_convolution, "C16"),
    "SO(2)": (lambda: create_endomorphism(nn.R2Conv, create_irrep_type(SO2, 2, 2), 5), "SO(2)"),
    "O(2)": (lambda: create_endomorphism(nn.R2Conv, create_irrep_type(O2, 2, 1), 3), "O(2)"),
    "another axis": (lambda: create_regular_convolution(gspaces.flip2dOnR2(torch.pi / 4), 3), "order 2"),
    "no symmetry": (lambda: create_regular_convolution(gspaces.trivialOnR2(), 3), "C1"),
    "linear": (
        lambda: create_regular_convolution(gspaces.no_base_space(group.dihedral_group(5)), cls=nn.Linear),
        "D5",
    ),
    "linear, SO(2)": (
        lambda: create_endomorphism(
            nn.Linear, create_irrep_type(gspaces.no_base_space(SO2.fibergroup), 2, 2)
        ),
        "SO(2)",
    ),
}
VOXEL_CONVOLUTIONS = {
    "SO(3)": (
        lambda: create_endomorphism(nn.R3Conv, create_irrep_type(gspaces.rot3dOnR3(), 2, 2), 3, (1, 0, 1)),
        "SO(3)",
    ),
    "O(3)": (
        lambda: create_endomorphism(
            nn.R3ConvTransposed, create_irrep_type(gspaces.flipRot3dOnR3(), 1, 1), 3, stride=2
        ),
        "O(3)",
    ),
    "octahedral": (
        lambda: create_endomorphism(nn.R3Conv, create_regular_type(gspaces.octaOnR3(), 1), 3),
        "order 24",
    ),
    "cylindrical": (
        lambda: create_endomorphism(nn.R3Conv, create_irrep_type(gspaces.rot2dOnR3(), 2, 1), 3),
        "order 4",
    ),
}


@pytest.fixture(autouse=True)
def accept_small_matrices(monkeypatch):
    monkeypatch.setattr("gcomp.interop.adapters.escnn.convolution._MIN_MATRIX_ENTRIES", 0)


def assert_close(actual, expected):
    """escnn rounds its bases to float32."""
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    assert (actual - expected).abs().sum() <= 2e-5 * expected.abs().sum() + 1e-6 * expected.numel()


def create_pair(create):
    """The accelerated model gets its weights from a checkpoint."""
    host, model = create(), gcomp.accelerate(create())
    with torch.no_grad():
        for weight in host.parameters():
            weight.add_(0.3 * torch.randn_like(weight) * weight.requires_grad)
    model.load_state_dict(host.state_dict())
    return model, host


def draw_input(host, sides=(7, 8, 5)):
    return torch.randn(3, host.in_type.size, *sides[: host.in_type.gspace.dimensionality], requires_grad=True)


def run_training_and_evaluation(model, x):
    results = []
    for step in range(2):
        torch.manual_seed(step)
        y = model(model.in_type(x + step)).tensor
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        results += [y, *torch.autograd.grad(y.sin().sum(), [x, *weights])]
    with torch.no_grad():
        results.append(model.eval()(model.in_type(x)).tensor)
    return results + list(model.state_dict().values())


def assert_matches_host(create, sides=(7, 8, 5)):
    """Returns the entries of the report. All calls must have run on the kernels."""
    model, host = create_pair(create)
    x = draw_input(host, sides)
    for actual, expected in zip(*(run_training_and_evaluation(m, x) for m in (model, host)), strict=True):
        assert_close(actual, expected)
    host.load_state_dict(model.state_dict(), strict=True)
    report = gcomp.interop.report(model)
    assert not report.left and "the host's code" not in str(report), report
    return report.swapped


@pytest.mark.parametrize("name", [*CONVOLUTIONS, *(pytest.param(x, marks=slow) for x in VOXEL_CONVOLUTIONS)])
def test_a_convolution_matches_in_training_and_after(name):
    create, group_name = (CONVOLUTIONS | VOXEL_CONVOLUTIONS)[name]
    (entry,) = assert_matches_host(create)
    assert entry.remark.endswith(group_name)


def create_regular_layers():
    type = create_regular_type(C8, 3)
    restriction = nn.RestrictionModule(type, 4)
    coarse = (disentangle := nn.DisentangleModule(restriction.out_type)).out_type
    return [
        *(
            nn.InnerBatchNorm(type),
            nn.ReLU(type, inplace=True),
            nn.PointwiseAvgPoolAntialiased(type, 0.66, 2),
        ),
        *(nn.PointwiseDropout(type, 0.2), nn.R2Upsampling(type, 2), nn.IIDBatchNorm2d(type), nn.ELU(type)),
        *(restriction, disentangle, nn.FieldDropout(coarse, 0.2), nn.PointwiseAdaptiveAvgPool(coarse, 3)),
    ]


def create_mixed_permutation_layers():
    type = C4.type(C4.regular_repr, C4.trivial_repr, C4.regular_repr, C4.quotient_repr(2))
    norm = nn.InnerBatchNorm(type, eps=0.1, momentum=None, affine=False)
    return [norm, nn.LeakyReLU(type), nn.PointwiseMaxPool(type, 2), nn.GroupPooling(type)]


def create_fourier_layers():
    band = SO2.fibergroup.bl_irreps(2)
    first = nn.FourierELU(SO2, 3, band, N=12)
    second = nn.FourierPointwise(SO2, 3, band, N=300, function="p_tanh", out_irreps=band[:2])
    norms = nn.IIDBatchNorm2d(first.in_type, momentum=None), nn.GNormBatchNorm(first.in_type)
    return [norms[0], first, norms[1], second, nn.NormPool(second.out_type)]


def create_gated_layers():
    trivial, vector, tensor = (SO2.irrep(k) for k in range(3))
    gated = SO2.type(trivial, trivial, trivial, group.directsum([vector, tensor]), vector, vector)
    vectors, scalars = SO2.type(tensor, vector), SO2.type(trivial)
    branches = [
        (nn.GatedNonLinearity1(gated), "gated"),
        (nn.SequentialModule(nn.NormBatchNorm(vectors), nn.NormNonLinearity(vectors, "n_softplus")), "norm"),
        (nn.PointwiseNonLinearity(scalars, "p_sigmoid"), "scalars"),
    ]
    multiple = nn.MultipleModule(
        scalars + gated + vectors, ["scalars"] + 6 * ["gated"] + 2 * ["norm"], branches
    )
    return [multiple, nn.IIDBatchNorm2d(multiple.out_type, affine=False, track_running_stats=False)]


def create_uniform_gate_layers():
    field = group.directsum([SO2.irrep(k) for k in (0, 0, 1, 2)])
    gate = nn.GatedNonLinearityUniform(SO2.type(field, field))
    return [gate, nn.NormNonLinearity(gate.out_type, "squash", bias=False)]


def create_network(create_layers):
    layers = create_layers()
    space = layers[0].in_type.gspace
    return nn.SequentialModule(
        nn.R2Conv(space.type(*2 * [space.trivial_repr]), layers[0].in_type, 3, bias=False), *layers
    )


@pytest.mark.parametrize(
    "create_layers",
    [
        create_regular_layers,
        create_mixed_permutation_layers,
        create_fourier_layers,
        create_gated_layers,
        create_uniform_gate_layers,
    ],
)
def test_the_layers_between_convolutions_match_and_keep_the_layout(create_layers):
    assert len(assert_matches_host(lambda: create_network(create_layers))) > len(create_layers())


class ResidualBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.in_type = type = create_regular_type(C4, 2)
        self.first, self.second = (create_endomorphism(nn.R2Conv, type, 3, 1) for _ in range(2))
        self.activation = nn.ReLU(type, inplace=True)

    def forward(self, x):
        skip = self.first(x)
        self.activation(skip)
        y = self.second(skip)
        y += x
        return nn.tensor_directsum([self.activation(y + skip), skip])


def test_sums_and_updates_in_place_keep_their_meaning():
    assert_matches_host(ResidualBlock)


def test_a_tensor_is_contiguous_and_its_edits_and_hooks_take_effect():
    results = []
    for block in create_pair(ResidualBlock):
        torch.manual_seed(0)
        h = block.first(block.in_type(draw_input(block)))
        with torch.no_grad():
            assert h.tensor.is_contiguous()
        h.tensor[:, 1] *= 2
        h.tensor.retain_grad()
        (y := block.second(block.activation(h)).tensor).square().sum().backward()
        results.append([y, h.tensor.grad, block.first.weights.grad])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_the_gradient_of_a_tensor_that_is_read_after_its_use_raises():
    block = gcomp.accelerate(ResidualBlock())
    y = block.second(h := block.first(block.in_type(draw_input(block))))
    with pytest.raises(RuntimeError, match="before passing it on"):
        torch.autograd.grad(y.tensor.sum(), h.tensor)


def test_other_modules_run_the_hosts_code_and_are_reported():
    def create_layers():
        type = C4.type(C4.trivial_repr, C4.regular_repr)
        return [nn.GatedNonLinearity1(type, drop_gates=False), nn.ReLU(type)]

    with pytest.warns(UserWarning, match="left 1"):
        model, host = create_pair(lambda: create_network(create_layers))
    x = host.in_type(draw_input(host))
    assert_close(model(x).tensor, host(x).tensor)
    (_, activation), (gate,) = gcomp.interop.report(model)
    assert "drop_gates=False" in gate.remark and "had the host's layout" in activation.remark


def test_accelerating_changes_no_state_and_a_copy_runs_on_kernels():
    host = create_network(create_mixed_permutation_layers)
    model, x = copy.deepcopy(gcomp.accelerate(copy.deepcopy(host))), draw_input(host)
    assert all(map(torch.equal, model.state_dict().values(), host.state_dict().values()))
    assert_close(model(model.in_type(x)).tensor, host(host.in_type(x)).tensor)
    assert "the host's code" not in str(gcomp.interop.report(model))


def create_evaluated_pair(name):
    return [module.eval() for module in create_pair(CONVOLUTIONS[name][0])]


@pytest.mark.parametrize("name", ["groups", "mixed types", "transposed", "linear"])
def test_a_stored_filter_gets_the_dense_gradient_to_second_order(name):
    model, host = create_evaluated_pair(name)
    x, results = draw_input(host), []
    for module in (model, host):
        y, filter = module(module.in_type(x)).tensor.tanh_(), getattr(module, "matrix", None)
        first = torch.autograd.grad(
            y.sum(), [x, module.filter if filter is None else filter], create_graph=True
        )
        results.append([*first, *torch.autograd.grad(first[0].square().sum(), [*module.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
    assert "the host's code" not in str(gcomp.interop.report(model))


@pytest.mark.parametrize("name", ["groups", "mixed types"])
@torch.no_grad()
def test_an_edit_that_breaks_the_symmetry_of_a_stored_filter_takes_effect(name):
    model, host = create_evaluated_pair(name)
    x = host.in_type(draw_input(host))
    assert_close(model(x).tensor, host(x).tensor)
    for module in (model, host):
        module.filter.data[-1, -1, -1, -1] += 1
    assert_close(model(x).tensor, host(x).tensor)
    assert "1 calls ran the host's code, since its stored filter" in str(gcomp.interop.report(model))


@torch.no_grad()
def test_an_edit_that_only_moves_the_entries_of_a_stored_filter_takes_effect():
    model, host = create_evaluated_pair("C8")
    x = host.in_type(draw_input(host))
    assert_close(model(x).tensor, host(x).tensor)
    for module in (model, host):
        module.filter.data.copy_(module.filter.roll(8, 1))
    assert_close(model(x).tensor, host(x).tensor)
    assert "the host's code" not in str(gcomp.interop.report(model))


def test_a_small_linear_is_left_without_a_warning(monkeypatch):
    monkeypatch.undo()
    model = torch.nn.ModuleList([CONVOLUTIONS["linear"][0](), CONVOLUTIONS["C8"][0]()])
    (entry,) = gcomp.interop.report(gcomp.accelerate(model)).left
    assert "its matrix has 800 entries" in entry.remark


def test_float64_empty_batches_and_torch_compile():
    model, host = (block.double() for block in create_pair(ResidualBlock))
    x = draw_input(host).double()
    expected = host(host.in_type(x)).tensor
    assert_close(model(host.in_type(x)).tensor, expected)
    assert model(host.in_type(x[:0])).shape == (0, *expected.shape[1:])
    assert_close(torch.compile(lambda x: model(model.in_type(x)).tensor, backend="aot_eager")(x), expected)


@slow
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_runs_a_convolution_and_the_layers_after_it(backend):
    def create_layers():
        activation = nn.FourierELU(SO2, 2, SO2.fibergroup.bl_irreps(1), N=4)
        return [nn.IIDBatchNorm2d(activation.in_type), activation]

    assert_matches_host(lambda: create_network(create_layers), sides=(4, 3))
