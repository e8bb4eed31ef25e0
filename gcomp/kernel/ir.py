"""The kernel IR. A value is a scalar or a block: a Triton tensor on a GPU, a vector register on a CPU.

Values form pure expressions, which a printer evaluates at their first use. Loads and variable reads depend
on the program point, so they are valid only after their `Define`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np

from gcomp.support.traversal import postorder

# `real` is the arithmetic type: float64 for float64 data, otherwise float32.
# `half` is float16, for the operands of `dot` only.
Kind = Literal["real", "half", "index", "mask"]
# `data` is the dtype of the user's tensors. Loads convert it to `real`, and stores convert it back.
Element = Literal["data", "real", "half", "index"]


def _overload(op: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: binary(op, other, self) if is_reflected else binary(op, self, other)


@dataclass(eq=False, slots=True)
class Value:
    """`op` is one of the following. Operands broadcast as in numpy.

    constant, size      `data` is the number, or the name of one of the module's sizes
    host                the integer expression `data`, which the launcher evaluates once for all programs
    program, counter    the program index; the induction variable of a `Loop`
    lanes               0, 1, 2, ... along axis `data` of `shape`
    load                from buffer `data` at offset `args[0]`; zero where mask `args[1]`, if any, is false
    address             of buffer `data`, in reals, so that an offset can point into another buffer
    state               the current value of variable `data`
    add sub mul div min max, floordiv mod (of non-negative indices), lt le eq, and or, select
    exp log sqrt erf floor abs, pow2 (of an integral real), logb (the exponent of a positive normal real)
    narrow              an index truncated to int32, which is faster on a GPU
    cast                between `real` and `half`, rounding to nearest
    mask_bits           the bitwise AND of a float32 and the 32-bit mask `data`
    broadcast           to `shape`
    sum, reduce_max     along axis `data`, which is kept with extent 1. The result is a scalar if the block
                        has one axis or `data` is None. `reduce_max` may ignore NaN.
    dot                 `args[0] @ args[1] + args[2]`. `data` is true for each of the three products of a
                        float32 product that the schedule has split into TF32 or `half` parts.
    shuffle             lanes `data` of the concatenated arguments (at most two, if it changes the width)
    """

    op: str
    kind: Kind
    shape: tuple[int, ...] = ()
    args: tuple[Value, ...] = ()
    data: Any = None

    __add__ = _overload("add")
    __radd__ = _overload("add", is_reflected=True)
    __sub__ = _overload("sub")
    __rsub__ = _overload("sub", is_reflected=True)
    __mul__ = _overload("mul")
    __rmul__ = _overload("mul", is_reflected=True)
    __truediv__ = _overload("div")
    __rtruediv__ = _overload("div", is_reflected=True)
    __floordiv__ = _overload("floordiv")
    __mod__ = _overload("mod")
    __lt__ = _overload("lt")
    __gt__ = _overload("lt", is_reflected=True)
    __le__ = _overload("le")
    __ge__ = _overload("le", is_reflected=True)
    __and__ = _overload("and")
    __or__ = _overload("or")

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth value at compile time; use `select` or an `If`")


Operand = Value | int | float

_FOLDS = {op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod")}
_FOLDS |= {"min": min, "max": max}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}
_LEFT_IDENTITIES = {"add": 0, "mul": 1}


def lift(operand: Operand, kind: Kind = "index") -> Value:
    if isinstance(operand, Value):
        return operand
    return Value("constant", kind, data=float(operand) if kind == "real" else operator.index(operand))  # type: ignore[arg-type]


def size(name: str) -> Value:
    return Value("size", "index", data=name)


def _lift_all(*operands: Operand) -> list[Value]:
    """Convert `operands` to values. Python numbers take the kind of the first value."""
    default_kind: Kind = "real" if any(isinstance(operand, float) for operand in operands) else "index"
    kind = next((operand.kind for operand in operands if isinstance(operand, Value)), default_kind)
    return [lift(operand, kind) for operand in operands]


def _broadcast_shapes(*values: Value) -> tuple[int, ...]:
    shapes = {value.shape for value in values} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def binary(op: str, first: Operand, second: Operand) -> Value:
    left, right = _lift_all(first, second)
    if left.op == right.op == "constant" and op in _FOLDS:
        return lift(_FOLDS[op](left.data, right.data), left.kind)
    if right.op == "constant" and right.data == _RIGHT_IDENTITIES.get(op):
        return left
    if left.op == "constant" and left.data == _LEFT_IDENTITIES.get(op):
        return right
    kind = "mask" if op in ("lt", "le", "eq") else left.kind
    return Value(op, kind, _broadcast_shapes(left, right), (left, right))


def unary(op: str, value: Value) -> Value:
    return Value(op, value.kind, value.shape, (value,))


def minimum(left: Operand, right: Operand) -> Value:
    return binary("min", left, right)


def maximum(left: Operand, right: Operand) -> Value:
    return binary("max", left, right)


def equal(left: Operand, right: Operand) -> Value:
    return binary("eq", left, right)


def ceil_div(dividend: Operand, divisor: Operand) -> Value:
    return (lift(dividend) + (divisor - 1)) // divisor


def select(mask: Value, then: Operand, otherwise: Operand) -> Value:
    args = (mask, *_lift_all(then, otherwise))
    return Value("select", args[1].kind, _broadcast_shapes(*args), args)


def lanes(extent: int, axis: int = 0, rank: int = 1) -> Value:
    return Value("lanes", "index", tuple(extent if a == axis else 1 for a in range(rank)), data=axis)


def broadcast(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else Value("broadcast", value.kind, shape, (value,))


def zeros(shape: tuple[int, ...]) -> Value:
    return broadcast(lift(0, "real"), shape)


def sum_along(value: Value, axis: int | None = 0) -> Value:
    return _create_reduction("sum", value, axis)


def max_along(value: Value, axis: int | None = 0) -> Value:
    return _create_reduction("reduce_max", value, axis)


def _create_reduction(op: str, value: Value, axis: int | None) -> Value:
    shape = tuple(1 if a == axis else extent for a, extent in enumerate(value.shape))
    return Value(op, "real", shape if len(shape) > 1 and axis is not None else (), (value,), axis)


def cast(value: Value, kind: Kind) -> Value:
    return Value("cast", kind, value.shape, (value,))


def mask_bits(value: Value, mask: int) -> Value:
    return Value("mask_bits", "real", value.shape, (value,), mask)


def evaluate_on_host(value: Operand) -> Value:
    """Turn an expression in the sizes into a kernel parameter. 64-bit division is slow on a GPU."""
    value = lift(value)
    return Value("host", "index", data=value) if value.args else value


def dot(left: Value, right: Value, accumulator: Value, split: bool = False) -> Value:
    return Value("dot", "real", accumulator.shape, (left, right, accumulator), split)


def shuffle(values: Iterable[Value], indices: Iterable[int]) -> Value:
    indices = tuple(indices)
    return Value("shuffle", "real", (len(indices),), tuple(values), indices)


def walk(roots: Iterable[Value], visited: Container[Any] = ()) -> Iterator[Value]:
    return postorder(roots, lambda value: value.args, visited)


@dataclass(eq=False)
class Buffer:
    """Contiguous, 16-byte-aligned memory. The module allocates buffers that have a `shape`; those with
    `contents` are constant tables, and a `LibraryCall` returns the others. If `private` is nonzero, each
    program of the first kernel that uses the buffer owns one row, and uses its first `private` elements."""

    name: str
    element: Element
    shape: tuple[Value, ...] | None = None
    zeroed: bool = False
    contents: tuple[float, ...] | None = None
    private: int = 0

    def count_elements(self) -> Value:
        return prod(self.shape or (), start=lift(1))


@dataclass(eq=False)
class Variable:
    kind: Kind
    shape: tuple[int, ...]


@dataclass
class Define:
    """Evaluates `value` at this point."""

    value: Value


@dataclass
class Assign:
    variable: Variable
    value: Value


@dataclass
class Store:
    buffer: Buffer
    offset: Value
    value: Value
    mask: Value | None


@dataclass
class Prefetch:
    """A cache prefetch hint. `offset` may be out of bounds."""

    buffer: Buffer
    offset: Value


@dataclass
class Barrier:
    """Makes all earlier stores of the program visible to all its threads."""


@dataclass
class Loop:
    """`options` are hints to the target's compiler: Triton's `loop_unroll_factor` and `num_stages`."""

    counter: Value
    start: Value
    stop: Value
    step: int
    body: list[Statement]
    options: dict[str, int] = field(default_factory=dict)


@dataclass
class If:
    condition: Value
    body: list[Statement]


Statement = Define | Assign | Store | Prefetch | Barrier | Loop | If


@dataclass(eq=False)
class Kernel:
    """`programs` instances of `body` run in any order. Its parameters are `buffers`, then the
    integers that it needs from the host. `options` are passed to the target's compiler."""

    name: str
    programs: Value
    body: list[Statement] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    options: dict[str, int] = field(default_factory=dict)


@dataclass
class ReducePartials:
    """On the host: `target` is the sum of `parts` over its first axis."""

    target: Buffer
    parts: Buffer


@dataclass
class LibraryCall:
    """On the host: `results = function(*arguments)`, where `function` is a qualified name.

    A `Buffer` is passed as its tensor, a `Value` as an integer, a tuple element by element, and anything
    else as a literal. A result is a `Buffer` with no shape, or a `size` value that the call defines.
    Several results are returned as a tuple.
    """

    function: str
    arguments: tuple[Any, ...]
    results: tuple[Buffer | Value, ...] = ()


@dataclass
class HostLoop:
    """On the host: `steps` run for each value of the `size` value `counter` in `range(0, stop, step)`."""

    counter: Value
    stop: Value
    step: Value
    steps: list[Step] = field(default_factory=list)


Step = Kernel | ReducePartials | LibraryCall | HostLoop


def flatten_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield each step, and after a `HostLoop` the steps in it."""
    for step in steps:
        yield step
        if isinstance(step, HostLoop):
            yield from flatten_steps(step.steps)


@dataclass
class KernelModule:
    """One operation on one target: the buffers to allocate, and the steps to run in order."""

    name: str
    sizes: list[str]
    arguments: list[Buffer] = field(default_factory=list)
    allocations: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Buffer] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in flatten_steps(self.steps) if isinstance(step, Kernel)]

    def add_buffer(self, buffer: Buffer) -> Buffer:
        """Append `buffer` to the allocations, with a suffix that makes its name unique."""
        buffer.name += str(len(self.allocations))
        self.allocations.append(buffer)
        return buffer
