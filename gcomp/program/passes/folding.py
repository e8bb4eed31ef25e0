"""Merges neighbouring scales and linear maps, and moves work from gathered rows to their table."""

from dataclasses import replace

from gcomp.algebra.folding import find_column_scales, multiply_linear_maps, scale_operand
from gcomp.algebra.rewrites import has_singularity, is_copy
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.lowering.indexed import lower_gather
from gcomp.program.builder import ProgramBuilder
from gcomp.program.cost import FLOPS_PER_ELEMENT, LAUNCH_FLOPS, estimate_row_flops
from gcomp.program.ir import FLAG, KernelNode, Node, Program, TensorType, Value, extract_program, is_call
from gcomp.program.passes.inlining import merge_layers
from gcomp.program.radial import list_matmul_rows

# Products of matrices are formed from this many rows on. With one threshold, a row count has one flag.
MIN_FOLDED_ROW_COUNT = 1024


def fold_scales(program: Program) -> Program:
    """Fold each constant scale into the matrix product or point convolution after it, or else before it."""
    for output in [node.outputs[0] for node in program.kernels]:
        node = program.producers.get(output)
        if not (isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)):
            continue
        if not (scales := find_column_scales(node.operation)):
            continue
        (source,), users = node.operands, program.users[output]
        folded = {user: _scale_value(user, output, scales, node, source) for user in users}
        if output in program.outputs or not all(folded.values()):
            producer = program.producers.get(source)
            if not (producer and program.users[source] == [node]) or source in program.outputs:
                continue
            folded = {producer: _scale_value(producer, source, scales, node, output)}
        if all(folded.values()):
            program = program.replace_nodes(folded.get(n) or n for n in program.nodes if n is not node)
    return program


def _scale_value(node: Node, old: Value, scales: tuple[float, ...], scale: Node, new: Value) -> Node | None:
    """Return `node` with `new` in place of its operand or output `old`, and the kernel `scale` folded in."""
    if not (isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)):
        return None
    values = node.operands + node.outputs
    # Other kernels are left to inlining. A tabulated convolution has no matrix product.
    if not (list_matmul_rows(node) or len(node.indices) > 1) or values.count(old) > 1:
        return None
    if not (operation := scale_operand(node.operation, values.index(old), scales)):
        return None
    outputs, layers = tuple(new if x is old else x for x in node.outputs), merge_layers(node, scale)
    return replace(node.substitute({old: new}), operation=operation, outputs=outputs, layers=layers)


def is_table_gather(node: Node | None) -> bool:
    """Whether `node` only gathers rows from a table whose row count is a constant."""
    if not (isinstance(node, KernelNode) and isinstance(op := node.operation, RowwiseOp) and is_copy(op)):
        return False
    return [spec.access for spec in op.tensors] == [0, "row"] and isinstance(node.sizes[1], int)


def hoist_over_gathers(program: Program) -> Program:
    """Apply each row-local kernel whose rows are gathered from small tables to the tables instead."""
    builder, gathers = ProgramBuilder(program), dict[Value, KernelNode]()
    for node in program.nodes:
        is_detached = is_call(node, "stop_gradient") and node.inputs[0] in gathers
        if is_detached or (isinstance(node, KernelNode) and _should_hoist(program, node, gathers)):
            tables = {x: gathers[x].operands[0] for x in node.inputs if x in gathers}
            gather, (output,) = gathers[next(iter(tables))], node.outputs
            builder.clone([node], tables, gather.operands[0].shape[0])
            operation = lower_gather(int(output.shape[1]))
            node = replace(gather, operation=operation, operands=(tables[output],), outputs=(output,))
        if isinstance(node, KernelNode) and is_table_gather(node):
            gathers[node.outputs[0]] = node
        builder.append(node)
    return program.replace_nodes(builder.nodes)


def _should_hoist(program: Program, node: KernelNode, gathers: dict[Value, KernelNode]) -> bool:
    rows = node.row_operands
    if not (node.is_row_local and len(node.outputs) == 1 and gathers.keys() >= set(rows)):
        return False
    if len({gathers[x].indices for x in rows}) != 1 or isinstance(node.sizes[0], int):
        return False
    if has_singularity(node.operation):
        return False
    flops = estimate_row_flops(node.operation)
    # If the old gather stays, the new one must cost less than the kernel that it replaces.
    is_only_user = all(program.users[x] == [node] for x in rows)
    is_cheaper = is_only_user or flops >= FLOPS_PER_ELEMENT * int(node.outputs[0].shape[1])
    # A call may have fewer rows than the table, so the work on the whole table must be negligible.
    return is_cheaper and int(gathers[rows[0]].operands[0].shape[0]) * flops <= LAUNCH_FLOPS


def add_identity(builder: ProgramBuilder, reference: Value, size: int) -> Value:
    """Add an identity matrix. Products with it convert between shared matrices and tensors of rows."""
    outputs = {"identity": TensorType((size, size))}
    return builder.add_extern("create_identity", reference, size, outputs=outputs)[0]


def fold_linear_maps(program: Program) -> Program:
    """In calls with many rows, replace two consecutive matrix products by one."""
    builder, folded = ProgramBuilder(program), set[Node]()
    for node in program.nodes:
        first = program.producers.get(node.operands[0]) if isinstance(node, KernelNode) else None
        is_candidate = isinstance(node, KernelNode) and isinstance(first, KernelNode) and first not in folded
        if is_candidate and _add_folded_map(builder, program, first, node):  # type: ignore[arg-type]
            folded.add(node)
        else:
            builder.append(node)
    return program.replace_nodes(builder.nodes)


def _add_folded_map(builder: ProgramBuilder, program: Program, first: KernelNode, second: KernelNode) -> bool:
    """Add the nodes that replace `second`, if that is profitable. Returns whether it is."""
    is_private = program.users[first.outputs[0]] == [second] and first.outputs[0] not in program.outputs
    if not (is_private and first.is_row_local and second.is_row_local):
        return False
    if not (operations := multiply_linear_maps(first.operation, second.operation)):
        return False
    (copy, multiply, combined), (row_count,) = operations, second.sizes
    if isinstance(row_count, int):  # the rows of a table
        return False
    size = copy.inputs[0].width
    overhead = size * (estimate_row_flops(copy) + estimate_row_flops(multiply)) + 3 * LAUNCH_FLOPS
    saved = sum(estimate_row_flops(node.operation) for node in (first, second)) - estimate_row_flops(combined)
    # A flag is computed before any kernel runs, and before any other flag is known.
    ancestors = extract_program("", program.nodes, [row_count]).nodes
    is_late = any(isinstance(node, KernelNode) or is_call(node, "select") for node in ancestors)
    if is_late or MIN_FOLDED_ROW_COUNT * saved < 1.5 * overhead:
        return False
    (x, weight), (output,) = first.operands, second.outputs
    builder.layers = merge_layers(first, second)
    identity = add_identity(builder, weight, size)
    products = builder.apply(multiply, identity, builder.apply(copy, identity, weight), second.operands[1])
    (unfolded,) = builder.append(replace(second, outputs=(replace(output),)))
    reference = next(x for x in (*program.inputs, *program.producers) if isinstance(x.type, TensorType))
    arguments = reference, row_count, MIN_FOLDED_ROW_COUNT
    (flag,) = builder.add_extern("has_many_rows", *arguments, outputs={"has_many_rows": FLAG})
    builder.select(flag, builder.apply(combined, x, products), unfolded)
    builder.nodes[-1] = replace(builder.nodes[-1], outputs=(output,))
    return True
