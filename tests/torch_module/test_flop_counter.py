import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gcomp
from tests.specs import create_model as build_model
from tests.specs import draw_normal


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_convolution_counts_as_much_as_torchs(mode):
    model, x = (
        build_model("p1", "x: grid of 3 * trivial", "conv(x, 5 * trivial, 3, bias=false)"),
        draw_normal(2, 3, 6, 7),
    )
    expected = count_flops(torch.nn.Conv2d(3, 5, 3, bias=False).double(), x)
    exported = torch.export.export(model, (x,)).module()
    with mode():
        assert count_flops(model, x) == count_flops(exported, x) == expected


def test_derivatives_that_are_first_defined_under_the_counter_count():
    def train(module):
        module(torch.randn(10, 37, requires_grad=True).sin()).sum().backward()

    expected = count_flops(train, torch.nn.Linear(37, 41, bias=False))
    # gcomp also counts the normalisation factor, which is one product for each of a row's channels.
    assert expected <= count_flops(train, gcomp.nn.Linear("37x0e", "41x0e")) <= expected + 3 * 10 * (37 + 41)
