"""Computes a radial network, and its matrix products, once for an edge and its reverse.

`isolate_radial_networks` marks the length from which each network starts. Derivatives are taken with one row
for each edge. `pair_edges` then rewrites each forward and backward program, for calls in which `match_edges`
has verified the pairs, and `match_contexts` that both edges of each have equal contexts.
"""

from collections.abc import Collection
from dataclasses import replace

from gcomp.algebra.linearity import is_linear
from gcomp.algebra.radial import pair_convolution
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.lowering.indexed import lower_gather
from gcomp.program.builder import ProgramBuilder, get_extent
from gcomp.program.ir import (
    FLAG,
    ExternCall,
    IndexType,
    KernelNode,
    Node,
    Program,
    SizeType,
    TensorType,
    Type,
    Value,
    extract_program,
    is_call,
)
from gcomp.program.radial import (
    Pairing,
    RadialNetwork,
    find_lengths,
    find_radial_networks,
    get_marked_tensors,
    get_pairing,
    list_matmul_rows,
    trace_network,
)


def isolate_radial_networks(program: Program) -> Program:
    """Give the convolutions on each graph a private copy of their networks, just before its first use."""
    lengths, builder = find_lengths(program), ProgramBuilder(program)
    copies: dict[tuple[Value, ...], dict[Value, Value]] = {}
    for node in program.nodes:
        if isinstance(node, KernelNode) and len(node.indices) == 2:
            rows = list_matmul_rows(node)
            if len(rows) == 1 and rows[0] in lengths:
                length, (kernels, contexts) = lengths[rows[0]], trace_network(program, lengths, rows[0])
                mapping = copies.setdefault(node.indices + contexts, {})
                if length not in mapping:
                    sources = _list_asymmetric_sources(program, contexts, node)
                    mapping[length] = _mark_length(builder, length, contexts, sources, node)
                builder.clone([kernel for kernel in kernels if kernel.outputs[0] not in mapping], mapping)
                node = node.substitute({rows[0]: mapping[rows[0]]})
        builder.append(node)
    return program.replace_nodes(builder.nodes)


def _list_asymmetric_sources(
    program: Program, contexts: tuple[Value, ...], convolution: KernelNode
) -> list[Value]:
    """If `contexts` gather other values from the senders than from the receivers, return the species or
    features that those come from. Unless they are equal on all nodes, a search for pairs would be wasted."""
    kernels = extract_program("", program.nodes, contexts).kernels
    gathers = {
        (kernel.indices[number], operand)
        for kernel in kernels
        for operand, spec in zip(kernel.operands, kernel.operation.inputs)
        for number in getattr(spec, "indices", ())
    }
    sent, received = ({x for index, x in gathers if index is end} for end in convolution.indices)
    nodes = set(map(get_extent, convolution.sizes[1:]))

    def is_source(value: Value) -> bool:
        rows = (
            value.shape[0] if isinstance(value.type, TensorType) else getattr(value.type, "row_count", None)
        )
        # A flag is computed before any kernel runs, and before any other flag is known.
        ancestors = extract_program("", program.nodes, [value]).nodes if rows in nodes else ()
        return rows in nodes and not any(isinstance(x, KernelNode) or is_call(x, "select") for x in ancestors)

    inputs = dict.fromkeys(value for kernel in kernels for value in kernel.inputs)
    return [] if sent == received else list(filter(is_source, inputs))


def _mark_length(
    builder: ProgramBuilder,
    length: Value,
    contexts: tuple[Value, ...],
    sources: list[Value],
    convolution: KernelNode,
) -> Value:
    edge_count, *node_counts = convolution.sizes
    edges, nodes, receivers = map(get_extent, convolution.sizes)
    pairs, marked = f"{edges}/2", {length.name: length.type}
    (may_pair,) = builder.add_extern(
        "may_pair_edges", *convolution.indices, *sources, outputs={"may_pair": FLAG}
    )
    (pair_count,) = builder.add_extern("count_pairs", edge_count, outputs={"pairs": SizeType(pairs)})
    types: dict[str, Type] = {"is_paired": FLAG}
    types |= {"pair_senders": IndexType(pairs, nodes), "pair_receivers": IndexType(pairs, receivers)}
    types |= {"first_edges": IndexType(pairs, edges), "second_edges": IndexType(pairs, edges)}
    is_paired, *indices = builder.add_extern(
        "match_edges", length, *convolution.indices, pair_count, outputs=types
    )
    if contexts:
        arguments = is_paired, *indices[2:], *contexts
        (is_paired,) = builder.add_extern("match_contexts", *arguments, outputs={"is_paired": FLAG})
    sizes = pair_count, *node_counts, edge_count, edge_count
    pairing = Pairing(is_paired, convolution.indices, tuple(indices), sizes)
    paired = builder.add_extern("mark_length", length, *contexts, *pairing, outputs=marked, kind="linear")
    unpaired = builder.add_extern("mark_length", length, *contexts, outputs=marked, kind="linear")
    return builder.select(may_pair, *paired, *unpaired)


def list_pairing_flags(program: Program) -> list[Value]:
    pairings = map(get_pairing, program.find_calls("mark_length"))
    return [pairing.is_paired for pairing in pairings if pairing]


def disable_pairing(program: Program) -> Program:
    def remove_pairs(node: Node) -> Node:
        if isinstance(node, ExternCall) and node.function == "mark_length":
            return replace(node, arguments=get_marked_tensors(node))
        return node

    return program.replace_nodes(map(remove_pairs, program.nodes))


def pair_edges(program: Program, true_flags: Collection[Value]) -> Program:
    """Rewrite the networks whose flag is in `true_flags`."""
    for number, network in enumerate(find_radial_networks(program)):
        if network.pairing and network.pairing.is_paired in true_flags:
            program = _pair_network(program, find_radial_networks(program)[number], network.pairing)
    return program


def _pair_network(program: Program, network: RadialNetwork, pairing: Pairing) -> Program:
    """A radial value keeps its row for the pair's first edge. A summed value gets the sum of both rows."""
    first_edges, pairs = pairing.indices[2], get_extent(pairing.sizes[0])
    summed = _find_summed_values(program, network)
    builder, paired = ProgramBuilder(program), dict[Value, Value]()
    for node in program.nodes:
        builder.layers = node.layers
        # Dead code elimination removes the network's nodes on edges, unless another node needs them.
        if node is network.marker:
            builder.append(node)
            for value, source in zip((*node.outputs, *network.contexts), get_marked_tensors(network.marker)):
                paired[value] = builder.apply(
                    lower_gather(int(value.shape[1])), source, indices=[first_edges]
                )
        elif node in network.kernels:
            builder.append(node)
            builder.clone([node], paired, pairs)
        elif isinstance(node, KernelNode) and _is_pairable_convolution(node, network, summed):
            values = node.operands + node.outputs
            paired |= {x: Value(x.name, TensorType((pairs, x.shape[1]))) for x in node.outputs if x in summed}
            numbers = tuple(n for n, x in enumerate(values) if x in network.values or x in summed)
            operation = pair_convolution(node.operation, numbers)
            node = replace(
                node.substitute({x: paired[x] for x in node.operands if x in network.values}),
                outputs=tuple(paired.get(x, x) for x in node.outputs),
            )
            builder.append(replace(node, operation=operation, indices=pairing.indices, sizes=pairing.sizes))
        elif not summed.isdisjoint(node.inputs):
            builder.clone([node], paired, pairs)
        else:
            builder.append(node)
    shared_outputs = {old: new for old, new in paired.items() if len(old.shape) == 1}
    return program.replace_nodes(builder.nodes, shared_outputs)


def _find_summed_values(program: Program, network: RadialNetwork) -> set[Value]:
    """Return the values on edges of which the program needs only the sum over each pair: the gradients of
    radial values, on their way to the parameters."""
    edges = network.marker.outputs[0].shape[0]
    summed = {x for x in program.producers if isinstance(x.type, TensorType) and x.shape[:-1] == (edges,)}
    summed -= network.values | set(program.outputs)
    previous_count = -1
    while len(summed) != previous_count:
        previous_count = len(summed)
        for node in program.nodes:
            if isinstance(node, KernelNode) and _is_pairable_convolution(node, network, summed):
                assert isinstance(node.operation, RowwiseOp)
                scattered = (
                    x for x, spec in zip(node.outputs, node.operation.outputs) if spec.access != "row"
                )
                summed -= {*node.inputs, *scattered}
            elif not _is_linear_on_pairs(node, network.values.union(network.contexts), summed):
                summed -= {*node.inputs, *node.outputs}
    return summed


def _is_pairable_convolution(node: KernelNode, network: RadialNetwork, summed: set[Value]) -> bool:
    assert network.pairing
    if node.indices != network.pairing.edge_indices or network.values.isdisjoint(node.operands):
        return False
    is_on_rows = all(x in node.row_operands for x in node.operands if x in network.values)
    return is_on_rows and all(
        x in network.values or (x in summed and x in node.outputs) for x in list_matmul_rows(node)
    )


def _is_linear_on_pairs(node: Node, radial: set[Value], summed: set[Value]) -> bool:
    """Whether `node` is linear in summed values, with coefficients that both edges of a pair share."""
    if is_call(node, "add"):
        return summed >= {*node.inputs, *node.outputs}
    if not (isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)) or node.indices:
        return False
    numbers = tuple(n for n, operand in enumerate(node.operands) if operand in summed)
    return (
        all(x in radial or x in summed for x in node.row_operands)
        and all(x in summed or len(x.shape) == 1 for x in node.outputs)
        and is_linear(node.operation, numbers)
    )
