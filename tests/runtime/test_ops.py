"""The kernels as torch ops, against the same functions in plain torch."""

from itertools import product

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bench.reference_models.lattice import GroupConv
from gcomp.algebra.expression import MatmulAccess, StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.convolution import lower_convolution
from gcomp.runtime.index import prepare_index
from gcomp.runtime.ops import define, list_kernel_calls
from gcomp.symbolic.groups import lattice_group
from gcomp.symbolic.representations import regular
from gcomp.symbolic.types import Summand

SENDERS, RECEIVERS = torch.tensor([4, 0, 0, 2, 1, 4, 3]), torch.tensor([3, 3, 0, 1, 0, 3, 1])


def create_message_op(gathered):
    value = apply("tanh", read(MatmulAccess(1, 0, 3, 2, 0, 4)) * read(StridedAccess(0, 0)))
    x, out = (OperandSpec(4, 0), OperandSpec(4, 1)) if gathered else (OperandSpec(4), OperandSpec(4))
    inputs = (x, OperandSpec(3), OperandSpec(12, "shared"))
    return RowwiseOp(
        "message", inputs, (out,), (make_loop(4, [(StridedAccess(3, 0), value)]),), index_count=2 * gathered
    )


def create_graph_case():
    def run_reference(x, h, w):
        return x.new_zeros(4, 4).index_add(0, RECEIVERS, torch.tanh(h @ w.view(3, 4) * x[SENDERS]))

    indices = (*prepare_index(SENDERS, 5, "senders"), *prepare_index(RECEIVERS, 4, "receivers"))
    return create_message_op(True), (*indices, [7, 5, 4]), run_reference


def create_rows_case():
    return create_message_op(False), ([7],), lambda x, h, w: torch.tanh(h @ w.view(3, 4) * x)


def create_grid_case():
    layer = GroupConv(4, 1, 1, 3, padding=1, bias=False)

    def run_reference(x, w):
        image = torch.func.functional_call(layer, {"weight": w}, x.T.reshape(1, 4, 2, 3))
        return image.reshape(4, 6).T

    group = lattice_group("p4")
    field = Summand(1, regular(group))
    return (
        lower_convolution(group, field, field, (3, 3), (1, 1), (1, 1), (1, 1)),
        ([1, 2, 3, 2, 3],),
        run_reference,
    )


class Case:
    def __init__(self, operation, other_arguments, run_reference):
        self.op, self.other_arguments, self.run_reference = define(operation), other_arguments, run_reference
        shapes = operation.shapes(other_arguments[-1])[: len(operation.inputs)]
        self.inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)

    def run_gcomp(self, *inputs):
        return self.op(*inputs, *self.other_arguments)

    def assert_same(self, transform, *inputs):
        inputs = inputs or self.inputs
        torch.testing.assert_close(
            transform(self.run_gcomp)(*inputs), transform(self.run_reference)(*inputs), rtol=1e-12, atol=1e-12
        )


@pytest.fixture(params=[create_graph_case, create_rows_case, create_grid_case])
def case(request):
    return Case(*request.param())


def reduce_to_scalar(function):
    return lambda *inputs: function(*inputs).sin().sum()


def create_force_training_step(function):
    def step(*inputs):
        (forces,) = torch.autograd.grad(reduce_to_scalar(function)(*inputs), inputs[0], create_graph=True)
        return torch.autograd.grad(forces.square().sum(), inputs)

    return step


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if list_kernel_calls(op, args):
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_the_op_and_its_derivatives_pass_opcheck(case):
    with Recorder() as recorder:
        create_force_training_step(case.run_gcomp)(*case.inputs)
    assert len(recorder.calls) >= 3
    for op, (tensors, *other_arguments) in {args[2]: (op, args) for op, args in recorder.calls}.values():
        fresh = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        assert set(torch.library.opcheck(op, (fresh, *other_arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("outer", "inner"), list(product([jacfwd, jacrev], repeat=2)))
def test_nested_transforms_are_right(case, outer, inner):
    case.assert_same(lambda f: outer(inner(reduce_to_scalar(f), 0), (0, 1)))


def test_three_nested_forward_modes_are_right(case):
    def differentiate_along_ones(f):
        return lambda *inputs: torch.func.jvp(f, inputs, tuple(map(torch.ones_like, inputs)))[1]

    case.assert_same(
        lambda f: differentiate_along_ones(
            differentiate_along_ones(differentiate_along_ones(reduce_to_scalar(f)))
        )
    )


@pytest.mark.parametrize("argument", [0, -1])
def test_vmap_takes_any_argument_and_axis(case, argument):
    inputs, axes = list(case.inputs), [None] * len(case.inputs)
    inputs[argument], axes[argument] = torch.randn(*inputs[argument].shape, 3, dtype=torch.float64), -1
    case.assert_same(lambda f: vmap(f, tuple(axes)), *inputs)
    case.assert_same(lambda f: vmap(grad(reduce_to_scalar(f), (0, 1)), tuple(axes)), *inputs)


def test_weight_gradient_of_the_squared_hessian_vector_product(case):
    def transform(f):
        def compute_squared_norm(*inputs):
            slope = grad(lambda *a: (grad(reduce_to_scalar(f))(*a) * case.inputs[0].detach()).sum())
            return slope(*inputs).square().sum()

        return grad(compute_squared_norm, len(case.inputs) - 1)

    case.assert_same(transform)


def test_a_double_backward_can_be_traced(case):
    traced = make_fx(create_force_training_step(case.run_gcomp))(*case.inputs)
    fresh = [torch.randn_like(x).requires_grad_() for x in case.inputs]
    torch.testing.assert_close(traced(*fresh), create_force_training_step(case.run_reference)(*fresh))


def test_checkpointing_and_inference_mode(case):
    case.assert_same(lambda f: create_force_training_step(lambda *a: checkpoint(f, *a, use_reentrant=False)))
    case.assert_same(torch.inference_mode())


def test_any_strides_are_accepted(case):
    def make_strided(x):
        return torch.randn(x.numel() * 2 + 1, dtype=x.dtype)[1::2].view(x.shape)

    def make_misaligned(x):
        return torch.randn(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)

    for layout in (make_strided, make_misaligned, lambda x: x.flatten()[0].expand(x.shape), torch._neg_view):
        case.assert_same(lambda f: f, *map(layout, case.inputs))


def test_autocast_takes_mixed_types(case):
    first, *others = (x.detach().float() for x in case.inputs)
    with torch.autocast("cpu"):
        result = case.run_gcomp(first.bfloat16(), *others)
    torch.testing.assert_close(result, case.run_reference(first.bfloat16().float(), *others))


def test_only_the_gradients_that_are_asked_for_are_computed(case):
    result = reduce_to_scalar(case.run_gcomp)(*case.inputs)
    with Recorder() as recorder:
        torch.autograd.grad(result, case.inputs[0])
    assert [len(op.outputs) for call in recorder.calls for op, _ in list_kernel_calls(*call)] == [1]


def test_arguments_that_do_not_fit_are_refused(case):
    first, *others = case.inputs
    for wrong in (first[1:], first[:, 1:], first.flatten(), first.float()):
        with pytest.raises(ValueError, match="should be"):
            case.run_gcomp(wrong, *others)
    with pytest.raises(TypeError, match="floating-point"):
        case.run_gcomp(*(x.detach().long() for x in case.inputs))


@pytest.mark.parametrize("garbage", [-1, 2**40, -(2**63)])
def test_a_forged_index_reaches_no_other_memory(backend, device, garbage):
    if backend == "reference":
        pytest.skip("numpy checks its own indices")
    operation, (*indices, sizes), _ = create_graph_case()
    inputs = [torch.zeros(shape, device=device, requires_grad=True) for shape in operation.shapes(sizes)[:3]]
    for number in range(len(indices)):
        forged = [torch.full_like(x, garbage) if n == number else x for n, x in enumerate(indices)]
        result = define(operation)(*inputs, *(x.to(device) for x in forged), sizes)
        assert [g.shape for g in torch.autograd.grad(result.sum(), inputs)] == [x.shape for x in inputs]
