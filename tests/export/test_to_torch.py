import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import gcomp
from gcomp.export import to_torch
from tests.export.cases import CASES, MIXED, as_tuple, create_trained_model, draw_arguments
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES, create_model, draw_normal, randomize_weights


def list_calls(plain):
    """The modules and the functions that it runs on tensors, from the first module on."""
    nodes = [node for node in plain.graph.nodes if node.op.startswith("call")]
    nodes = nodes[[node.op for node in nodes].index("call_module") :]
    targets = [type(plain.get_submodule(n.target)) if n.op == "call_module" else n.target for n in nodes]
    return [getattr(target, "__name__", target) for target in targets]


@pytest.mark.parametrize("name", CASES)
def test_values_match_at_any_size_and_after_pickling(name):
    *spec, sizes = CASES[name]
    module = create_trained_model(*spec)
    plain = to_torch(module).double()
    stored = pickle.dumps(plain)
    assert b"gcomp" not in stored
    for size, exported in zip(sizes, (plain, pickle.loads(stored)), strict=True):
        given = draw_arguments(module, size)
        for actual, expected in zip(as_tuple(exported(*given)), as_tuple(module(*given)), strict=True):
            assert_close(actual, expected)


def test_gradients_of_the_input_match():
    module = create_trained_model(*CASES["residual"][:3])
    x = draw_normal(2, 16, 5, 5).requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (to_torch(module), module)))


def test_it_loads_and_runs_where_gcomp_cannot_be_imported(tmp_path):
    module = create_trained_model(*CASES["hexagons up and down"][:3])
    x = draw_normal(2, 2, 9, 9)
    torch.save((to_torch(module), x), tmp_path / "model.pt")
    script = (
        "import sys, torch; sys.modules['gcomp'] = None;"
        "model, x = torch.load('model.pt', weights_only=False); torch.save(model(x), 'result.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "result.pt"), module(x))


def test_a_layer_between_sums_of_types_is_one_convolution_with_its_norm_folded_in():
    assert list_calls(to_torch(create_trained_model(*CASES["mixed types"][:3]))) == ["Conv2d"]
    assert list_calls(to_torch(create_trained_model(*CASES["transposed"][:3]))) == ["ConvTranspose2d"]
    assert list_calls(to_torch(create_trained_model(*CASES["p432"][:3]))) == ["Conv3d", "relu", "Conv3d"]


def test_a_depthwise_layer_stays_grouped():
    plain = to_torch(create_trained_model(*CASES["depthwise"][:3]))
    assert (plain.conv_1.groups, plain.conv_1.weight.shape) == (4, (32, 8, 3, 3))
    assert not {"mul", "add"} & set(list_calls(plain))


def test_a_resnet_computes_each_convolution_once():
    module = gcomp.load(EXAMPLES / "resnet_p4m.geq").ResNet()
    layers = [name.replace(".", "_") for name, _ in module.named_modules() if ".conv_" in f".{name}"]
    plain = to_torch(module)
    called = [node.target for node in plain.graph.find_nodes(op="call_module") if "conv" in node.target]
    assert len(layers) > 40 and sorted(called) == sorted(layers)


def test_float32_stays_float32_and_the_original_is_unchanged():
    module = randomize_weights(gcomp.load(EXAMPLES / "p4cnn.geq").P4CNN())
    state, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    plain = to_torch(module)
    assert module.training and not plain.training
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(state[key], value) for key, value in module.state_dict().items())
    x = torch.randn(2, 1, 28, 28)
    assert plain(x).dtype == torch.float32
    assert_close(plain(x), module.double().eval()(x.double()))


def test_models_inside_a_module_are_replaced():
    whole = nn.Sequential(
        nn.Tanh(), create_trained_model("p4", f"x: grid of {MIXED}", "conv(x, regular, 3)"), nn.Flatten()
    )
    plain, x = to_torch(whole), draw_normal(2, 18, 5, 5)
    assert b"gcomp" not in pickle.dumps(plain)
    assert_close(plain(x), whole(x))


@pytest.mark.parametrize(
    ("group", "type", "shape", "message"),
    [
        ("p4", "grid", (1, 1, 8, 9), "the height of x puts the samples of `conv_1` off centre"),
        ("p4", "grid", (1, 1, 5, 1), "the width of x should be at least 3"),
        ("p4", "grid", (1, 2, 9, 9), r"x should have the shape \[batch, 1, height, width\]"),
        ("p4", "grid", (1, 9, 9), "x should have the shape"),
        ("p4", "grid[7, 9]", (1, 1, 9, 9), r"x should have the sides \[7, 9\] or \[9, 7\]"),
        ("p6", "grid", (1, 1, 7, 11), "x is no odd square"),
    ],
)
def test_sizes_that_the_original_rejects_are_rejected(group, type, shape, message):
    module = create_model(group, f"x: {type} of trivial", "conv(x, regular, 3, stride=2)")
    with pytest.raises(ValueError):
        module(draw_normal(*shape))
    with pytest.raises(AssertionError, match=message):
        pickle.loads(pickle.dumps(to_torch(module)))(draw_normal(*shape))


def test_grids_that_must_match_are_compared():
    plain = to_torch(create_trained_model(*CASES["two arguments"][:3]))
    with pytest.raises(AssertionError, match="`concat_1` gets different sizes from x and y"):
        plain(draw_normal(1, 2, 4, 6), draw_normal(1, 4, 6, 4))


def test_what_cannot_be_exported_is_reported():
    built = create_model("p4", "x: grid of trivial", "conv(x, regular, 3)")

    class Doubled(type(built)):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = copy.deepcopy(built)
    hooked.register_forward_hook(lambda module, args, result: 2 * result)
    for module, message in [
        (create_model("O3", "x: nodes of 0e, g: graph", "aggregate(sender(x, g), g)"), "`g` is `graph`"),
        (create_model("C(3)", "z: nodes of index[4]", "embed(z, 2 * trivial)"), "`z` is `nodes of index"),
        (Doubled(), "overrides `forward`"),
        (hooked, "has hooks"),
        (nn.Sequential(built, gcomp.nn.Linear("0e", "0e")), "cannot export a Linear"),
        (nn.ReLU(), "holds no model built by gcomp"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_torch(module)
    with pytest.raises(TypeError, match="an instance"):
        to_torch(type(built))
