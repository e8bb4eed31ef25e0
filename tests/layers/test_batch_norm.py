import pytest
import torch

from tests.oracles.compare import assert_close, assert_matches
from tests.specs import assert_equivariant, create_model, draw_normal, load_package, randomize_weights


def create_reference(built):
    reference_model = torch.nn.BatchNorm1d(len(built.batch_norm_1.weight)).double()
    reference_model.load_state_dict(built.batch_norm_1.state_dict(), strict=False)
    return lambda x: reference_model.train(built.training)(
        x.unflatten(1, (reference_model.num_features, -1))
    ).flatten(1), reference_model


@pytest.mark.parametrize("type", ["3 * regular", "12 * trivial"])
def test_it_is_torchs_on_each_field(type):
    built = create_model("p4", f"x: {type}", "batch_norm(x)")
    oracle, reference_model = create_reference(built)
    for training in (True, True, False):
        assert_matches(built.train(training), oracle, [draw_normal(7, 12) * 2 + 1], order=2)
        assert_close(built.batch_norm_1.running_mean, reference_model.running_mean)
        assert_close(built.batch_norm_1.running_var, reference_model.running_var)


def test_a_large_mean_keeps_the_variance_accurate():
    built = create_model("p4", "x: 3 * regular", "batch_norm(x)")
    oracle, reference_model = create_reference(built)
    x = (draw_normal(500, 12) + 1000).float()
    oracle(x.double())
    built.float()(x)
    assert_close(built.batch_norm_1.running_var, reference_model.running_var)


@pytest.mark.parametrize(
    ("group", "type", "width"), [("O3", "2x1o + 3x0e + 0o", 10), ("p4", "2 * vector", 4)]
)
def test_other_fields_are_only_scaled(group, type, width):
    built, x = create_model(group, f"x: {type}", "batch_norm(x)"), draw_normal(9, width) + 1
    dim = 3 if group == "O3" else 2
    expected = x[:, :dim] * built.batch_norm_1.weight[0] / (x[:, :dim].square().mean() + 1e-5).sqrt()
    assert_close(built(x)[:, :dim], expected)
    assert_equivariant(built, x)
    assert_equivariant(built.eval(), x)


def test_a_bias_before_it_may_be_used_elsewhere_too():
    text = (
        "group p4\nmodel M(x: regular) {\n h = linear(x, 3 * regular, bias=true)\n return batch_norm(h), h }"
    )
    built = randomize_weights(load_package(text).M().double())
    oracle, _ = create_reference(built)
    for training in (True, False):
        normalized, h = built.train(training)(draw_normal(5, 4))
        assert_close(normalized, oracle(h))


def test_one_value_is_rejected_and_none_leaves_the_statistics():
    built = create_model("O3", "x: 2x0e", "batch_norm(x)")
    with pytest.raises(ValueError, match="more than one value"):
        built(draw_normal(1, 2))
    assert built(draw_normal(0, 2)).shape == (0, 2)
    assert built.batch_norm_1.running_var.tolist() == [1, 1]
