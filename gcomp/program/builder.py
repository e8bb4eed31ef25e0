"""Builds programs node by node, and infers the sizes and output types of kernels."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp
from gcomp.program.ir import (
    Argument,
    Extent,
    ExternCall,
    ExternKind,
    IndexType,
    KernelNode,
    Node,
    Program,
    Size,
    SizeType,
    TensorType,
    Type,
    Value,
)


def get_extent(size: Size) -> Extent:
    if isinstance(size, int):
        return size
    assert isinstance(size.type, SizeType), f"{size.name} has type {size.type}, and is no size"
    return size.type.symbol


def get_kernel_key(node: KernelNode) -> Hashable:
    """Kernels with equal keys compute equal outputs."""
    return node.operation, node.operands, node.indices, *map(get_extent, node.sizes)


def infer_shapes(operation: Operation, sizes: Sequence[Size]) -> list[tuple[Extent, ...]]:
    """Return the shapes of the inputs and outputs. A row count that is no plain size gets a derived
    symbol."""
    extents = list(map(get_extent, sizes))
    if isinstance(operation, RowwiseOp):
        return [_infer_operand_shape(spec, extents) for spec in operation.tensors]
    batch, source, target = operation.grids(extents)  # type: ignore[arg-type]
    sides = [source if role == "source" else target for role in operation.inputs + operation.outputs]
    return [
        ("*".join(map(str, (batch, *grid))), shape[1]) if len(shape) == 2 else shape
        for grid, shape in zip(sides, operation.shapes([1] * len(sizes)))
    ]


def _infer_operand_shape(spec: OperandSpec, extents: Sequence[Extent]) -> tuple[Extent, ...]:
    if spec.access == "shared":
        return (spec.width,)
    rows, extra_rows = extents[1 + spec.indices[0] if spec.indices else 0], spec.span - 1
    if isinstance(rows, int):
        return rows + extra_rows, spec.width
    return f"{rows}+{extra_rows}" if extra_rows else rows, spec.width


class ProgramBuilder:
    """A pass gives the `program` that it rewrites, whose sizes the new nodes may then use."""

    def __init__(self, program: Program | None = None) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        # The `layers` of the nodes that are added next
        self.layers: tuple[str, ...] = ()
        # Existing kernels, by `get_kernel_key`, whose outputs `add_kernel` returns instead of repeating them
        self.reusable_kernels: dict[Hashable, KernelNode] = {}
        self._sizes: dict[str, Value] = {}
        self._record_sizes([*program.inputs, *program.producers] if program else ())

    def _record_sizes(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value.type, SizeType):
                self._sizes.setdefault(value.type.symbol, value)

    def get_size(self, extent: Extent) -> Size:
        return extent if isinstance(extent, int) else self._sizes[extent]

    def add_input(self, name: str, type: Type) -> Value:
        self.inputs.append(Value(name, type))
        self._record_sizes(self.inputs[-1:])
        return self.inputs[-1]

    def append(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        self._record_sizes(node.outputs)
        return node.outputs

    def add_kernel(
        self,
        operation: Operation,
        operands: Sequence[Value],
        indices: Sequence[Value] = (),
        sizes: Sequence[Size] | None = None,
        types: Sequence[Type] | None = None,
        name: str = "h",
    ) -> tuple[Value, ...]:
        """By default the `sizes` of a row-wise operation follow from the types of `operands` and
        `indices`."""
        sizes = self._infer_sizes(operation, operands, indices) if sizes is None else sizes
        types = types or [*map(TensorType, infer_shapes(operation, sizes)[len(operands) :])]
        outputs = tuple(Value(name, type) for type in types)
        arguments = tuple(operands), tuple(indices), tuple(sizes)
        node = KernelNode(operation, *arguments, outputs=outputs, layers=self.layers)
        existing = self.reusable_kernels and self.reusable_kernels.get(get_kernel_key(node))
        return existing.outputs if existing else self.append(node)

    def apply(self, op: RowwiseOp, *operands: Value, indices: Sequence[Value] = (), name: str = "h") -> Value:
        """Add a row-wise operation with one output."""
        (output,) = self.add_kernel(op, operands, indices, name=name)
        return output

    def _infer_sizes(self, op: Operation, operands: Sequence[Value], indices: Sequence[Value]) -> list[Size]:
        assert isinstance(op, RowwiseOp), f"{op.name}: a convolution needs explicit sizes"
        index_types = [index.type for index in indices if isinstance(index.type, IndexType)]
        row_counts = [type.row_count for type in index_types]
        row_counts += [
            x.shape[0] for x, spec in zip(operands, op.inputs, strict=True) if spec.access == "row"
        ]
        extents = [(*row_counts, 1)[0], *(type.segment_count for type in index_types)]
        return list(map(self.get_size, extents))

    def add_extern(
        self,
        function: str,
        *arguments: Argument,
        outputs: Mapping[str, Type],
        kind: ExternKind = "pure",
        guard: Value | None = None,
    ) -> tuple[Value, ...]:
        """`outputs` has the name and the type of each result of `function`."""
        values = tuple(Value(*output) for output in outputs.items())
        return self.append(ExternCall(function, arguments, kind, guard, outputs=values, layers=self.layers))

    def add(self, first: Value | None, second: Value) -> Value:
        if first is None:
            return second
        return self.add_extern("add", first, second, outputs={first.name: first.type}, kind="linear")[0]

    def stop_gradient(self, x: Value) -> Value:
        return self.add_extern("stop_gradient", x, outputs={x.name: x.type})[0]

    def select(self, flag: Value, if_true: Value, if_false: Value) -> Value:
        """Specialisation resolves it, and removes what only the other branch needs."""
        return self.add_extern("select", flag, if_true, if_false, outputs={if_false.name: if_false.type})[0]

    def clone(self, nodes: Iterable[Node], mapping: dict[Value, Value], rows: Extent | None = None) -> None:
        """Add copies of `nodes`, which read `mapping`'s values in place of its keys, and record their outputs
        in it. With `rows`, the nodes are row-wise, and their copies have that many rows."""
        for node in nodes:
            copy, outputs = node.substitute(mapping), [replace(output) for output in node.outputs]
            if rows is not None:
                for output in outputs:
                    output.type = TensorType((rows, output.shape[1])) if output.shape[1:] else output.type
                if isinstance(copy, KernelNode):
                    copy = replace(copy, sizes=(self.get_size(rows), *copy.sizes[1:]))
            mapping.update(zip(node.outputs, self.append(replace(copy, outputs=tuple(outputs)))))

    def build(self, name: str, outputs: Iterable[Value]) -> Program:
        return Program(name, tuple(self.inputs), tuple(self.nodes), tuple(outputs))


def wrap_operation(operation: Operation) -> Program:
    """Return the program of one kernel, whose inputs are the operands, the indices and the sizes."""
    builder = ProgramBuilder()
    sizes = [builder.add_input(name, SizeType(name)) for name in operation.size_names]
    shapes = infer_shapes(operation, sizes)[: len(operation.inputs)]
    operands = [builder.add_input("x", TensorType(shape)) for shape in shapes]
    rows, *segments = operation.size_names[: 1 + operation.index_count]
    indices = [builder.add_input("index", IndexType(rows, segment_count)) for segment_count in segments]
    return builder.build(operation.name, builder.add_kernel(operation, operands, indices, sizes))


def get_wrapped_operation(program: Program) -> Operation | None:
    """Return the operation of a program that has the form of `wrap_operation`'s."""
    match program.nodes:
        case [KernelNode(operation, operands, indices, sizes, outputs=outputs)]:
            return (
                operation
                if (program.inputs, program.outputs) == (sizes + operands + indices, outputs)
                else None
            )
    return None
