"""A `state_dict` records the types and constants that give its weights their meaning."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from e3nn import o3
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import gcomp
from gcomp.lowering.paths import Instruction
from tests.specs import draw_normal, format_spec

POTENTIAL = """group O3
const cutoff = 4.0
const neighbors = 10
const energy_scale = 1.5
const table = false
model M(x: nodes of 2x0e + 1o, r: edges of 1o, g: graph) {
    d = norm(r)
    radial = mlp(bessel(d, 4, cutoff), 4, 2, 4) * envelope(d, 9.0)
    h = point_conv(x, harmonics(r, 1), radial, g, keep=0e, tabulate=table) / sqrt(neighbors)
    return linear(silu(h), 0e) * energy_scale
}"""
CLASSIFIER = format_spec(
    "p4",
    "x: grid[8, 8] of trivial",
    "x |> conv(regular, 3) |> pool(max, 2) |> dropout(0.5) |> linear(trivial)",
)
PRODUCT_IRREPS = ("2x0e + 2x1o", "0e + 1o", "2x0e + 2x1o")


def build_model(text=POTENTIAL, **constants):
    return gcomp.loads(text, **constants).M()


def replace_once(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (POTENTIAL, "cutoff = 4.0", "cutoff = 6", "cutoff is 4 in the checkpoint and 6.0 in the model"),
        (POTENTIAL, "neighbors = 10", "neighbors = 25", r"sqrt\(neighbors\)`: constant is 3.16.* and 5"),
        (POTENTIAL, "scale = 1.5", "scale = 2.5", r"energy_scale`: constant is 1.5 .* and 2.5"),
        (POTENTIAL, "4, cutoff)", "4, cutoff, p=5)", "p is the default in the checkpoint and 5"),
        (POTENTIAL, "2x0e + 1o", "1o + 2x0e", r"type is 2x0e \+ 1o in the checkpoint and 1o \+ 2x0e"),
        (POTENTIAL, "silu", "tanh", "tanh before linear_1, `tanh.h.`: only the model has it"),
        (POTENTIAL, "group O3", "group SO3", "group is O3 in the checkpoint and SO3"),
        (CLASSIFIER, "regular, 3", "regular, 3, dilation=2", "dilation is the default .* and 2"),
        (CLASSIFIER, "max", "mean", "mode is max in the checkpoint and mean"),
    ],
    ids=lambda value: value[:16],
)
def test_a_strict_load_names_the_difference_and_strict_false_allows_it(text, old, new, message):
    source, target = build_model(text), build_model(replace_once(text, old, new))
    with pytest.raises(RuntimeError, match=message):
        copy.deepcopy(target).load_state_dict(source.state_dict())
    missing_keys, unexpected_keys = target.load_state_dict(source.state_dict(), strict=False)
    assert not missing_keys and len(unexpected_keys) == 1 and unexpected_keys[0] in source.state_dict()
    torch.testing.assert_close(dict(target.named_parameters()), dict(source.named_parameters()))


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (POTENTIAL, "table = false", "table = true"),
        (POTENTIAL, "tabulate=table", "tabulate=true, knots=700"),
        (POTENTIAL, "cutoff = 4.0", "cutoff = 8 / 2\nconst unused = 3"),
        (POTENTIAL, "4, cutoff)", "4, p=6, cutoff=4)"),
        (POTENTIAL, "envelope(d,", "envelope(norm(r),"),
        (CLASSIFIER, "grid[8, 8]", "grid"),
        (CLASSIFIER, "dropout(0.5)", "dropout(0.1)"),
        (CLASSIFIER, "|> dropout(0.5)", ""),
        (CLASSIFIER, "regular, 3", "regular, [3, 3], inexact=true"),
        (CLASSIFIER, "max, 2", "max, 2, stride=2"),
    ],
    ids=lambda value: value[:16],
)
def test_equivalent_specs_have_one_schema(text, old, new):
    source, target = build_model(text), build_model(replace_once(text, old, new))
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_a_spec_that_returns_further_features_loads_in_both_directions():
    plain = build_model()
    inspected = build_model(replace_once(POTENTIAL, "return ", "return 2 * norm(h), radial, "))
    assert not any(inspected.load_state_dict(plain.state_dict()))
    assert not any(plain.load_state_dict(inspected.state_dict()))


def map_values(function):
    return lambda state: {key: function(value) for key, value in state.items()}


def round_trip_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def round_trip_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


def apply_moving_average(state):
    average = map_values(torch.clone)(state)
    for _ in range(100):
        for key, value in state.items():
            average[key].mul_(0.99).add_(value, alpha=0.01)
    return average


def round_trip_ddp_prefix(state):
    prefixed = {f"module.{key}": value for key, value in state.items()}
    nn.modules.utils.consume_prefix_in_state_dict_if_present(prefixed, "module.")
    return prefixed


TRANSFORMS = {
    "weights_only": round_trip_torch,
    "safetensors": round_trip_safetensors,
    "clone": map_values(torch.clone),
    "half": map_values(torch.Tensor.half),
    "bfloat16": map_values(torch.Tensor.bfloat16),
    "mean": map_values(lambda value: torch.stack([value] * 3).mean(0)),
    "moving average": apply_moving_average,
    "DDP prefix": round_trip_ddp_prefix,
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_schema_of_a_nested_model_survives_common_transforms(transform, assign):
    def build_parent(cutoff):
        return nn.ModuleDict({"potential": build_model(cutoff=cutoff), "head": gcomp.nn.Linear("0e", "0e")})

    state = TRANSFORMS[transform](build_parent(4.5).state_dict())
    build_parent(4.5).load_state_dict(state, assign=assign)
    with pytest.raises(RuntimeError, match=r"potential\._schema_.*cutoff is 4\.5 in the checkpoint and 6"):
        build_parent(6.0).load_state_dict(state, assign=assign)


def test_a_rescaled_state_dict_still_loads_only_into_its_own_model():
    state = map_values(lambda value: 0.5 * value + torch.randn_like(value))(build_model().state_dict())
    build_model().load_state_dict(state)
    with pytest.raises(RuntimeError, match="of another model: the differences cannot be listed"):
        build_model(cutoff=6.0).load_state_dict(state)


def test_the_entry_has_the_dtype_and_device_of_the_weights():
    state = build_model().to("meta", torch.float16).state_dict()
    assert {(value.dtype, value.device.type) for value in state.values()} == {(torch.float16, "meta")}


def test_torch_tools_that_resolve_keys_accept_the_entry():
    source, target = (build_model(CLASSIFIER).double().eval() for _ in range(2))
    x = draw_normal(2, 1, 8, 8)
    assert torch.equal(torch.func.functional_call(target, source.state_dict(), x), source(x))
    assert not any(set_model_state_dict(target, get_model_state_dict(source)))
    assert torch.equal(target(x), source(x))


def build_product(coupling):
    path = Instruction(0, 0, 0, "uvu", True, 1.0, coupling=coupling * np.eye(3)[:, :, None] / math.sqrt(3))
    return gcomp.nn.TensorProduct("2x1o", "1o", "2x0e", [path])


@pytest.mark.parametrize(
    ("build_module", "first", "second", "message"),
    [
        (lambda irreps: gcomp.nn.Linear(irreps, irreps), "2x1o", "2x1e", "irreps_in is 2x1o .* and 2x1e"),
        (
            lambda n: gcomp.nn.Linear("0e + 1o + 3x0e", "0e", path_normalization=n),
            "element",
            "path",
            "path_weight",
        ),
        (
            lambda n: gcomp.nn.FullyConnectedTensorProduct(*PRODUCT_IRREPS, n),
            "component",
            "norm",
            "path_weight",
        ),
        (
            lambda mode: gcomp.nn.TensorProductConv(*["2x0e"] * 3, [(0, 0, 0, mode, True)]),
            "uvu",
            "uvv",
            "uvu.*uvv",
        ),
        (build_product, 1, -1, "coupling"),
        (
            lambda function: gcomp.nn.Gate("0e", [function], "", [], ""),
            torch.tanh,
            torch.sigmoid,
            "tanh.*sigmoid",
        ),
        (lambda n: gcomp.nn.SphericalHarmonics(1, True, n), "norm", "integral", "normalization is norm"),
    ],
)
def test_nn_modules_reject_the_state_of_another_configuration(build_module, first, second, message):
    state = build_module(first).state_dict()
    build_module(first).load_state_dict(state)
    with pytest.raises(RuntimeError, match=message):
        build_module(second).load_state_dict(state)
    build_module(second).load_state_dict(state, strict=False)


def test_weights_pass_to_and_from_e3nn():
    peer, module = o3.FullyConnectedTensorProduct(*PRODUCT_IRREPS), gcomp.nn.FullyConnectedTensorProduct
    x, y, (first, second) = torch.randn(3, 8), torch.randn(3, 4), (module(*PRODUCT_IRREPS) for _ in range(2))
    first.load_state_dict(dict(peer.named_parameters()))
    torch.testing.assert_close(first(x, y), peer(x, y))
    peer.load_state_dict(second.state_dict(), strict=False)
    torch.testing.assert_close(second(x, y), peer(x, y))
    gcomp.nn.TensorProduct(*PRODUCT_IRREPS, peer.instructions).load_state_dict(second.state_dict())
