"""A call that the kernels cannot serve exactly runs the host's code, and the report says so."""

import copy

import e3nn
import pytest
import torch
from e3nn import nn, o3
from torch.nn.utils import parametrize

import gcomp
from gcomp.interop import operands, report, restore
from tests.oracles.compare import assert_close

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)
needs_traceable_e3nn = pytest.mark.skipif(
    e3nn.__version__ == "0.4.4", reason="torch.compile fails on its Irreps"
)


def create_product():
    return o3.ElementwiseTensorProduct("2x1o", "2x0e")


def create_linear(**options):
    return o3.Linear("2x1o", "2x1o", **options)


def create_gate():
    return nn.Gate("0e", [torch.tanh], "0e", [torch.sigmoid], "1o")


def draw(*shape, **options):
    return (3 * torch.randn(shape)).to(**options) if options else torch.randn(shape)


class Subclass(torch.Tensor):
    pass


# The host module, its arguments, and a part of the reported reason.
CALLS = {
    "mixed dtypes": (create_product, lambda: [draw(5, 6).double(), draw(5, 2)], "differed in dtype"),
    "complex": (create_product, lambda: [draw(5, n, dtype=torch.complex64) for n in (6, 2)], "complex64"),
    "integer": (create_product, lambda: [draw(5, 6), draw(5, 2, dtype=torch.int64)], "int64"),
    "bfloat16": (create_product, lambda: [draw(5, n, dtype=torch.bfloat16) for n in (6, 2)], "bfloat16"),
    "shared weight of shape [1, n]": (
        lambda: create_linear(internal_weights=False),
        lambda: [draw(5, 6), draw(1, 4)],
        "weight had a shape",
    ),
    "unshared weight of shape [1, n]": (
        lambda: create_linear(shared_weights=False),
        lambda: [draw(5, 6), draw(1, 4)],
        "weight had a shape",
    ),
    "list of weights": (
        lambda: o3.FullyConnectedTensorProduct("1o", "1o", "0e", internal_weights=False),
        lambda: [draw(5, 3), draw(5, 3), [draw(1, 1, 1)]],
        "weight was not a dense tensor",
    ),
    "meta": (create_gate, lambda: [draw(5, 5, device="meta")], "meta, which has no back end"),
    "subclass": (create_gate, lambda: [draw(5, 5).as_subclass(Subclass)], "standard class"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_e3nn_accepts_gives_its_result(name):
    create_module, create_arguments, reason = CALLS[name]
    module, arguments = create_module(), create_arguments()
    expected = module(*arguments)
    torch.testing.assert_close(gcomp.accelerate(module)(*arguments), expected, rtol=0, atol=0)
    (entry,) = report(module).swapped
    assert entry.remark.startswith("1 calls ran the host's code") and reason in entry.remark


def test_a_device_without_a_back_end_runs_the_host_code(monkeypatch):
    module, x = create_linear(), draw(5, 6)
    expected = module(x)
    gcomp.accelerate(module)
    monkeypatch.setattr(operands, "DEVICE_TYPES", ())
    assert torch.equal(module(x), expected) and "no back end" in str(report(module))


def test_a_model_on_the_meta_device_is_left():
    with pytest.warns(UserWarning, match="left 1"):
        module = gcomp.accelerate(create_linear().to("meta"))
    assert "meta, which has no back end" in str(report(module))


def test_a_symbolic_trace_records_the_host_code():
    class Scale(torch.nn.Module):
        def forward(self, features, weight, bias):
            return features * weight

    module, x = gcomp.accelerate(o3.Linear("0e", "0e")), draw(5, 1)
    # Whether e3nn's own generated code is traceable depends on its version.
    module._modules["_compiled_main"] = torch.fx.symbolic_trace(Scale())
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(module))
    assert "gcomp" not in traced.code
    assert_close(traced(x), x * module.weight)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda gate: setattr(gate.act_scalars.acts[0], "cst", 3.0), "normalize2mom.cst was changed"),
        (lambda gate: setattr(gate.act_gates.acts[0], "f", torch.cos), "normalize2mom.f was changed"),
    ],
    ids=["scale", "function"],
)
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=needs_traceable_e3nn)])
def test_an_edited_attribute_takes_effect(edit, reason, is_compiled):
    host, x = create_gate(), draw(5, 5)
    module = gcomp.accelerate(copy.deepcopy(host))
    torch.compiler.reset()
    call = torch.compile(module, backend="eager") if is_compiled else module
    assert_close(call(x), host(x))
    edit(host)
    edit(module)
    with pytest.warns(UserWarning, match=reason):
        assert_close(call(x), host(x))
    assert reason in report(module).left[0].remark


@pytest.mark.parametrize(
    "edit", [torch.Tensor.neg_, lambda x: x.data.neg_()], ids=["in place", "through data"]
)
def test_an_edited_coupling_coefficient_takes_effect(edit):
    module = gcomp.accelerate(o3.FullyConnectedTensorProduct("2x1o", "2e", "2x2o"))
    arguments = draw(5, 6), draw(5, 5)
    expected = -module(*arguments)
    edit(next(buffer for name, buffer in module.named_buffers() if "_w3j" in name))
    with pytest.warns(UserWarning, match="a buffer was changed"):
        assert_close(module(*arguments), expected)
    assert report(gcomp.accelerate(module)).swapped
    assert_close(module(*arguments), expected)


def test_conversions_and_mode_changes_keep_the_kernels():
    module = gcomp.accelerate(o3.FullyConnectedTensorProduct("2x1o", "2e", "2x2o"))
    for dtype in (torch.float64, torch.float32):
        module.to(dtype).train(dtype == torch.float32)(draw(5, 6, dtype=dtype), draw(5, 5, dtype=dtype))
    assert report(module).swapped[0].remark == ""


def test_a_parametrisation_is_evaluated_once_in_each_call():
    module, x, calls = gcomp.accelerate(create_linear()), draw(5, 6), []
    expected, negation = -module(x), torch.nn.Identity()
    negation.register_forward_hook(lambda module, args, output: calls.append(None) or -output)
    parametrize.register_parametrization(module, "weight", negation)
    calls.clear()
    assert_close(module(x), expected)
    assert len(calls) == 1


def test_a_data_parallel_replica_uses_its_own_weight():
    module, x = gcomp.accelerate(create_linear()), draw(5, 6)
    replica = module._replicate_for_data_parallel()
    replica.weight = -module.weight.detach()
    assert_close(replica(x), -module(x))
    assert "DataParallel" in str(report(module))


@needs_torchscript
def test_scripting_names_restore_and_tracing_records_the_host_code():
    model, x = gcomp.accelerate(torch.nn.Sequential(create_linear())), draw(5, 6)
    with pytest.raises(RuntimeError, match=r"gcomp\.interop\.restore"):
        torch.jit.script(model)
    expected = model(x)
    assert_close(torch.jit.trace(model, draw(5, 6))(x), expected)
    assert_close(torch.jit.script(restore(model))(x), expected)


def test_transforms_and_export_keep_the_kernels():
    host = o3.FullyConnectedTensorProduct("2x1o", "2e", "2x2o")
    module, arguments = gcomp.accelerate(copy.deepcopy(host)), (draw(5, 6), draw(5, 5))

    def compute_loss(weight):
        return torch.func.functional_call(module, {"weight": weight}, arguments).square().sum()

    (expected,) = torch.autograd.grad(host(*arguments).square().sum(), host.weight)
    assert_close(torch.func.vmap(torch.func.grad(compute_loss))(host.weight.detach()[None])[0], expected)
    program = torch.export.export(torch.nn.Sequential(gcomp.accelerate(create_linear())), arguments[:1])
    assert "torch.ops.gcomp." in program.graph_module.code
    assert report(module).swapped[0].remark == ""
