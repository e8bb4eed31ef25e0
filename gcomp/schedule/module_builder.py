"""Declares the buffers and sizes of an operation's kernel module."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gcomp.algebra.operation import Operation
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Operand, Value


class IndexBuffers(NamedTuple):
    """A prepared index: rows `order[starts[n]:starts[n + 1]]` are those whose index value is n.

    The contents are untrusted, so every value loaded from them must be clamped.
    """

    index: Buffer  # type: ignore[assignment]
    order: Buffer
    starts: Buffer


def load_index(builder: KernelBuilder, buffer: Buffer, offset: Operand, limit: Operand) -> Value:
    """Load an untrusted index and clamp it to `range(limit)`."""
    return ir.maximum(ir.minimum(builder.load(buffer, offset), limit - 1), 0)


def unravel_index(index: Value, shape: Sequence[Value]) -> list[Value]:
    """Return the batch index, then the coordinates, of flat `index` in a batch of arrays of `shape`."""
    coordinates: list[Value] = []
    for extent in reversed(shape):
        coordinates.insert(0, index % extent)
        index //= extent
    return [index, *coordinates]


class ModuleBuilder:
    """The module's arguments are the inputs, then three buffers for each index. Its sizes are the
    operation's, then `extra_sizes`. The outputs are allocated but not zeroed."""

    def __init__(self, operation: Operation, extra_sizes: Iterable[str] = ()) -> None:
        self.kernel_module = ir.KernelModule(operation.name, [*operation.size_names, *extra_sizes])
        self.sizes = {name: ir.size(name) for name in self.kernel_module.sizes}
        self.inputs = [Buffer(f"input{n}", "data") for n in range(len(operation.inputs))]
        self.indices = [
            IndexBuffers(*(Buffer(f"{part}{k}", "index") for part in IndexBuffers._fields))
            for k in range(operation.index_count)
        ]
        sizes: list[Any] = [self.sizes[name] for name in operation.size_names]
        shapes = operation.shapes(sizes)[len(self.inputs) :]
        self.outputs = [self.allocate("output", "data", shape) for shape in shapes]
        self.kernel_module.arguments = self.inputs + [
            buffer for buffers in self.indices for buffer in buffers
        ]
        self.kernel_module.results = self.outputs

    def allocate(
        self, role: str, element: ir.Element, shape: Iterable[Operand], zeroed: bool = False
    ) -> Buffer:
        return self.kernel_module.add_buffer(Buffer(role, element, tuple(map(ir.lift, shape)), zeroed))

    def add_table(self, role: str, element: ir.Element, contents: Iterable[float]) -> Buffer:
        return self.kernel_module.add_buffer(Buffer(role, element, contents=tuple(contents)))
