"""Rewrites a program for one domain of a graph, whose last nodes are ghosts that other domains own.

A ghost lacks most of its edges, so a sum over edges is valid only in the owned rows. All that follows from
such a sum runs on those rows alone, and gets the ghosts' rows from their owners where an edge reads it.
"""

from dataclasses import replace

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import (
    OBJECT,
    ExternCall,
    ExternKind,
    IndexType,
    KernelNode,
    Node,
    Program,
    SizeType,
    TensorType,
    Type,
    Value,
)

_OWNED = "owned"


def insert_ghost_exchanges(program: Program, has_pairs: bool) -> Program:
    """`program` has no flags. It `has_pairs` if it is faster on graphs in which each edge has a reverse."""
    indices = (x for x in (*program.inputs, *program.producers) if isinstance(x.type, IndexType))
    ends = [x for x in indices if x.name in ("senders", "receivers")]
    return _Rewriter(program, ends, has_pairs).rewrite() if ends else program


class _Rewriter:
    def __init__(self, program: Program, ends: list[Value], has_pairs: bool) -> None:
        self._program, self._ends, self._builder = program, ends, ProgramBuilder(program)
        self._node_symbols = {end.type.segment_count for end in ends}  # type: ignore[union-attr]
        outputs: dict[str, Type] = {"domain": OBJECT, _OWNED: SizeType(_OWNED)}
        self._domain, self._owned_count = self._builder.add_extern("get_domain", has_pairs, outputs=outputs)
        # The values whose ghost rows are not valid
        self._incomplete: set[Value] = set()
        self._owned: dict[Value, Value] = {}
        self._completed: dict[Value, Value] = {}

    def rewrite(self) -> Program:
        for node in self._program.nodes:
            self._builder.layers = node.layers
            incomplete = [x for x in node.inputs if x in self._incomplete]
            if any(end in node.inputs for end in self._ends):
                self._builder.append(node.substitute({x: self._complete(x) for x in incomplete}))
            elif incomplete:
                self._append_on_owned_rows(node)
            else:
                self._builder.append(node)
                continue
            self._incomplete.update(x for x in node.outputs if self._has_node_rows(x))
        outputs = [
            self._call("pad_ghost_rows", x, x.type, self._domain, self._restrict(x))
            if x in self._incomplete
            else x
            for x in self._program.outputs
        ]
        return replace(self._program, nodes=tuple(self._builder.nodes), outputs=tuple(outputs))

    def _has_node_rows(self, x: Value) -> bool:
        return isinstance(x.type, TensorType) and x.shape[0] in self._node_symbols

    def _call(
        self, function: str, x: Value, type: Type, *arguments: object, kind: ExternKind = "autograd"
    ) -> Value:
        return self._builder.add_extern(function, *arguments, outputs={x.name: type}, kind=kind)[0]  # type: ignore[arg-type]

    def _restrict(self, x: Value) -> Value:
        """Return `x` for the owned nodes alone. Values that do not depend on the node count stay."""
        if x not in self._owned:
            match x.type:
                case SizeType(symbol) if symbol in self._node_symbols:
                    return self._owned_count
                case IndexType(rows, segments) if rows in self._node_symbols:
                    type: Type = IndexType(_OWNED, segments)
                    self._owned[x] = self._call("restrict_index", x, type, self._domain, x, kind="pure")
                case TensorType((rows, *widths)) if rows in self._node_symbols:
                    type = TensorType((_OWNED, *widths))
                    self._owned[x] = self._call("select_owned_rows", x, type, self._domain, x)
        return self._owned.get(x, x)

    def _complete(self, x: Value) -> Value:
        if x not in self._completed:
            senders = [end for end in self._ends if end.name == "senders"]
            is_sent = any(_reads_through(user, x, end) for user in self._program.users[x] for end in senders)
            arguments = self._domain, self._restrict(x), is_sent
            self._completed[x] = self._call("exchange_ghost_rows", x, x.type, *arguments)
        return self._completed[x]

    def _append_on_owned_rows(self, node: Node) -> None:
        is_effect = isinstance(node, ExternCall) and node.kind == "effect"
        if not (is_effect or all(map(self._has_node_rows, node.outputs))):
            raise ValueError(
                f"the layer {', '.join(node.layers) or 'of the model'} reduces over all nodes, "
                "so the model cannot run on a domain of the graph"
            )
        copy = node.substitute({x: self._restrict(x) for x in node.inputs})
        outputs = tuple(Value(x.name, TensorType((_OWNED, *x.shape[1:]))) for x in node.outputs)
        self._owned.update(zip(node.outputs, self._builder.append(replace(copy, outputs=outputs))))


def _reads_through(node: Node, x: Value, index: Value) -> bool:
    if not (isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)):
        return index in node.inputs
    specs = (spec for operand, spec in zip(node.operands, node.operation.inputs) if operand is x)
    return any(node.indices[number] is index for spec in specs for number in spec.indices)
