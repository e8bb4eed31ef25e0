"""Loop nests for the ATen operations that lie between the kernels. They move little of a model's data."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import sympy

from gcomp.export.native.function import C_TYPES, FunctionBuilder, Tensor, UnsupportedExportError
from gcomp.runtime.executor import load_executable

_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "pow")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POINTWISE = {name: f"{name}({{0}}{', {1}' * (name == 'pow')})" for name in _FUNCTIONS}
_POINTWISE |= {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()}
_POINTWISE |= dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy", "scalar_tensor"), "{0}")
_POINTWISE |= dict.fromkeys(("copy", "fill", "full", "full_like"), "{1}")
_POINTWISE |= dict.fromkeys(("empty", "empty_strided", "empty_permuted", "zero"), "0")
_POINTWISE |= {"add": "{0} + {alpha} * {1}", "sub": "{0} - {alpha} * {1}", "mul": "{0} * {1}", "neg": "-{0}"}
_POINTWISE |= {"div": "({type}){0} / {1}", "reciprocal": "1 / ({type}){0}", "rsqrt": "1 / sqrt({0})"}
_POINTWISE |= {"maximum": "MAX({0}, {1})", "minimum": "MIN({0}, {1})", "abs": "MAX({0}, -{0})"}
_POINTWISE |= {"clamp": "{0}", "relu": "MAX({0}, 0)", "sign": "({0} > 0) - ({0} < 0)"}
_POINTWISE |= {"sigmoid": "1 / (1 + exp(-{0}))", "where": "{0} ? {1} : {2}", "isnan": "{0} != {0}"}
_POINTWISE |= {"logical_not": "!{0}", "logical_and": "{0} && {1}", "logical_or": "{0} || {1}"}
_POINTWISE |= {
    "bitwise_not": "sizeof({0}) == 1 ? !{0} : ~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
}
_POINTWISE |= {
    "remainder": "FLOOR_MOD({0}, {1})",
    "floor_divide": "FLOOR_DIV({0}, {1})",
    "isinf": "isinf({0})",
}
# The initial value, and the combination of the partial result with a term
_REDUCTIONS = {"sum": (0, "{} + {}"), "mean": (0, "{} + {}"), "prod": (1, "{} * {}"), "any": (0, "{} || {}")}
_REDUCTIONS |= {"amax": (-math.inf, "MAX({}, {})"), "amin": (math.inf, "MIN({}, {})")}  # type: ignore[dict-item]
_EMITTERS: dict[str, Callable[..., None]] = {}


def is_in_place(target: Any) -> bool:
    return hasattr(target, "overloadpacket") and target.overloadpacket.__name__.endswith("_")


def emit_operation(
    f: FunctionBuilder, target: Any, result: Any, arguments: Sequence[Any], options: Any
) -> None:
    """Emit `result = target(*arguments, **options)`. An operation in place is emitted as its pure form."""
    name = getattr(target, "overloadpacket", target).__name__.removesuffix("_")
    name = {"aten.min.default": "amin", "aten.max.default": "amax"}.get(str(target), name)
    options = {key: x for key, x in options.items() if key not in ("dtype", "layout", "device", "pin_memory")}
    if name in _EMITTERS:
        _EMITTERS[name](f, result, *arguments, **options)
    elif name in _REDUCTIONS:
        _emit_reduction(f, name, result, *arguments, **options)
    elif name in _POINTWISE and not options.get("rounding_mode"):
        _emit_pointwise(f, name, result, arguments, options)
    else:
        raise UnsupportedExportError(target)


def _register[Emitter: Callable[..., None]](*names: str) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        _EMITTERS.update(dict.fromkeys(names, emitter))
        return emitter

    return register


def _emit_pointwise(
    f: FunctionBuilder, name: str, out: Tensor, arguments: Sequence[Any], options: Any
) -> None:
    template = _POINTWISE[name]
    operands = {"alpha": 1} | options | {str(number): x for number, x in enumerate(arguments)}
    if name == "clamp":
        operands = {"min": None, "max": None} | dict(zip(("min", "max"), arguments[1:])) | operands
        for bound, macro in (("min", "MAX"), ("max", "MIN")):
            template = template if operands[bound] is None else f"{macro}({template}, {{{bound}}})"
    # As in torch, a Python number takes the precision of the tensors.
    reals = [x.dtype for x in (out, *arguments) if isinstance(x, Tensor) and x.dtype.is_floating_point]
    cast = f"({C_TYPES[reals[0]]})" if reals else ""
    with f.loop(out.shape, out.strides) as indices:

        def print_operand(match: re.Match[str]) -> str:
            x = operands[match[1]]
            return f"({cast * (not isinstance(x, Tensor))}{f.print_operand(x, indices)})"

        value = re.sub(r"{(\w+)}", print_operand, template.replace("{type}", C_TYPES[out.dtype]))
        f.store(out, indices, value)


def _emit_reduction(
    f: FunctionBuilder, name: str, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False
) -> None:
    rank, (initial, template) = len(x.shape), _REDUCTIONS[name]
    axes = sorted(
        {axis % max(rank, 1) for axis in ([dim] if isinstance(dim, int) else dim or range(rank))}
        & {*range(rank)}
    )
    with f.loop(out.shape) as outer:
        # Long sums are accurate in float64.
        total_type = "double" if out.dtype.is_floating_point else C_TYPES[out.dtype]
        f.lines.append(f"{total_type} total = {f.print_scalar(initial)};")
        with f.loop([x.shape[axis] for axis in axes]) as inner:
            indices = [index for axis, index in enumerate(outer) if not (keepdim and axis in axes)]
            for axis, index in zip(axes, inner):
                indices.insert(axis, index)
            f.lines.append(f"total = {template.format('total', f.print_element(x, indices))};")
        divisor = f.print_scalar(sympy.Mul(*(x.shape[axis] for axis in axes if name == "mean")))
        f.lines.append(f"{f.print_element(out, outer)} = total / {divisor};")


def _select_range(x: Tensor, axis: int, start: Any, length: Any, step: Any = 1) -> Tensor:
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = sympy.S(length), x.strides[axis] * step
    return x._replace(shape=tuple(shape), strides=tuple(strides), offset=x.offset + start * x.strides[axis])


def _check_index(f: FunctionBuilder, index: str, extent: Any) -> str:
    f.require(f"0 <= {index} && {index} < {f.print_scalar(extent)}", "INVALID_INDEX")
    return index


@_register("run")
def _emit_kernel(
    f: FunctionBuilder, out: list[Tensor], tensors: list[Tensor], sizes: Any, program: str
) -> None:
    f.call_kernel(load_executable(program).program.kernels[0].operation, tensors, out, sizes)


@_register("checked_index")
def _emit_index_check(f: FunctionBuilder, out: Tensor, index: Tensor, count: Any, *_: Any) -> None:
    with f.loop(out.shape) as indices:
        f.store(out, indices, _check_index(f, f.print_element(index, indices), count))


@_register("sorted_index")
def _emit_sort(f: FunctionBuilder, out: Sequence[Tensor], index: Tensor, count: Any) -> None:
    copy, error_count = f.allocate(out[0]), f.allocate(out[0]._replace(shape=(), strides=()))
    f.call_kernel(None, [index], [copy, *out, error_count], [index.shape[0], count])
    f.release(copy.buffer)


@_register("sort")
def _emit_byte_sort(f: FunctionBuilder, out: Sequence[Tensor], x: Tensor, **options: Any) -> None:
    if x.dtype.itemsize > 1 or len(x.shape) != 1 or options.get("descending"):
        raise UnsupportedExportError("a sort, except of a vector of bytes")
    keys, starts = f.allocate(out[1]), f.allocate(out[1]._replace(shape=(257,)))
    f.assign(keys, x)
    _emit_sort(f, (out[1], starts), keys, 256)
    _emit_gather(f, out[0], x, 0, out[1])


@_register("_assert_async")
def _emit_assertion(f: FunctionBuilder, out: None, condition: Tensor, *_: Any) -> None:
    f.require(f.print_element(condition, ()), "FAILED_CHECK")


@_register("arange")
def _emit_range(f: FunctionBuilder, out: Tensor, *bounds: Any) -> None:
    start, _, step = map(f.print_scalar, (*(0,) * (len(bounds) == 1), *bounds, 1)[:3])
    with f.loop(out.shape) as (index,):
        f.lines.append(f"{f.print_element(out, [index])} = {start} + {index} * {step};")


@_register("cat")
def _emit_concatenation(f: FunctionBuilder, out: Tensor, tensors: list[Tensor], dim: int = 0) -> None:
    start = 0
    for x in tensors:
        if len(x.shape) == len(out.shape):  # torch accepts an empty vector at any rank.
            f.assign(_select_range(out, dim, start, x.shape[dim]), x)
            start += x.shape[dim]


@_register("flip")
def _emit_flip(f: FunctionBuilder, out: Tensor, x: Tensor, dims: list[int]) -> None:
    for axis in dims:
        x = _select_range(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    f.assign(out, x)


@_register("constant_pad_nd")
def _emit_padding(f: FunctionBuilder, out: Tensor, x: Tensor, pad: list[Any], value: Any = 0) -> None:
    f.assign(out, value)
    for axis, before, after in zip(range(-1, -len(x.shape) - 1, -1), pad[::2], pad[1::2]):
        length = x.shape[axis] + sympy.Min(before, 0) + sympy.Min(after, 0)
        x = _select_range(x, axis, sympy.Max(-before, 0), length)
        out = _select_range(out, axis, sympy.Max(before, 0), length)
    f.assign(out, x)


@_register("slice_scatter")
def _emit_slice_scatter(
    f: FunctionBuilder,
    out: Tensor,
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Any = 0,
    end: Any = None,
    step: int = 1,
) -> None:
    f.assign(out, x)
    start = sympy.S(start or 0)
    f.assign(
        _select_range(
            out, dim, start + (out.shape[dim] if start.is_negative else 0), source.shape[dim], step
        ),
        source,
    )


@_register("mm", "bmm")
def _emit_matmul(f: FunctionBuilder, out: Tensor, left: Tensor, right: Tensor) -> None:
    f.assign(out, 0)
    with f.loop([*left.shape, right.shape[-1]]) as (*batch, row, inner, column):
        factors = f.print_element(left, [*batch, row, inner]), f.print_element(right, [*batch, inner, column])
        f.lines.append(f"{f.print_element(out, [*batch, row, column])} += {' * '.join(factors)};")


def _address_by_axis(f: FunctionBuilder, x: Tensor, dim: int, index: Tensor, indices: list[str]) -> list[str]:
    """Return `indices` with the entry of `index` at the axis `dim`. A vector `index` runs along that axis."""
    entry = f.print_element(index, indices if len(index.shape) == len(indices) else [indices[dim]])
    return [
        _check_index(f, entry, x.shape[dim]) if axis == dim % len(indices) else i
        for axis, i in enumerate(indices)
    ]


@_register("gather", "index_select")
def _emit_gather(f: FunctionBuilder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    with f.loop(out.shape) as indices:
        f.store(out, indices, f.print_element(x, _address_by_axis(f, x, dim, index, indices)))


@_register("scatter_reduce")
def _emit_scatter(
    f: FunctionBuilder,
    out: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "",
    include_self: bool = True,
) -> None:
    if reduce == "mean" or not include_self:
        raise UnsupportedExportError("scatter_reduce with a mean, or without the initial values")
    f.assign(out, x)
    with f.loop(index.shape) as indices:
        target, term = (
            f.print_element(out, _address_by_axis(f, x, dim, index, indices)),
            f.print_operand(source, indices),
        )
        f.lines.append(f"{target} = {_REDUCTIONS[reduce][1].format(target, term) if reduce else term};")


_EMITTERS |= {"scatter": _emit_scatter, "scatter_add": partial(_emit_scatter, reduce="sum")}


def _address_by_tensors(
    f: FunctionBuilder, x: Tensor, tensors: Sequence[Tensor | None], indices: list[str]
) -> list[str]:
    """Return the position in `x` of the element of `x[tensors]` at `indices`."""
    selectors = {axis: tensor for axis, tensor in enumerate(tensors) if tensor}
    if any(tensor.dtype.itemsize == 1 for tensor in selectors.values()):
        raise UnsupportedExportError("indexing by a mask")
    rank, first = max(len(tensor.shape) for tensor in selectors.values()), min(selectors)
    first *= max(selectors) - first < len(selectors)  # Axes that are not adjacent move to the front.
    position = indices[:first] + indices[first + rank :]
    for axis, tensor in selectors.items():
        entry = f.print_element(tensor, indices[first : first + rank])
        wrapped = f"({entry} + ({entry} < 0) * {f.print_scalar(x.shape[axis])})"
        position.insert(axis, _check_index(f, wrapped, x.shape[axis]))
    return position


@_register("index", "_unsafe_index")
def _emit_indexing(f: FunctionBuilder, out: Tensor, x: Tensor, tensors: Sequence[Tensor | None]) -> None:
    with f.loop(out.shape) as indices:
        f.store(out, indices, f.print_element(x, _address_by_tensors(f, x, tensors, indices)))


@_register("index_put", "_unsafe_index_put")
def _emit_indexed_assignment(
    f: FunctionBuilder,
    out: Tensor,
    x: Tensor,
    tensors: Sequence[Tensor | None],
    source: Tensor,
    accumulate: bool = False,
) -> None:
    axes = [axis for axis, tensor in enumerate(tensors) if tensor]
    if axes[-1] - axes[0] >= len(axes):
        raise UnsupportedExportError("an assignment through indices of axes that are not adjacent")
    extents = zip_longest(*(tensor.shape[::-1] for tensor in tensors if tensor), fillvalue=1)
    index_shape = [next((n for n in group if n != 1), 1) for group in extents][::-1]
    f.assign(out, x)
    with f.loop([*x.shape[: axes[0]], *index_shape, *x.shape[axes[-1] + 1 :]]) as indices:
        target = f.print_element(out, _address_by_tensors(f, x, tensors, indices))
        f.lines.append(f"{target} {'+' * accumulate}= {f.print_element(source, indices)};")


@_register("max_pool2d_with_indices", "max_pool3d_with_indices")
def _emit_max_pool(f: FunctionBuilder, out: Sequence[Tensor], x: Tensor, *window: Any) -> None:
    _emit_pool(f, "amax", out[0], x, *window)


@_register("avg_pool2d", "avg_pool3d")
def _emit_mean_pool(f: FunctionBuilder, out: Tensor, x: Tensor, *window: Any) -> None:
    _emit_pool(f, "mean", out, x, *window)


def _emit_pool(
    f: FunctionBuilder,
    name: str,
    out: Tensor,
    x: Tensor,
    size: Any,
    stride: Any = None,
    padding: Any = (0, 0, 0),
    *options: Any,
) -> None:
    if options:
        raise UnsupportedExportError(f"a pool with the options {options}")
    initial, template = _REDUCTIONS[name]
    f.assign(out, initial)
    with f.loop([out.shape[0], *out.shape[2:], *size]) as (batch, *indices):
        pixel, tap = indices[: len(size)], indices[len(size) :]
        source = [
            f"({i} * {step} + {k} - {pad})" for i, k, step, pad in zip(pixel, tap, stride or size, padding)
        ]
        bounds = (f"0 <= {i} && {i} < {f.print_scalar(n)}" for i, n in zip(source, x.shape[2:]))
        f.lines.append(f"if ({' && '.join(bounds)})")
        with f.loop(out.shape[1:2]) as (channel,):
            target, term = (
                f.print_element(out, [batch, channel, *pixel]),
                f.print_element(x, [batch, channel, *source]),
            )
            term += f" / {math.prod(size)}" * (name == "mean")
            f.lines.append(f"{target} = {template.format(target, term)};")
