"""A plain feature or index takes any leading dimensions."""

import pytest
import torch

from tests.oracles.compare import assert_close, assert_matches
from tests.specs import create_model, draw_normal

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3), (2, 0)])
def test_leading_dimensions_are_rows(shape):
    model = create_model("O3", "x: 2x1o, kind: index[3]", "linear(x, per=kind) * embed(kind, 0e)")
    kinds = torch.randint(3, shape)

    def oracle(x):
        return model(x.reshape(-1, 6), kinds.flatten()).view(*shape, 6)

    assert_matches(lambda x: model(x, kinds), oracle, [draw_normal(*shape, 6)])


def test_a_transposed_argument_and_dynamic_compilation_agree():
    model = create_model("p4", "x: regular", "x |> linear |> relu")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    x = draw_normal(2, 3, 4)
    assert_close(compiled(x.transpose(0, 1)), model(x).transpose(0, 1))


def test_equal_row_counts_with_other_leading_dimensions_do_not_mix():
    model = create_model("p4", "x: regular, y: regular", "x + y")
    with pytest.raises(ValueError, match=r"gets \[2, 3\] from x and \[3, 2\] from y"):
        model(draw_normal(2, 3, 4), draw_normal(3, 2, 4))
    with pytest.raises(ValueError, match=r"shape \[\.\.\., 4\]; got \[4, 3\]"):
        model(draw_normal(4, 3), draw_normal(3, 4))


def test_a_row_for_each_image_and_a_row_for_each_node_have_one_leading_dimension():
    model = create_model("p4", "x: grid of trivial, y: trivial", "x + broadcast(y, x)")
    with pytest.raises(ValueError, match=r"gets \[4\] from x and \[2, 2\] from y"):
        model(draw_normal(4, 1, 3, 3), draw_normal(2, 2, 1))
    with pytest.raises(ValueError, match=r"shape \[rows, 3\]"):
        create_model("O3", "x: nodes of 1o", "norm(x)")(draw_normal(2, 2, 3))
