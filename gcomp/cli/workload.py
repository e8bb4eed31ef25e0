"""The kernels of the forward and backward programs that using a model calls.

Autograd decides which backward programs those are, so the model runs on meta tensors, which hold no data.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from gcomp.algebra.operation import Operation
from gcomp.runtime import ops
from gcomp.runtime.model import Model
from gcomp.runtime.samples import SampleSizes, draw_sample_inputs, select_differentiated_inputs
from gcomp.support.diagnostics import SpecError
from gcomp.support.torch_internals import TorchDispatchMode, pytree

DEFAULT_SIZES = SampleSizes()


class KernelCall(NamedTuple):
    operation: Operation
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in zip(self.operation.size_names, self.sizes))
        return f"{self.operation.name} at {sizes}"


def list_kernel_calls(package: ModuleType, sizes: SampleSizes = DEFAULT_SIZES) -> list[KernelCall]:
    """The first call of each operation in inference, a training step, input gradients (forces) and a step
    that trains on those: for each model of a built package, in train mode and in eval mode."""
    with torch.device("meta"), _Recorder() as recorder:
        for name in package.__all__:
            model = getattr(package, name)()
            for training in (True, False):
                try:
                    _run_scenarios(model.train(training), sizes)
                except ValueError as error:
                    fix = "declare the size of each grid, as in `grid[32, 32]`"
                    raise SpecError(name, f"found no sizes at which to run it: {error}", fix) from error
    return list(recorder.calls.values())


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, KernelCall] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for operation, sizes in ops.list_kernel_calls(op, args):
            self.calls.setdefault(operation, KernelCall(operation, sizes))
        return op(*args, **(kwargs or {}))


def _run_scenarios(model: Model, sizes: SampleSizes) -> None:
    arguments = draw_sample_inputs(model, sizes)
    with torch.no_grad():
        model(*arguments)
    _run_backward(pytree.tree_leaves(model(*arguments)))

    inputs = [x.requires_grad_() for x in select_differentiated_inputs(model, arguments)]
    for trains_on_forces in (False, True):
        outputs = pytree.tree_leaves(model(*arguments))
        sums = [output.sum() for output in outputs if output.requires_grad]
        if inputs and sums:
            forces = torch.autograd.grad(sums, inputs, create_graph=trains_on_forces, materialize_grads=True)
            if trains_on_forces:
                _run_backward([*outputs, *forces])


def _run_backward(results: Sequence[torch.Tensor]) -> None:
    torch.autograd.backward([result.square().sum() for result in results if result.requires_grad])
