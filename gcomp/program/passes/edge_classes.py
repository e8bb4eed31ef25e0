"""Lets GPU kernels compute radial weights once for edges of equal length, such as an edge and its reverse.

Unlike `pairing`, this needs no guard on the data: any partition by length and contexts is a valid index.
"""

from collections import Counter
from dataclasses import replace

from gcomp.algebra.expression import MatmulAccess
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import FLAG, ExternCall, IndexType, KernelNode, Node, Program, Value, is_call
from gcomp.program.radial import find_lengths, list_matmul_rows, trace_network

# With fewer weights for each edge, sorting the lengths is estimated to cost more than it saves.
MIN_WEIGHT_COUNT = 512


def attach_edge_classes(program: Program) -> Program:
    """Select, on a GPU, a copy of each convolution that has the classes of its lengths as a further index."""
    lengths, builder = find_lengths(program), ProgramBuilder(program)
    # The rows that each multiplies by its matrix, then their length and their contexts
    convolutions: dict[Node, tuple[Value, ...]] = {}
    weight_counts: Counter[tuple[Value, ...]] = Counter()
    for kernel in program.kernels:
        rows = list_matmul_rows(kernel)
        if kernel.indices and len(rows) == 1 and rows[0] in lengths:
            _, contexts = trace_network(program, lengths, rows[0])
            convolutions[kernel] = rows[0], _skip_markers(program, lengths[rows[0]]), *contexts
            weight_counts[convolutions[kernel][1:]] += _count_weights(kernel)

    mapping: dict[Value, Value] = {}
    for original in program.nodes:
        node, builder.layers = original.substitute(mapping), original.layers
        builder.append(node)
        if original in convolutions and weight_counts[convolutions[original][1:]] >= MIN_WEIGHT_COUNT:
            assert isinstance(node, KernelNode)
            mapping |= _add_copy(builder, node, *(mapping.get(x, x) for x in convolutions[original]))
    outputs = tuple(mapping.get(output, output) for output in program.outputs)
    return replace(program, nodes=tuple(builder.nodes), outputs=outputs)


def get_gpu_flags(program: Program) -> dict[Value, bool]:
    return {call.outputs[0]: True for call in program.find_calls("may_classify_edges")}


def _skip_markers(program: Program, length: Value) -> Value:
    """Return the argument of the `mark_length` calls that `length` selects among, so that the class index is
    no consumer of a radial network."""
    selection = program.producers.get(length)
    if isinstance(selection, ExternCall) and selection.function == "select":
        markers = [program.producers.get(value) for value in selection.arguments[1:]]
        if all(is_call(marker, "mark_length") for marker in markers):
            return markers[0].inputs[0]  # type: ignore[union-attr]
    return length


def _count_weights(node: KernelNode) -> int:
    assert isinstance(node.operation, RowwiseOp)
    reads = {(access, loop.lanes) for loop in node.operation.loops for access in loop.reads}
    return sum(lanes for access, lanes in reads if isinstance(access, MatmulAccess))


def _add_copy(
    builder: ProgramBuilder, node: KernelNode, rows: Value, length: Value, *contexts: Value
) -> dict[Value, Value]:
    """Return the selection that replaces each output of `node`. Equal sorts are merged afterwards."""
    op, edges = node.operation, length.shape[0]
    assert isinstance(op, RowwiseOp)
    (flag,) = builder.add_extern("may_classify_edges", node.indices[0], outputs={"may_classify": FLAG})
    (classes,) = builder.add_extern(
        "classify_edges", length, *contexts, outputs={"classes": IndexType(edges, edges)}
    )
    inputs = tuple(
        spec._replace(class_index=op.index_count) if operand is rows and spec.access == "row" else spec
        for operand, spec in zip(node.operands, op.inputs)
    )
    op, sizes = replace(op, inputs=inputs, index_count=op.index_count + 1), (*node.sizes, node.sizes[0])
    types = [output.type for output in node.outputs]
    outputs = builder.add_kernel(op, node.operands, (*node.indices, classes), sizes, types)
    return {old: builder.select(flag, new, old) for old, new in zip(node.outputs, outputs)}
