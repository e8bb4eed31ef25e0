"""A program: a list of nodes in SSA form, over typed values whose row counts are symbolic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp

# A constant, or the symbol of a size that is known only in a call. Equal symbols denote equal sizes.
Extent = int | str


@dataclass(frozen=True)
class TensorType:
    """A floating-point tensor."""

    shape: tuple[Extent, ...]


@dataclass(frozen=True)
class IndexType:
    """A `PreparedIndex` with `row_count` entries, each below `segment_count`."""

    row_count: Extent
    segment_count: Extent


@dataclass(frozen=True)
class SizeType:
    symbol: str


@dataclass(frozen=True)
class FlagType:
    """A boolean for which the rest of the program is specialised."""


@dataclass(frozen=True)
class ObjectType:
    """Any other Python object, such as a module or an argument that is not yet checked."""


Type = TensorType | IndexType | SizeType | FlagType | ObjectType
FLAG, OBJECT = FlagType(), ObjectType()


@dataclass(eq=False)
class Value:
    """Values compare by identity. `name` is only a hint for the printer."""

    name: str
    type: Type

    @property
    def shape(self) -> tuple[Extent, ...]:
        assert isinstance(self.type, TensorType), f"{self.name} has type {self.type}, and is no tensor"
        return self.type.shape


Size = Value | int
Argument = Value | tuple["Argument", ...] | str | float | None


def iterate_values(argument: Argument) -> Iterator[Value]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from iterate_values(item)
    elif isinstance(argument, Value):
        yield argument


def _substitute(argument: Any, mapping: Mapping[Value, Size]) -> Any:
    if isinstance(argument, tuple):
        return tuple(_substitute(item, mapping) for item in argument)
    return mapping.get(argument, argument) if isinstance(argument, Value) else argument


@dataclass(frozen=True, eq=False, kw_only=True)
class _Node:
    """`layers` names the layers of the spec that the node computes, for `dump` and `explain`."""

    outputs: tuple[Value, ...]
    layers: tuple[str, ...] = ()
    _INPUT_FIELDS = ("arguments",)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The distinct values that the node reads."""
        return tuple(dict.fromkeys(iterate_values(tuple(getattr(self, name) for name in self._INPUT_FIELDS))))

    def substitute(self, mapping: Mapping[Value, Size]) -> Self:
        """Return the node with its inputs replaced according to `mapping`."""
        if not any(value in mapping for value in self.inputs):
            return self
        return replace(
            self, **{name: _substitute(getattr(self, name), mapping) for name in self._INPUT_FIELDS}
        )


@dataclass(frozen=True, eq=False)
class KernelNode(_Node):
    """Applies an operation of the algebra."""

    operation: Operation
    operands: tuple[Value, ...]
    indices: tuple[Value, ...]
    sizes: tuple[Size, ...]
    _INPUT_FIELDS = ("operands", "indices", "sizes")  # type: ignore[assignment]

    @property
    def row_operands(self) -> list[Value]:
        """The operands of which iteration n reads row n."""
        specs = zip(self.operands, self.operation.inputs) if isinstance(self.operation, RowwiseOp) else ()
        return [operand for operand, spec in specs if spec.access == "row"]

    @property
    def is_row_local(self) -> bool:
        """Whether row n of each output depends only on row n of the operands, and on shared operands."""
        op = self.operation
        return isinstance(op, RowwiseOp) and not self.indices and all(o.access == "row" for o in op.outputs)


# - `pure`: no side effect and no derivative.
# - `effect`: checks its arguments, draws random numbers or updates state. It is never removed or merged.
# - `linear`: each output is the sum of the tensor arguments that `LINEAR_ARGUMENT_COUNTS` counts.
# - `autograd`: torch differentiates it, so it runs between the model's own autograd nodes.
ExternKind = Literal["pure", "effect", "linear", "autograd"]
LINEAR_ARGUMENT_COUNTS = {"add": 2, "mark_length": 1}
# Each returns its first argument, and is removed before a program runs.
ALIAS_FUNCTIONS = ("mark_length", "stop_gradient")


@dataclass(frozen=True, eq=False)
class ExternCall(_Node):
    """Calls a function of `gcomp.runtime.extern_ops`. With a `guard` flag, it runs only if that is true."""

    function: str
    arguments: tuple[Any, ...]
    kind: ExternKind
    guard: Value | None = None
    _INPUT_FIELDS = ("arguments", "guard")  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class ProgramCall(_Node):
    program: Program
    arguments: tuple[Value, ...]


Node = KernelNode | ExternCall | ProgramCall


def is_call(node: Node | None, *functions: str) -> bool:
    return isinstance(node, ExternCall) and node.function in functions


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {output: node for node in self.nodes for output in node.outputs}

    @cached_property
    def users(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value, in program order."""
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    @property
    def kernels(self) -> list[KernelNode]:
        return [node for node in self.nodes if isinstance(node, KernelNode)]

    def list_last_uses(self, node: Node) -> list[Value]:
        """Return the inputs and outputs of `node` that no later node reads."""
        return [x for x in node.inputs + node.outputs if (self.users[x] or [node])[-1] is node]

    def find_calls(self, function: str) -> list[ExternCall]:
        return [node for node in self.nodes if isinstance(node, ExternCall) and node.function == function]

    def replace_nodes(self, nodes: Iterable[Node], mapping: Mapping[Value, Value] | None = None) -> Program:
        """Return the program with these nodes, and with each use of a key of `mapping` replaced."""
        mapping = mapping or {}
        nodes = tuple(node.substitute(mapping) for node in nodes)
        return replace(self, nodes=nodes, outputs=_substitute(self.outputs, mapping))


def extract_program(
    name: str, nodes: Iterable[Node], outputs: Iterable[Value], available: Collection[Value] = ()
) -> Program:
    """Return the nodes that compute `outputs` without recomputing `available` values. What those nodes read
    and do not compute becomes the inputs."""
    outputs = tuple(outputs)
    required, selected = set(outputs), []
    for node in reversed(list(nodes)):
        if any(output in required and output not in available for output in node.outputs):
            selected.append(node)
            required.update(node.inputs)
    selected.reverse()
    computed = {output for node in selected for output in node.outputs}
    read = dict.fromkeys([*(value for node in selected for value in node.inputs), *outputs])
    return Program(name, tuple(value for value in read if value not in computed), tuple(selected), outputs)
