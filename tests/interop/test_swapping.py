import copy
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from e3nn import nn, o3
from torch.profiler import profile

import gcomp
from gcomp.interop import report, restore
from tests.oracles.compare import assert_close


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = o3.Linear("2x1o", "2x1o")
        self.product = o3.FullyConnectedTensorProduct("2x1o", "2e", "2x2o")
        self.norm = torch.nn.BatchNorm1d(10)

    def forward(self, x):
        return self.norm(self.product(self.linear(x[:, :6]), x[:, 6:]))


@pytest.fixture
def host():
    return Network()


@pytest.fixture
def x():
    return torch.randn(7, 11)


def uses_kernels(model, x):
    with profile() as run:
        model(x)
    return any(event.name.startswith("gcomp::") for event in run.events())


def list_reasons(model):
    return {entry.name: entry.remark for entry in report(model).left}


def test_parameters_buffers_and_the_random_state_stay_as_they_are(host, x):
    host(x).square().sum().backward()
    host.linear.weight.requires_grad_(False)
    before, parameters = copy.deepcopy(host.state_dict()), list(host.parameters())
    gradients, state = [p.grad.clone() for p in parameters], torch.get_rng_state()
    with torch.inference_mode():
        assert gcomp.accelerate(host) is host
    assert [entry.name for entry in report(host).swapped] == ["linear", "product"]
    assert torch.equal(torch.get_rng_state(), state)
    assert all(a is b for a, b in zip(host.parameters(), parameters, strict=True))
    assert all(torch.equal(p.grad, g) for p, g in zip(parameters, gradients))
    assert not host.linear.weight.requires_grad
    torch.testing.assert_close(host.state_dict(), before, rtol=0, atol=0)


def test_an_optimiser_from_before_trains_it_and_the_checkpoint_goes_back(host, x):
    ours = copy.deepcopy(host)
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, host)]
    gcomp.accelerate(ours)
    for model, optimiser in zip((ours, host), optimisers):
        (model(x) - x[:, :10]).square().mean().backward()
        optimiser.step()
    fresh = Network()
    fresh.load_state_dict(ours.state_dict(), strict=True)
    assert_close(ours(x), host(x))
    assert_close(fresh(x), host(x))


def reload_model(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reload_model])
def test_a_copy_is_accelerated_and_has_its_own_weights(host, x, duplicate):
    original = gcomp.accelerate(torch.nn.Sequential(host.linear))
    copied_module, expected = duplicate(original).double(), original(x[:, :6]).double()
    original[0].weight.data.zero_()
    assert uses_kernels(copied_module, x[:, :6].double())
    assert_close(copied_module(x[:, :6].double()).float(), expected)


def test_a_pickle_of_release_0_1_0_gets_a_new_adapter(host, x):
    expected = host.linear(x[:, :6])
    patched = pickle.loads(b"cgcomp.interop.swap\nSwap\n)\x81.")
    adapter = pickle.loads(b"cgcomp.interop.parts.kernel\n_decoded\n(cgcomp.algebra.rowmap\nTensor\ntR.")
    patched.__setstate__({"module": host.linear, "tabulate": False, "adapter": adapter})
    host.linear.forward = patched
    assert_close(host.linear(x[:, :6]), expected)
    assert [entry.name for entry in report(host).swapped] == ["linear"]


def test_restoring_leaves_no_trace(host, x):
    before = [set(module.__dict__) for module in host.modules()]
    gcomp.accelerate(gcomp.accelerate(host))
    assert uses_kernels(host, x)
    assert not uses_kernels(restore(host), x)
    assert [set(module.__dict__) for module in host.modules()] == before
    assert not any(module._load_state_dict_post_hooks for module in host.modules())


def test_a_checkpoint_with_other_signs_changes_the_kernels(host, x):
    ours = gcomp.accelerate(copy.deepcopy(host))
    state = {key: -value if "_w3j" in key else value for key, value in host.state_dict().items()}
    for model in (ours, host):
        model.load_state_dict(state)
    assert len(report(ours).swapped) == 2
    assert_close(ours(x), host(x))


def test_subclassed_hooked_and_mismatching_modules_stay(x):
    class Doubled(o3.Linear):
        def forward(self, features):
            return 2 * super().forward(features)

    names = ("hooked", "changed")
    model = torch.nn.ModuleDict({name: o3.FullyConnectedTensorProduct("1o", "1o", "0e") for name in names})
    model["hooked"].register_forward_hook(lambda module, args, out: -out)
    model["changed"].instructions[0] = model["changed"].instructions[0]._replace(path_weight=1.001)
    model["subclass"], model["plain"] = Doubled("1o", "1o"), torch.nn.Linear(2, 2)
    model["sine"] = nn.Gate("0e", [torch.sin], "0e", [None], "1o")
    with pytest.warns(UserWarning, match="left 4 of the modules"):
        gcomp.accelerate(model)
    words = {
        "hooked": "hook",
        "changed": "differs",
        "subclass": "subclass",
        "plain": "adapter",
        "sine": "sin",
    }
    assert all(word in list_reasons(model)[name] for name, word in words.items())
    assert "subclass (Doubled): it is a subclass of e3nn" in str(report(model))
    assert all("forward" not in model[name].__dict__ for name in words)


def test_a_wrong_gradient_is_noticed():
    class Stopped(torch.nn.Module):
        def forward(self, x, weight, bias):
            return x * weight.detach()

    linear = o3.Linear("0e", "0e")
    linear._compiled_main = Stopped()
    with pytest.warns(UserWarning):
        gcomp.accelerate(linear)
    assert "the gradient of weight" in list_reasons(linear)[""]


def test_a_hook_that_comes_later_is_still_called():
    gate, x = gcomp.accelerate(nn.Gate("0e", [torch.tanh], "0e", [None], "1o")), torch.randn(3, 5)
    handle = gate.act_scalars.register_forward_hook(lambda module, args, out: 0 * out)
    assert not gate(x)[:, 0].any() and "hooked" in list_reasons(gate)[""]
    handle.remove()
    assert uses_kernels(gate, x)


def test_it_compiles_as_one_graph(host, x):
    model = gcomp.accelerate(torch.nn.Sequential(host.linear))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x[:, :6]), model(x[:, :6]))


def test_the_example_in_the_manual_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "accelerate.md").read_text("utf-8")
    exec(re.findall("```python\n(.*?)```", page, re.S)[0], {})
    assert capsys.readouterr().out == "Swapped: 1\n  0 (Linear)\nLeft: 0\n"


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"should be a torch\.nn\.Module, got str"):
        gcomp.accelerate("7net-0")
    with pytest.raises(TypeError, match="TorchScript"):
        gcomp.accelerate(torch.jit.ScriptModule())


def test_an_unknown_host_is_named_first():
    model = type("Backbone", (torch.nn.Linear,), {"__module__": "orb_models.forcefield"})(2, 2)
    with pytest.warns(
        UserWarning, match="^gcomp has no adapters for orb_models; its hosts are e3nn, SevenNet"
    ):
        gcomp.accelerate(model)
    assert str(report(model)).startswith("gcomp has no adapters for orb_models")


def test_no_host_is_imported_for_a_model_without_one():
    program = (
        "import sys, torch, gcomp; gcomp.accelerate(torch.nn.Linear(2, 2), tabulate=True);"
        "assert not {'e3nn', 'sevenn', 'mace', 'nequip', 'escnn'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "found no module to swap" in done.stderr
