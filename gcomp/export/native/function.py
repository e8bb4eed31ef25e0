"""Builds the body of a C function on strided tensors whose extents are expressions in the sizes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch

from gcomp.algebra.operation import Operation

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.uint8: "uint8_t",
    torch.bool: "_Bool",
}
_INFIX = {"Add": "+", "Mul": "*", "And": "&&", "Or": "||", "FloatTrueDiv": "/", "IntTrueDiv": "/ (double)"}
_CALLS = {"Max": "MAX", "Min": "MIN", "FloorDiv": "FLOOR_DIV", "CleanDiv": "FLOOR_DIV", "Mod": "FLOOR_MOD"}
_CALLS |= {"PythonMod": "FLOOR_MOD", "ToFloat": "(double)", "TruncToInt": "(int64_t)", "Not": "!"}
_CALLS |= {"Abs": "llabs", "OpaqueUnaryFn_sqrt": "sqrt"}


class UnsupportedExportError(ValueError):
    def __init__(self, construct: object) -> None:
        super().__init__(f"to_native has no translation of {construct}, which the model uses")


class Tensor(NamedTuple):
    """`buffer` is a C expression for an address. Extents, strides and `offset` are SymPy expressions."""

    buffer: str
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @classmethod
    def from_example(cls, buffer: str, example: torch.Tensor) -> "Tensor":
        if example.dtype not in C_TYPES:
            raise UnsupportedExportError(example.dtype)
        shape, strides = (tuple(map(get_expression, sizes)) for sizes in (example.shape, example.stride()))
        return cls(
            buffer,
            example.dtype,
            shape,
            tuple(map(_ignore_empty_axes, strides)),
            get_expression(example.storage_offset()),
        )

    def make_contiguous(self, buffer: str) -> "Tensor":
        strides = tuple(sympy.Mul(*self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return Tensor(buffer, self.dtype, self.shape, strides, sympy.S.Zero)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, self.make_contiguous("").strides)
        return all(extent == 1 or sympy.expand(stride - expected) == 0 for extent, stride, expected in axes)


def get_expression(value: Any) -> Any:
    return (
        value.node.expr
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        else sympy.S(value)
    )


def _ignore_empty_axes(stride: Any) -> Any:
    """Replace each `Max(1, n)` by `n`: an empty tensor has no elements to address."""
    return stride.replace(
        lambda x: type(x).__name__ == "Max" and x.args[0] == 1 and len(x.args) == 2, lambda x: x.args[1]
    )


class FunctionBuilder:
    def __init__(self, symbol_names: dict[Any, str], symbol_values: dict[Any, Any]) -> None:
        self.symbol_names, self.symbol_values = symbol_names, symbol_values
        self.lines: list[str] = []
        self.buffer_count, self.constants = 0, bytearray()
        self.kernels: dict[tuple[Operation | None, torch.dtype], str] = {}
        self._depth = 0

    def print_scalar(self, value: Any, symbol_names: dict[Any, str] | None = None) -> str:
        """Print a Python number or a SymPy expression."""
        if isinstance(value, float):
            return value.hex() if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
        value, names = sympy.S(value), symbol_names or self.symbol_names
        if value in names or value in self.symbol_values:
            return names.get(value) or self.print_scalar(self.symbol_values[value], names)
        if value.is_Integer or value in (sympy.true, sympy.false):
            return str(int(value) if value.is_Integer else int(bool(value)))
        if value.is_Number:
            return self.print_scalar(float(value))
        kind, arguments = type(value).__name__, [self.print_scalar(x, names) for x in value.args]
        if kind == "Pow" and value.exp.is_Integer and value.exp > 0:
            kind, arguments = "Mul", arguments[:1] * int(value.exp)
        if operator := value.rel_op if value.is_Relational else _INFIX.get(kind):
            return f"({f' {operator} '.join(arguments)})"
        if kind not in _CALLS:
            raise UnsupportedExportError(f"the size {value}")
        while len(arguments) > 2:
            arguments[-2:] = [f"{_CALLS[kind]}({', '.join(arguments[-2:])})"]
        return f"{_CALLS[kind]}({', '.join(arguments)})"

    def print_element(self, x: Tensor, indices: Sequence[Any]) -> str:
        """`indices` are C expressions. They broadcast as torch's shapes do."""
        axes = zip(reversed(indices), reversed(x.shape), reversed(x.strides))
        terms = [f"({index}) * {self.print_scalar(stride)}" for index, extent, stride in axes if extent != 1]
        return f"(({C_TYPES[x.dtype]} *){x.buffer})[{' + '.join([self.print_scalar(x.offset), *terms])}]"

    def require(self, condition: str, status: str) -> None:
        self.lines.append(f"REQUIRE({condition}, {status});")

    @contextmanager
    def loop(self, shape: Sequence[Any], strides: Sequence[Any] | None = None) -> Iterator[list[str]]:
        """Yield an index for each axis. An axis whose entry of `strides` is 1 is the innermost."""
        indices = [f"i{self._depth + axis}" for axis in range(len(shape))]
        axes = sorted(range(len(shape)), key=lambda axis: bool(strides and strides[axis] == 1))
        loops = (
            f"for (int64_t {indices[a]} = 0; {indices[a]} < {self.print_scalar(shape[a])}; {indices[a]}++) "
            for a in axes
        )
        self.lines.append("".join(loops) + "{")
        self._depth += len(shape)
        yield indices
        self._depth -= len(shape)
        self.lines.append("}")

    def allocate(self, layout: Tensor) -> Tensor:
        """Return a new tensor with the dense `layout`."""
        buffer, self.buffer_count = f"buffers[{self.buffer_count}]", self.buffer_count + 1
        factors = [f"(double){layout.dtype.itemsize}", *map(self.print_scalar, layout.shape)]
        self.require(f"{buffer} = allocate({' * '.join(factors)})", "OUT_OF_MEMORY")
        return layout._replace(buffer=buffer, offset=sympy.S.Zero)

    def release(self, buffer: str) -> None:
        self.lines.append(f"free({buffer}); {buffer} = NULL;")

    def add_constant(self, x: torch.Tensor) -> str:
        """Return the address of a copy of the storage of `x`."""
        self.constants += bytes(-len(self.constants) % 64)
        address = f"(constants + {len(self.constants)})"
        self.constants += torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy().tobytes()
        return address

    def assign(self, target: Tensor, source: Any) -> None:
        """`source` is a tensor or a scalar."""
        with self.loop(target.shape, target.strides) as indices:
            self.store(target, indices, self.print_operand(source, indices))

    def store(self, target: Tensor, indices: Sequence[str], value: str) -> None:
        self.lines.append(f"{self.print_element(target, indices)} = {value};")

    def print_operand(self, x: Any, indices: Sequence[Any]) -> str:
        return self.print_element(x, indices) if isinstance(x, Tensor) else self.print_scalar(x)

    def call_kernel(
        self,
        operation: Operation | None,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        sizes: Sequence[Any],
    ) -> None:
        """Without `operation`, it is the counting sort. If a size is zero, so are the outputs."""
        dtype = inputs[0].dtype if operation else torch.float32
        symbol = self.kernels.setdefault((operation, dtype), f"kernel{len(self.kernels)}")
        copies = {x: self.allocate(x.make_contiguous("")) for x in inputs if not x.is_contiguous}
        for x, copy in copies.items():
            self.assign(copy, x)
        words = [f"(int64_t)&{self.print_element(copies.get(x, x), ())}" for x in (*inputs, *outputs)]
        words += [*map(self.print_scalar, sizes), "threads"]
        self.lines.append(f"if ({' && '.join(map(self.print_scalar, sizes))}) {{")
        self.require(
            f"run_kernel({symbol}_entry, ((int64_t[]){{{', '.join(words)}}}), workspace)", "OUT_OF_MEMORY"
        )
        self.lines.append("} else {")
        for output in outputs:
            self.assign(output, 0)
        self.lines.append("}")
        for copy in copies.values():
            self.release(copy.buffer)
