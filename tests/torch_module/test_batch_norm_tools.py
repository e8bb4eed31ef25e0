"""What torch's tools do to its own batch norm, they do to a model's."""

import pytest
import torch
from torch.func import functional_call, grad, replace_all_batch_norm_modules_
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import checkpoint

from tests.oracles.compare import assert_close
from tests.specs import draw_normal, format_spec, load_package


@pytest.fixture(params=["alone", "fused"])
def pair(request):
    """After a convolution, the norm is a part of its kernel."""
    result = (
        "batch_norm(x)" if request.param == "alone" else "x |> conv(2 * trivial, 1, bias=false) |> batch_norm"
    )
    ours = load_package(format_spec("p1", "x: grid of 2 * trivial", result)).M().double()
    if request.param == "fused":
        ours.conv_1.weight.data[0] = torch.eye(2)
    return ours, torch.nn.Sequential(torch.nn.BatchNorm2d(2)).double()


def find_norm(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm))


def create_checkpointed_step(reentrant):
    return lambda model, x: checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()


def run_with_momentum(model, x):
    find_norm(model).momentum = 0.7
    model(x)


def run_frozen(model, x):
    find_norm(model).eval()
    model(x)


def run_update_bn(model, x):
    model(x)
    update_bn([x, 2 * x, x + 1], model)


def run_converted(model, x):
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)(x)


@pytest.mark.parametrize(
    "use",
    [
        create_checkpointed_step(False),
        create_checkpointed_step(True),
        run_with_momentum,
        run_frozen,
        run_update_bn,
        run_converted,
    ],
)
def test_the_running_statistics_move_as_torchs(pair, use):
    x = draw_normal(3, 2, 2, 2).requires_grad_()
    for model in pair:
        use(model, x)
    for name in ("running_mean", "running_var"):
        assert_close(*(getattr(find_norm(model), name) for model in pair))


@pytest.mark.parametrize("training", [False, True])
def test_without_running_statistics_it_trains_under_torch_func(pair, training):
    x = draw_normal(2, 3, 2, 2, 2)
    for model in pair:
        replace_all_batch_norm_modules_(model).train(training)
    assert_close(*(torch.vmap(grad(lambda x, m=m: functional_call(m, {}, x).sin().sum()))(x) for m in pair))
    assert pair[0](x[0, :0]).shape == (0, 2, 2, 2)


def test_the_epsilon_cannot_be_set(pair):
    with pytest.raises(AttributeError, match="eps"):
        find_norm(pair[0]).eps = 1e-3


def test_synchronising_changes_no_checkpoint(pair):
    state = pair[0].state_dict()
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(pair[0])
    assert list(converted.state_dict()) == list(state) and "synchronized" in repr(converted)


def test_a_half_model_counts_more_rows_than_its_type_holds():
    model = load_package(format_spec("O3", "x: 0e", "batch_norm(x)")).M().half()
    result = model(torch.tensor([[3.0], [5.0]], dtype=torch.float16).repeat(50_000, 1))
    assert result[:2].tolist() == [[-1], [1]]
