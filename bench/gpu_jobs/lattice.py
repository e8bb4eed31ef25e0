"""Stacks of group convolutions and `resnet_p4m.geq`, beside cuDNN on the expanded filters."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import nn

import gcomp
from bench.gpu_jobs.workloads import Check, Workload, concatenate_results
from bench.inputs import EXAMPLES
from bench.measure import Settings, Work
from bench.reference_models import copy_weights, lattice
from bench.suites.lattice_stack import create_stacks
from gcomp.symbolic.groups import lattice_group

_EPSILONS = {"float32": 2**-23, "tf32": 2**-10, "bfloat16": 2**-7}


def create_workloads(
    name: str, precision: str, library: str, settings: Settings
) -> Iterator[Check | Workload]:
    """`name` is `resnet`, or a group and a field count such as `p4m-32`."""
    fp32_precision = "tf32" if precision == "tf32" else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = fp32_precision
    dtype, device = torch.bfloat16 if precision == "bfloat16" else torch.float32, settings.device
    model, reference, shape = _create_models(name, is_tiny=device.type == "cpu")
    copy_weights(model, reference)
    model, reference = model.to(device, dtype), reference.to(device, dtype)
    oracle = deepcopy(reference).double()
    layouts = {"": torch.channels_last if len(shape) == 4 else torch.channels_last_3d}
    if library == "cudnn":
        model, layouts = reference, layouts | {"channels first": torch.contiguous_format}

    def create_inputs(batch_size: int) -> list[torch.Tensor]:
        output_shape = (10,) if name == "resnet" else shape[1:]
        return [torch.randn(batch_size, *s, device=device, dtype=dtype) for s in (shape[1:], output_shape)]

    inputs, epsilon = create_inputs(2), _EPSILONS[precision]
    actual = _create_calls(model, *inputs, layouts[""], name)
    expected = _create_calls(oracle, *(tensor.double() for tensor in inputs), layouts[""], name)
    # A ReLU input that rounds across zero flips a gradient, so gradient errors scale as sqrt(epsilon).
    tolerances = {"forward": max(1e-5, 10 * epsilon), "with backward": max(2e-2, 8 * epsilon**0.5)}
    for workload_name, tolerance in tolerances.items():
        yield Check(
            workload_name,
            concatenate_results(actual[workload_name]),
            concatenate_results(expected[workload_name]),
            tolerance,
        )

    inputs = create_inputs(shape[0])
    for variant, layout in layouts.items():
        for workload_name, call in _create_calls(model, *inputs, layout, name).items():
            yield Workload(workload_name, "x".join(map(str, shape)), call, variant)


def _create_models(name: str, is_tiny: bool) -> tuple[nn.Module, nn.Module, tuple[int, ...]]:
    """gcomp's model, the reference model, and the input shape."""
    if name == "resnet":
        shape = (2, 3, 8, 8) if is_tiny else (128, 3, 32, 32)
        return gcomp.load(EXAMPLES / "resnet_p4m.geq").ResNet(), lattice.ResNet(), shape
    group_name, field_text = name.split("-")
    group, field_count = lattice_group(group_name), 2 if is_tiny else int(field_text)
    batch_size, side = (2, 4) if is_tiny else (64, 32) if group.rank == 2 else (4, 24)
    shape = (batch_size, field_count * group.order, *[side] * group.rank)
    return *create_stacks(group_name, field_count), shape


def _create_calls(
    model: nn.Module, image: torch.Tensor, grad_output: torch.Tensor, layout: torch.memory_format, name: str
) -> dict[str, Work]:
    frozen_model = deepcopy(model).eval()
    lattice.freeze(frozen_model, layout)
    image, parameters = image.clone(memory_format=layout), list(model.parameters())
    if name != "resnet":  # A stack is an inner part of a network.
        parameters.append(image.requires_grad_())
        grad_output = grad_output.contiguous(memory_format=layout)
    return {
        "forward": torch.no_grad()(lambda: [frozen_model(image)]),
        "with backward": lambda: torch.autograd.grad(model(image), parameters, grad_output),
    }
