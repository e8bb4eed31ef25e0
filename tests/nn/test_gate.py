from math import log

import e3nn.nn
import pytest
import torch
import torch.nn.functional as F

from gcomp.nn import Gate
from gcomp.nn.activations import Activation
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.e3nn_graph import o3, use_float64
from tests.specs import draw_normal


def assert_matches_e3nn(arguments, device="cpu", order=2):
    ours = Gate(*arguments)
    with use_float64():
        theirs = e3nn.nn.Gate(*arguments)
    for name in ("irreps_in", "irreps_out"):
        assert o3.Irreps(str(getattr(ours, name))) == getattr(theirs, name)
    assert_matches(ours, theirs, [2 * draw_normal(2, 3, theirs.irreps_in.dim)], order, device)


def test_a_usual_gate_matches_e3nn(backend, device):
    assert_matches_e3nn(("4x0e + 2x0o", [F.silu, torch.tanh], "5x0e", [torch.sigmoid], "3x1o + 2x2e"), device)


@pytest.mark.parametrize(
    "arguments",
    [
        (
            "2x0e + 0o + 0e",
            [F.silu, torch.abs, None],
            "0e + 2x0o + 2x0e",
            [F.relu, torch.tanh, None],
            "2x2e + 3x1o",
        ),
        ("0e", [F.silu], "2x0e + 2x0e", [torch.sigmoid, F.silu], "1o + 0e + 1o + 1o"),
        ("", [], "2x0o", [torch.abs], "2x1o"),
        ("3x0e", [torch.tanh], "", [], ""),
    ],
    ids=["unsorted", "repeated", "no scalars", "no gates"],
)
def test_any_irreps_are_sorted_as_in_e3nn(arguments):
    assert_matches_e3nn(arguments)


FUNCTIONS = {
    "module": torch.nn.SiLU(),
    "own": lambda x: x / (1 + torch.exp(-x)),
    "gelu": F.gelu,
    "gelu by tanh": torch.nn.GELU("tanh"),
    "elu": F.elu,
    "leaky": F.leaky_relu,
    "softplus": F.softplus,
    "shifted": lambda x: F.softplus(x) - log(2),
    "mish": F.mish,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_identified_by_its_values(name):
    assert_matches_e3nn(("2x0e", [FUNCTIONS[name]], "", [], ""))


def test_an_activation_keeps_its_own_gain():
    x = draw_normal(4, 2)
    assert_close(Gate("2x0e", [Activation("silu", 1.5, 0)], "", [], "")(x), 1.5 * F.silu(x))


def test_a_function_may_work_in_place():
    x = draw_normal(4, 2)
    first, second = (
        Gate("2x0e", [function], "", [], "") for function in (torch.nn.ReLU(inplace=True), F.relu)
    )
    assert torch.equal(first(x), second(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("0e", [F.relu6], "", [], ""), r"act_scalars\[0\].*none of the functions.*silu"),
        (("0e", [lambda x: 2 * F.silu(x)], "", [], ""), "none of the functions"),
        (("0e", [torch.sum], "", [], ""), "none of the functions"),
        (("", [], "0e", [torch.nn.PReLU(init=0)], "1o"), r"act_gates\[0\] has parameters"),
        (("0o", [F.silu], "", [], ""), "even or odd; got silu"),
        (("1o", [None], "", [], ""), "only scalars"),
        (("0e + 0e", [None], "", [], ""), "an entry for each summand"),
        (("", [], "0e", [None], "2x1o"), "needs 2 gates, but irreps_gates has 1"),
    ],
)
def test_an_invalid_argument_is_reported(arguments, message):
    with pytest.raises(ValueError, match=message):
        Gate(*arguments)
