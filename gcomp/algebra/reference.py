"""The reference interpreter of operations, in numpy: slow, but easy to check against the definitions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, walk
from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "product": np.multiply,
    "maximum": np.maximum,
    "power": lambda base, exponent: np.power(np.where(base < 0, np.nan, base), exponent),
    "if_at_most": lambda left, right, then, otherwise: np.where(left <= right, then, otherwise),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
}


def interpret(
    operation: Operation, inputs: Sequence[np.ndarray], indices: Sequence[np.ndarray], sizes: Sequence[int]
) -> list[np.ndarray]:
    """Return the outputs of `operation` in float64."""
    outputs = [np.zeros(shape) for shape in operation.shapes(sizes)[len(inputs) :]]
    with np.errstate(all="ignore"):  # Kernels do not report overflow either.
        if isinstance(operation, RowwiseOp):
            _run_rowwise(operation, [*inputs, *outputs], indices, sizes[0])
        else:
            _run_convolution(operation, inputs, outputs, sizes)
    return outputs


def _run_rowwise(op: RowwiseOp, arrays: list[np.ndarray], indices: Sequence[np.ndarray], rows: int) -> None:
    arrays = [np.atleast_2d(array) for array in arrays]
    row_indices: dict[Any, np.ndarray] = {"row": np.arange(rows), "shared": np.zeros(rows, int)}
    row_indices.update(enumerate(indices))

    def locate(access: StridedAccess, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        spec = op.tensors[access.tensor]
        row_access, first = spec.locate_row(access.offset)
        row_offsets, columns = np.divmod(access.offset - first + access.stride * np.arange(lanes), spec.width)
        return row_indices[row_access][:, None] + row_offsets, columns

    def get_factors(access: MatmulAccess, lanes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        left = arrays[access.rows][:, access.start : access.start + access.depth]
        columns = access.offset + access.pitch * np.arange(access.depth)[:, None] + np.arange(lanes)
        return left, arrays[access.matrix][0], columns

    def load(access: MemoryAccess, lanes: int) -> np.ndarray:
        if isinstance(access, StridedAccess):
            return arrays[access.tensor][locate(access, lanes)]
        left, matrix, columns = get_factors(access, lanes)
        return left @ matrix[columns]

    def accumulate(access: MemoryAccess, value: np.ndarray, lanes: int) -> None:
        if isinstance(access, StridedAccess):
            if access.stride == 0:  # Pairwise summation has a smaller rounding error.
                value, lanes = value.sum(axis=1, keepdims=True), 1
            np.add.at(arrays[access.tensor], locate(access, lanes), value)
            return
        left, matrix, columns = get_factors(access, lanes)
        if op.target(access) == access.rows:
            left += value @ matrix[columns].T
        else:
            matrix[columns] += left.T @ value

    for lanes, writes in op.loops:
        values: dict[Expr, Any] = {}
        for expr in walk(write.value for write in writes):
            args = [values[arg] for arg in expr.args]
            if expr.op in ("constant", "read"):
                values[expr] = load(expr.data, lanes) if expr.op == "read" else expr.data
            elif expr.op == "sum":
                values[expr] = sum(coefficient * arg for coefficient, arg in zip(expr.data, args))
            else:
                values[expr] = _FUNCTIONS[expr.op](*args)
        for access, value in writes:
            accumulate(access, np.broadcast_to(values[value], (rows, lanes)), lanes)


def _get_pixel_mask(conv: Convolution, shape: Sequence[int]) -> np.ndarray:
    offsets = np.arange(-(shape[0] // 2), shape[0] // 2 + 1)
    return abs(offsets[:, None] + offsets) <= offsets[-1] if conv.hexagonal else np.ones(shape, bool)


def _run_convolution(
    conv: Convolution, inputs: Sequence[np.ndarray], outputs: list[np.ndarray], sizes: Sequence[int]
) -> None:
    batch, source_shape, target_shape = conv.grids(sizes)
    arguments, results = dict(zip(conv.inputs, inputs)), dict(zip(conv.outputs, outputs))
    source_fields, target_fields = conv.group_fields
    mask, pixels = _get_pixel_mask(conv, source_shape), np.argwhere(_get_pixel_mask(conv, target_shape))
    # For group n, source fields are indexed (n, i), target fields (n, o), and a weight (n, i, o).
    target_axes = (batch, len(pixels), conv.target.components, conv.groups, target_fields)
    for operands in (arguments, results):
        if "target" in operands:
            operands["target"] = operands["target"].reshape(target_axes)
        if "filter" in operands:
            filters = operands["filter"]
            filters = filters.reshape(*filters.shape[:2], conv.groups, filters.shape[2] // conv.groups)
            operands["filter"] = np.einsum("woni->wnio" if conv.swapped_filter else "wino->wnio", filters)
    channel_axes = (conv.source.components, conv.groups, source_fields)
    source = np.zeros((batch, *mask.shape, *channel_axes), inputs[0].dtype)
    source[:, mask] = arguments["source"].reshape(batch, mask.sum(), *channel_axes)

    def read_tap(offset: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        position, remainder = np.divmod(pixels * conv.stride + offset, conv.divisor)
        inside = ((remainder == 0) & (position >= 0) & (position < mask.shape)).all(axis=1)
        return inside, source[:, *position[inside].T]

    def read_profile(values: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        total = np.zeros((batch, len(pixels), *channel_axes), source.dtype)
        for value, (inside, shifted) in zip(values, map(read_tap, conv.taps)):
            total[:, inside] += value * shifted
        return np.ones(len(pixels), bool), total

    reads = map(read_profile, conv.profiles.values) if conv.profiles else map(read_tap, conv.taps)
    for tap, (inside, shifted) in enumerate(reads):
        for entry in (entry for entry in conv.entries if entry.tap == tap):
            values = entry.coefficient * shifted[:, :, entry.source]
            if "target" in results:
                weight = arguments["filter"][entry.weight]
                results["target"][:, inside, entry.target] += (values.swapaxes(1, 2) @ weight).swapaxes(1, 2)
            if "filter" in results:
                target = arguments["target"][:, inside, entry.target]
                products = values.transpose(0, 2, 3, 1) @ target.swapaxes(1, 2)
                results["filter"][entry.weight] += products.sum(axis=0)
    if conv.epilogue:
        outputs[:] = interpret(conv.epilogue, [outputs[0], *inputs[2:]], [], [len(outputs[0])])
