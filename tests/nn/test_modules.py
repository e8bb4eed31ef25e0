"""What holds for each module of rows."""

import copy
import pickle
import re

import pytest
import torch

from gcomp import nn
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import EXAMPLES, draw_normal

# Each with the widths of its inputs.
MODULES = {
    "product": (lambda: nn.FullyConnectedTensorProduct("8x0e + 1o", "0e + 1o", "8x0e + 1o"), (11, 4)),
    "linear": (lambda: nn.Linear("2x0e + 2x1o", "2x1o + 0e", biases=True), (8,)),
    "harmonics": (lambda: nn.SphericalHarmonics([0, 1], True), (3,)),
    "gate": (lambda: nn.Gate("0e", [torch.tanh], "2x0e", [torch.sigmoid], "2x1o"), (9,)),
}


@pytest.fixture(params=MODULES)
def case(request):
    make, widths = MODULES[request.param]
    return make().double(), lambda *batch: [draw_normal(*batch, width) for width in widths]


def test_modules_copy_and_pickle(case):
    module, draw = case
    inputs = draw(3)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(*inputs), module(*inputs))


def test_a_full_graph_compile_matches_eager_mode(case):
    module, draw = case
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for batch in ((37,), (20,), (2, 3), (0,)):
        assert_matches(compiled, module, draw(*batch))


def test_vmap_is_a_leading_axis(case):
    module, draw = case
    inputs = draw(2, 3)
    assert_close(torch.vmap(module)(*inputs), module(*inputs))


def test_no_rows_give_weight_gradients_of_zero(case):
    module, draw = case
    out = module(*(x.requires_grad_() for x in draw(0)))
    out.sum().backward()
    assert out.shape == (0, module.irreps_out.dim)
    assert all(torch.equal(weight.grad, torch.zeros_like(weight)) for weight in module.parameters())


def test_an_invalid_width_or_dtype_is_reported(case):
    module, draw = case
    with pytest.raises(ValueError, match=r"(x|features) should have the shape \[..., \d+\], got \[2, 1\]"):
        module(*(x[:, :1] for x in draw(2)))
    with pytest.raises(TypeError, match=r"should hold floating-point numbers, got torch\.int64"):
        module(*(x.long() for x in draw(2)))


def test_the_python_in_the_manual_runs():
    page, names = (EXAMPLES.parent / "docs" / "nn.md").read_text("utf-8"), {}
    exec("".join(re.findall("```python\n(.*?)```", page, re.S)), names)
    assert names["out"].shape == (10, 128) and torch.allclose(names["stress"], names["stress"].mT)
