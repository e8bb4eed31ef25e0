"""A hook on a submodule of a built model runs, or registering it raises."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune, spectral_norm, weight_norm

import gcomp
from gcomp.export import to_torch
from tests.specs import draw_normal

SPEC = """group p4
block Layer(x) { return x |> conv(2 * regular, 2) |> batch_norm }
model M(x: grid of trivial) { return Layer(x) }"""

WEIGHT_HOOKS = {
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "weight_norm": weight_norm,
    "spectral_norm": spectral_norm,
}


def build_model():
    return gcomp.loads(SPEC).M().double().eval()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "backward", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("path", ["Layer_1", "Layer_1.conv_1", "Layer_1.batch_norm_1"])
def test_a_hook_that_would_never_run_is_rejected(kind, path):
    register_hook = getattr(build_model().get_submodule(path), f"register_{kind}_hook")
    with pytest.raises(RuntimeError, match="register the hook on the model"):
        register_hook(lambda *_: None)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("hook_name", WEIGHT_HOOKS)
def test_torch_weight_hooks_run_before_each_call(hook_name, duplicate):
    original = build_model()
    model, plain, x = duplicate(original), copy.deepcopy(original), draw_normal(2, 1, 3, 3)
    WEIGHT_HOOKS[hook_name](model.Layer_1.conv_1)
    assert not original._forward_pre_hooks
    # The oracle is one of torch's own layers, with the same hook and state.
    oracle = torch.nn.Identity()
    oracle.weight = torch.nn.Parameter(original.Layer_1.conv_1.weight.detach().clone())
    oracle.bias = torch.nn.Parameter(original.Layer_1.conv_1.bias.detach().clone())
    WEIGHT_HOOKS[hook_name](oracle.eval())
    optimizer = torch.optim.SGD(model.Layer_1.conv_1.parameters(), lr=0.1)
    for _ in range(2):
        model(x).sin().sum().backward()
        optimizer.step()
    oracle.load_state_dict(model.Layer_1.conv_1.state_dict())
    with torch.no_grad():
        oracle(x)
        plain.Layer_1.conv_1.load_state_dict({"weight": oracle.weight, "bias": oracle.bias})
        torch.testing.assert_close(model(x), plain(x))
        torch.testing.assert_close(duplicate(model)(x), plain(x))
    torch.testing.assert_close(to_torch(model)(x), plain(x))
