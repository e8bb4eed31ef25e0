"""Every layer under torch's tools that trace nothing."""

import copy
import pickle

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import gcomp
from tests.oracles.compare import assert_close
from tests.stored.fixtures import (
    build_model,
    compute_loss,
    draw_arguments,
    flatten_all,
    is_real,
    map_floating,
    run_with_gradients,
)


def bind_non_floating(model, values):
    """The model as a function of its weights and real arguments, and those."""

    def function(weights, reals):
        given = iter(reals)
        return flatten_all(functional_call(model, weights, map_floating(lambda _: next(given), values)))

    return function, {name: w.detach() for name, w in model.named_parameters()}, list(filter(is_real, values))


def test_forward_and_reverse_transforms_agree_with_autograd(model):
    values = draw_arguments(model)
    function, *point = bind_non_floating(model, values)
    weights, reals = grad(lambda *at: compute_loss(function(*at)), (0, 1))(*point)
    expected = run_with_gradients(model, model.parameters(), values)[1]
    assert_close(flatten_all([reals, weights]), expected)
    _, gradient = jvp(lambda *at: compute_loss(function(*at)), tuple(point), (weights, reals))
    assert_close(gradient, expected.square().sum())


def test_forward_over_reverse_is_reverse_over_reverse(model):
    function, weights, reals = bind_non_floating(model, draw_arguments(model, rows=2))
    first, direction = (
        grad(lambda at: compute_loss(function(weights, at))),
        [torch.randn_like(x) for x in reals],
    )
    expected = grad(lambda at: flatten_all(first(at)) @ flatten_all(direction))(reals)
    assert_close(flatten_all(jvp(first, (reals,), (direction,))[1]), flatten_all(expected))


def test_vmap_gives_each_member_of_an_ensemble_its_own_gradients(model):
    function, *point = bind_non_floating(model, draw_arguments(model, rows=2))
    members = [point, torch.utils._pytree.tree_map(lambda x: 0.9 * x, point)]
    gradient = grad(lambda *at: compute_loss(function(*at)), (0, 1))
    stacked = torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *members)
    actual = vmap(lambda *at: flatten_all(gradient(*at)))(*stacked)
    assert_close(actual, torch.stack([flatten_all(gradient(*member)) for member in members]))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_takes_half_arguments(model, half, training):
    model.float().train(training)
    values = map_floating(lambda x: x.to(half), draw_arguments(model))
    torch.manual_seed(1)
    expected, _ = run_with_gradients(model, model.parameters(), map_floating(torch.Tensor.float, values))
    torch.manual_seed(1)
    actual, gradients = run_with_gradients(torch.autocast("cpu", half)(model), model.parameters(), values)
    assert (actual - expected).norm() < 8 * torch.finfo(half).eps * expected.norm()
    assert gradients.isfinite().all()
    with pytest.raises(TypeError, match=r"should be torch\.float32"):
        model(*values)


def test_autocast_leaves_float64_unchanged():
    model = build_model("sets")
    with torch.autocast("cpu"), pytest.raises(TypeError, match=r"should be torch\.float64"):
        model(*map_floating(torch.Tensor.bfloat16, draw_arguments(model)))


def test_the_modules_of_nn_follow_a_layer_that_autocast_narrows():
    first, second = torch.nn.Linear(3, 4), gcomp.nn.Linear("4x0e", "2x0e")
    with torch.autocast("cpu"):
        hidden = first(torch.randn(5, 3))
        result = second(hidden)
    assert_close(result, second(hidden.float()))


def test_a_table_rejects_a_half_model():
    model = build_model("tables").bfloat16()
    with pytest.raises(TypeError, match="use float32, or autocast"):
        model(*map_floating(torch.Tensor.bfloat16, draw_arguments(model)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(model, reentrant):
    values, gradients = map_floating(torch.Tensor.requires_grad_, draw_arguments(model)), []

    def run_under_hooks(*given):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            return model(*given)

    functions = (
        model.train(),
        run_under_hooks,
        lambda *given: checkpoint(model, *given, use_reentrant=reentrant),
    )
    for function in functions:
        torch.manual_seed(1)
        model.zero_grad()
        compute_loss(function(*values)).backward()
        gradients.append(flatten_all([weight.grad for weight in model.parameters()]))
    plain, hooked, checkpointed = gradients
    # Under hooks each kernel is a node of its own, so autograd sums the terms of a gradient in its own order.
    assert torch.equal(checkpointed, plain if reentrant else hooked)
    assert_close(hooked, plain)


def test_inference_mode_leaves_nothing_that_breaks_training(model):
    values = draw_arguments(model)
    with torch.inference_mode():
        inferred = flatten_all(model(*values))
    assert_close(inferred, run_with_gradients(model, model.parameters(), values)[0])


@pytest.mark.parametrize("training", [False, True])
def test_a_model_made_on_the_meta_device_gives_shapes_and_materializes(model, training):
    values = draw_arguments(model)
    with torch.device("meta"):
        late = type(model)().double().train(training)
    shaped = run_with_gradients(late, late.parameters(), [value.to("meta") for value in values])
    assert shaped[0].is_meta and shaped[0].shape == flatten_all(model(*values)).shape
    late.to_empty(device="cpu")
    torch.manual_seed(1)
    late.float().reset_parameters()
    torch.manual_seed(1)
    assert torch.equal(flatten_all(late.state_dict()), flatten_all(type(model)().state_dict()))


def test_each_submodule_resets_its_own_weights(model):
    state = copy.deepcopy(model.state_dict())
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    for module in list(model.modules())[1:]:
        module.reset_parameters()
    assert flatten_all(model.state_dict()).isfinite().all() and list(model.state_dict()) == list(state)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("sizes", [{"rows": 0, "nodes": 0, "edges": 0}, {"edges": 0}], ids=["all", "edges"])
def test_empty_arguments_give_finite_results_and_every_gradient(model, sizes, training):
    results, gradients = run_with_gradients(
        model.train(training), model.parameters(), draw_arguments(model, **sizes)
    )
    assert flatten_all([results, gradients, model.state_dict()]).isfinite().all()
    assert bool(results.numel()) == ("rows" not in sizes) and (results.numel() or not gradients.any())


def test_any_strides_give_the_same_values_and_gradients(model):
    values = draw_arguments(model)
    scattered = map_floating(lambda x: torch.stack([x, x], -1).transpose(0, 1).contiguous(), values)
    scattered = map_floating(lambda x: x.transpose(0, 1)[..., 1], scattered)
    for pair in zip(*(run_with_gradients(model, model.parameters(), v) for v in (scattered, values))):
        assert_close(*pair)


def test_copies_are_independent_and_give_the_same_bits(model):
    values = draw_arguments(model)
    model.train()(*values)
    restored = type(model)().double().eval()
    restored.load_state_dict(dict(model.state_dict()))
    expected = flatten_all(model.eval()(*values))
    others = [restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.data.mul_(2)
    assert not torch.equal(flatten_all(model(*values)), expected)
    assert all(
        type(other) is type(model) and torch.equal(flatten_all(other(*values)), expected) for other in others
    )
