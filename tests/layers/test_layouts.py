"""Layers that take any layout skip the change of it, and compute the same as when they do not."""

import pytest
import torch

from tests.oracles.compare import assert_matches
from tests.specs import create_model, draw_normal, format_spec, list_operations

TYPE = "3 * regular + 2 * trivial + 2 * regular"
CALLS = [
    "relu({0}) - 2 * {0}",
    "pool({}, max, 2)",
    "pool({}, mean, [[0, 1], [1, 0], [0, -1], [-1, 0]])",
    "upsample({}, 2, linear, circular)",
    "{0} + broadcast(global_pool({0}, mean), {0})",
    "concat({0}, silu({0}))",
    "dot({0}, silu({0}))",
    "batch_norm({})",
    "instance_norm({})",
    "layer_norm({})",
    "restrict({}, p2)",
    "sample({}, p2)",
    "sample({}, p1)",
    "dropout({}, 0.5)",
]


def list_relayouts(call):
    operations = list_operations(format_spec("p4", f"x: grid of {TYPE}", call))
    return [op for op in operations if {"inner", "public"} & set(op.name.split("_"))]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("call", CALLS)
def test_it_is_the_same_in_both_layouts(call):
    texts = call.format("x"), call.format(f"select(x, {TYPE})")
    mul_ir, ir_mul = (create_model("p4", f"x: grid of {TYPE}", text) for text in texts)
    ir_mul.load_state_dict(mul_ir.state_dict(), strict=False)  # Only one has a `select`.
    assert not list_relayouts(texts[0])
    assert list_relayouts(texts[1])

    def create_seeded_model(built):
        return lambda x: (torch.manual_seed(0), built(x))[1]

    assert_matches(create_seeded_model(mul_ir), create_seeded_model(ir_mul), [draw_normal(2, 22, 4, 4)])


def test_one_layer_that_needs_ir_mul_decides_for_all_that_it_is_tied_to():
    built, x = (
        create_model("p4", "x: grid of 2 * regular", "relu(x), group_pool(relu(x), max)"),
        draw_normal(1, 8, 2, 2),
    )
    first, second = built(x)
    assert torch.equal(first, x.relu())
    assert torch.equal(second, x.relu().unflatten(1, (2, 4)).amax(2))


@pytest.mark.slow
def test_norms_padding_and_resampling_compile_whole_at_any_size():
    layers = "conv(2 * regular, 3, padding=1, boundary=reflect) |> batch_norm |> pool(max, 2) |> upsample(3)"
    built = create_model("p4", "x: grid of trivial", f"x |> {layers} |> instance_norm |> layer_norm")
    compiled = torch.compile(built, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 1, 4, 6), (3, 1, 8, 4)]:
        assert_matches(compiled, built, [draw_normal(*shape)])
