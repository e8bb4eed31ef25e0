"""Finds the radial networks of a program: the values whose row is a function of one edge's length.

A network may also read *contexts*: rows on the edges that are gathered from the nodes before any message is
passed, such as embeddings of the two species.
"""

from typing import Any, NamedTuple

from gcomp.algebra.expression import MatmulAccess
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.ir import ExternCall, KernelNode, Node, Program, Size, TensorType, Value
from gcomp.support.traversal import postorder


class Pairing(NamedTuple):
    """The arguments of a `mark_length` after the length and the contexts, if its edges may be paired."""

    is_paired: Value
    # The senders and receivers of the convolutions on edges
    edge_indices: tuple[Value, ...]
    # Those of a convolution on pairs: the first edge's sender and receiver, that edge, and its reverse
    indices: tuple[Value, ...]
    sizes: tuple[Size, ...]


class RadialNetwork(NamedTuple):
    """`marker` is a call of `mark_length`. `kernels` compute `values` from its output, its contexts and
    shared operands. `consumers` are the other nodes that read one of `values`."""

    marker: ExternCall
    kernels: list[KernelNode]
    values: set[Value]
    consumers: list[Node]

    @property
    def pairing(self) -> Pairing | None:
        return get_pairing(self.marker)

    @property
    def contexts(self) -> tuple[Value, ...]:
        return get_marked_tensors(self.marker)[1:]


def get_marked_tensors(marker: ExternCall) -> tuple[Value, ...]:
    """Return the length and the contexts."""
    return tuple(x for x in marker.arguments if isinstance(x, Value) and isinstance(x.type, TensorType))


def get_pairing(marker: ExternCall) -> Pairing | None:
    arguments = marker.arguments[len(get_marked_tensors(marker)) :]
    return Pairing(*arguments) if arguments else None


def find_lengths(program: Program) -> dict[Value, Value]:
    """Map each value whose row is a function of one number, and of contexts, to the earliest such number."""
    lengths, contexts = dict[Value, Value](), _find_contexts(program)
    for value in (*program.inputs, *program.producers):
        node = program.producers.get(value)
        is_local = isinstance(node, KernelNode) and node.is_row_local and len(node.outputs) == 1
        operands = set(node.row_operands if is_local else ())  # type: ignore[union-attr]
        roots = {lengths.get(x) for x in operands - contexts or operands}
        if len(roots) == 1 and (root := roots.pop()):
            lengths[value] = root
        elif isinstance(value.type, TensorType) and value.shape[1:] == (1,):
            lengths[value] = value
    return lengths


def _find_contexts(program: Program) -> set[Value]:
    contexts, aggregated = set[Value](), set[Value]()
    for node in program.nodes:
        op = node.operation if isinstance(node, KernelNode) else None
        is_scatter = isinstance(op, RowwiseOp) and any(spec.indices for spec in op.outputs)
        if is_scatter or not aggregated.isdisjoint(node.inputs):
            aggregated.update(node.outputs)
        elif isinstance(node, KernelNode) and contexts >= set(node.row_operands):
            contexts.update(node.outputs if node.indices or node.row_operands else ())
    return contexts


def trace_network(
    program: Program, lengths: dict[Value, Value], radial: Value
) -> tuple[list[KernelNode], tuple[Value, ...]]:
    """Return the kernels from the length of `radial` to `radial`, and the contexts that they read."""
    length = lengths[radial]

    def list_operands(value: Value) -> list[Value]:
        return program.producers[value].row_operands if lengths.get(value) is length else []  # type: ignore[union-attr]

    values = list(postorder([radial], list_operands, {length}))
    kernels: Any = [program.producers[x] for x in values if lengths.get(x) is length]
    return kernels, tuple(x for x in values if lengths.get(x) is not length)


def find_radial_networks(program: Program) -> list[RadialNetwork]:
    networks = []
    for marker in program.find_calls("mark_length"):
        network = RadialNetwork(marker, [], set(marker.outputs), [])
        for node in program.nodes:
            if network.values.isdisjoint(node.inputs):
                continue
            if (
                isinstance(node, KernelNode)
                and node.is_row_local
                and network.values.union(network.contexts) >= set(node.row_operands)
            ):
                network.kernels.append(node)
                network.values.update(node.outputs)
            else:
                network.consumers.append(node)
        networks.append(network)
    return networks


def list_matmul_rows(node: KernelNode) -> list[Value]:
    """Return the operands and outputs of `node` whose rows are multiplied by a matrix."""
    loops = node.operation.loops if isinstance(node.operation, RowwiseOp) else ()
    numbers = {access.rows for loop in loops for access in loop.accesses if isinstance(access, MatmulAccess)}
    return [(node.operands + node.outputs)[number] for number in sorted(numbers)]
