"""Makes a call of each message region, which a back end runs on a tile or a chunk of edges at a time."""

from dataclasses import replace

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.linearity import is_linear
from gcomp.algebra.pipeline import Pipeline, PipelineStage
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import KernelNode, Node, Program, Size, Value, is_call
from gcomp.program.passes.buffers import assign_buffers
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.partition import outline_groups
from gcomp.program.radial import list_matmul_rows
from gcomp.program.regions import RegionAnalysis, get_row_width, list_edge_extents


def outline_message_regions(program: Program) -> Program:
    """Each region gets its own copy of the expansions that it reads, so that none is stored for all edges."""
    if not any(isinstance(item, list) for item in RegionAnalysis(program).items):
        return program
    analysis = RegionAnalysis(program := _distribute_over_sums(program))
    items = analysis.items
    groups = [
        _complete_region(program, item, analysis.expansions) if isinstance(item, list) else [item]
        for item in items
    ]
    program = eliminate_dead_code(program.replace_nodes(node for group in groups for node in group))
    live = [
        [program.producers[x] for node in g for x in node.outputs if x in program.producers] for g in groups
    ]
    return outline_groups(
        program,
        (
            list(dict.fromkeys(nodes)) if isinstance(item, list) else nodes[0]
            for item, nodes in zip(items, live)
            if nodes
        ),
    )


def _distribute_over_sums(program: Program) -> Program:
    """Apply each linear kernel that narrows a sum on edges to the terms instead. So each region finishes its
    own gradient of the Wigner matrices, and their sum over the layers is never stored."""
    builder, edge_extents, mapping = ProgramBuilder(program), list_edge_extents(program), dict[Value, Value]()

    def is_private_sum(x: Value) -> bool:
        is_private = len(program.users[x]) == 1 and x not in program.outputs
        return is_private and is_call(program.producers.get(x), "add")

    def apply_to_terms(node: Node, operand: Value, term: Value) -> Value:
        if is_private_sum(term):
            return builder.add(*(apply_to_terms(node, operand, x) for x in program.producers[term].arguments))  # type: ignore[union-attr]
        builder.clone([node], copies := {operand: term})
        return copies[node.outputs[0]]

    for node in program.nodes:
        builder.append(node)
        if not (isinstance(node, KernelNode) and (rows := node.outputs[0].shape[0]) in edge_extents):
            continue
        for number, x in enumerate(node.operands if len(node.outputs) == 1 else ()):
            is_narrowed = 2 * get_row_width(node.outputs[0], rows) < get_row_width(x, rows)
            is_candidate = is_narrowed and is_private_sum(x) and node.operands.count(x) == 1
            if is_candidate and not list_matmul_rows(node) and is_linear(node.operation, (number,)):  # type: ignore[arg-type]
                mapping[node.outputs[0]] = apply_to_terms(builder.nodes.pop(), x, x)
                break
    return eliminate_dead_code(program.replace_nodes(builder.nodes, mapping))


def _complete_region(program: Program, nodes: list[Node], expansions: dict[Value, set[Node]]) -> list[Node]:
    """Return `nodes` after copies of the expansions, with a kernel in place of each `add`."""
    builder, copies = ProgramBuilder(program), dict[Value, Value]()
    members = set(nodes)
    sources = (x for node in nodes for x in node.inputs if program.producers.get(x) not in members)
    expanding = set[Node]().union(*(expansions.get(x, ()) for x in sources))
    builder.clone(filter(expanding.__contains__, program.nodes), copies)
    clones, builder.nodes = builder.nodes, []
    for node in clones + [node.substitute(copies) for node in nodes]:
        if not isinstance(node, KernelNode):
            rows, width = node.outputs[0].shape
            total = read(StridedAccess(0, 0)) + read(StridedAccess(1, 0))
            loop, spec = make_loop(int(width), [(StridedAccess(2, 0), total)]), OperandSpec(int(width))
            op = RowwiseOp("add", (spec, spec), (spec,), (loop,))
            node = KernelNode(op, node.arguments, (), (builder.get_size(rows),), outputs=node.outputs)
        builder.append(node)
    return builder.nodes


def build_pipeline(region: Program) -> tuple[Pipeline, KernelNode]:
    """Return the pipeline of a program that `outline_message_regions` made, and the call of its interface."""
    segment_counts: dict[Value, Size] = {}
    specs: dict[Value, OperandSpec] = {}
    ops = []
    for node in region.kernels:
        segment_counts |= zip(node.indices, node.sizes[1:])
    indices = list(segment_counts)
    for node in region.kernels:
        op = node.operation
        assert isinstance(op, RowwiseOp)
        tensors = [
            spec._replace(access=indices.index(node.indices[spec.indices[0]])) if spec.indices else spec
            for spec in op.tensors
        ]
        specs |= zip(node.operands + node.outputs, tensors)
        inputs, outputs = tuple(tensors[: len(op.inputs)]), tuple(tensors[len(op.inputs) :])
        ops.append(replace(op, inputs=inputs, outputs=outputs, index_count=len(indices)))
    operands, assignment = tuple(x for x in specs if x not in region.producers), assign_buffers(region)
    numbers = {x: number for number, x in enumerate(operands + region.outputs)}
    numbers |= {x: len(numbers) + number for x, number in assignment.buffers.items()}
    inputs, outputs = (tuple(map(specs.__getitem__, values)) for values in (operands, region.outputs))
    interface = RowwiseOp("messages", inputs, outputs, (), len(indices))
    stages = (
        PipelineStage(op, tuple(numbers[x] for x in node.operands + node.outputs))
        for op, node in zip(ops, region.kernels)
    )
    sizes = (region.kernels[0].sizes[0], *segment_counts.values())
    return (
        Pipeline(interface, tuple(width for _, width in assignment.shapes), tuple(stages)),
        KernelNode(interface, operands, tuple(indices), sizes, outputs=region.outputs),
    )
