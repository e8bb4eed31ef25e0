"""Decides whether kernels accept the arguments of a call. The host's code handles all other calls."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from gcomp.support.torch_internals import FakeTensor, FunctionalTensor

FLOAT_DTYPES = (torch.float32, torch.float64)
DEVICE_TYPES = ("cpu", "cuda") if find_spec("triton") else ("cpu",)
_INDEX_DTYPES = (torch.int32, torch.int64)
# Tracers substitute the last two.
_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

Shape = tuple[int | str | EllipsisType, ...]


class Operand(NamedTuple):
    """In `shape`, a string names a size that all operands must agree on, and a leading `...` matches any
    number of axes."""

    name: str
    value: Any
    shape: Shape
    is_index: bool = False


def find_operand_mismatch(operands: Sequence[Operand], weights: Iterable[torch.Tensor]) -> str | None:
    """The first reason why kernels cannot take `operands` with `weights`, or None."""
    if not operands:
        return None
    first = operands[0]
    sizes: dict[str, Any] = {}
    for name, value, shape, is_index in operands:
        if not _is_dense_tensor(value):
            return f"{name} was not a dense tensor of a standard class"
        if value.device.type not in DEVICE_TYPES:
            return f"{name} was on the device type {value.device.type}, which has no back end"
        if value.dtype not in (_INDEX_DTYPES if is_index else FLOAT_DTYPES):
            return f"{name} had the dtype {value.dtype}"
        if value.device != first.value.device or not (is_index or value.dtype == first.value.dtype):
            return f"{name} and {first.name} differed in dtype or device"
        if not _matches_shape(value.shape, shape, sizes):
            return f"{name} had a shape that the kernels do not take"
    dtype, device = first.value.dtype, first.value.device
    for weight in weights:
        if not _is_dense_tensor(weight):
            return "a parameter was not a dense tensor of a standard class"
        if weight.dtype != dtype or weight.device != device:
            return f"a parameter and {first.name} differed in dtype or device"
    return None


def _is_dense_tensor(value: Any) -> bool:
    return type(value) in _TENSOR_TYPES and value.layout == torch.strided and not value.is_nested


def _matches_shape(actual: Sequence[int], expected: Sequence[Any], sizes: dict[str, Any]) -> bool:
    if expected[0] is ...:
        expected = expected[1:]
        actual = actual[max(len(actual) - len(expected), 0) :]
    if len(actual) != len(expected):
        return False
    for size, required in zip(actual, expected):
        if size != (sizes.setdefault(required, size) if isinstance(required, str) else required):
            return False
    return True
