"""Shortens networks on edges: matrix products read through concatenations and through linear layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import cast

from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, add_all, read
from gcomp.algebra.folding import list_terms
from gcomp.algebra.rewrites import substitute_reads
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Extent, IndexType, KernelNode, Node, Program, Value
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.folding import add_identity

# A shallower matrix product costs more in stores than the copy that it saves.
_MIN_DEPTH = 16
# The matrices are multiplied in every call. Past this depth, a small molecule has too few edges to repay it.
_MAX_FOLDED_DEPTH = 256


def split_concatenations(program: Program) -> Program:
    """Let each matrix product of concatenated rows on edges read the parts instead."""
    edges, nodes = _list_edge_extents(program), []
    # For each column of a concatenation: the value that it is copied from, and the column there
    origins: dict[Value, list[tuple[Value, int]]] = {}
    for node in program.nodes:
        if isinstance(node, KernelNode) and _is_on_edges(node, edges):
            if columns := [(node.operands[x], n) for x, n in _list_copied_columns(_get_op(node))]:
                origins[node.outputs[0]] = [origins[x][n] if x in origins else (x, n) for x, n in columns]
            for value in filter(origins.__contains__, node.inputs):
                node = _split_matmuls(node, value, origins[value])
        nodes.append(node)
    return eliminate_dead_code(program.replace_nodes(nodes))


def _split_matmuls(node: KernelNode, value: Value, origins: list[tuple[Value, int]]) -> KernelNode:
    runs = groupby(range(len(origins)), lambda n: (origins[n][0], origins[n][1] - n))
    parts = [(source, shift, list(columns)) for (source, shift), columns in runs]
    if not _list_matmuls(node, value) or min(len(columns) for _, _, columns in parts) < _MIN_DEPTH:
        return node

    def read_parts(access: MatmulAccess, _: int, get_number: Callable[[Value], int]) -> Expr:
        _, start, depth, matrix, offset, pitch = access
        bounds = [(x, shift, max(start, n[0]), min(start + depth, n[-1] + 1)) for x, shift, n in parts]
        return add_all(
            read(MatmulAccess(get_number(x), a + shift, b - a, matrix, offset + (a - start) * pitch, pitch))
            for x, shift, a, b in bounds
            if a < b
        )

    return _replace_matmuls(node, value, read_parts)


def fold_dense_layers(program: Program) -> Program:
    """Fold each linear layer of scalars on edges into the matrices of its users, if that saves work."""
    edges, references = _list_edge_extents(program), dict[Value, Value]()
    for value in [node.outputs[0] for node in program.kernels if _is_on_edges(node, edges)]:
        layer = program.producers[value]
        if not (isinstance(layer, KernelNode) and _is_dense_layer(_get_op(layer))):
            continue
        users = [n for n in program.users[value] if isinstance(n, KernelNode) and _is_on_edges(n, edges)]
        users = [node for node in users if _list_matmuls(node, value)]
        if users and _is_profitable(program, layer, users):
            builder, (rows, weight) = ProgramBuilder(program), layer.operands
            for node in program.nodes:
                if isinstance(node, KernelNode) and node in users:
                    builder.layers = node.layers
                    # A reference that no kernel computes lets all identity matrices be created up front.
                    reference = references.get(weight, weight)
                    identity = add_identity(builder, reference, int(rows.shape[1]))
                    node = _add_folded_user(builder, layer, node, identity)
                    references[builder.nodes[-1].outputs[0]] = reference
                builder.append(node)
            program = program.replace_nodes(builder.nodes)
    return eliminate_dead_code(program)


def _is_profitable(program: Program, layer: KernelNode, users: list[KernelNode]) -> bool:
    (value,), (depth, width) = layer.outputs, (int(x.shape[1]) for x in (layer.operands[0], *layer.outputs))
    saved = sum((a.depth - depth) * lanes for node in users for a, lanes in _list_matmuls(node, value))
    others = [node for node in program.users[value] if node not in users]
    # A layer that remains only for an output still needs no gradient, as long as that output has none.
    if all(set(node.outputs) <= set(program.outputs) for node in others):
        saved += depth * width // (2 if others or value in program.outputs else 1)
    return saved > 0 and depth <= _MAX_FOLDED_DEPTH


def _add_folded_user(builder: ProgramBuilder, layer: KernelNode, user: KernelNode, identity: Value) -> Node:
    """Add the kernels that multiply the matrices, on the rows of `identity`. Return the new `user`."""
    (rows, weight), (value,), depth = layer.operands, layer.outputs, int(identity.shape[1])
    inputs, offsets, size = (OperandSpec(depth), *_get_op(user).inputs), {}, 0
    for access, lanes in _list_matmuls(user, value):
        offsets[access, lanes], size = size, size + depth * lanes
    loops = []
    for (access, lanes), offset in offsets.items():
        product = read(access._replace(rows=access.rows + 1, matrix=access.matrix + 1))
        loops.append(make_loop(lanes, [(MatmulAccess(0, 0, depth, len(inputs), offset, lanes), product)]))
    op = RowwiseOp("matrix_product", inputs, (OperandSpec(size, "shared"),), tuple(loops))
    op, numbers, _ = op.remove_unused_operands()
    matrix_rows = builder.apply(_get_op(layer), identity, weight)
    operands = [identity, *(matrix_rows if x is value else x for x in user.operands)]
    products = builder.apply(op, *(operands[n] for n in numbers), name="weight")

    def read_product(access: MatmulAccess, lanes: int, get_number: Callable[[Value], int]) -> Expr:
        return read(
            MatmulAccess(get_number(rows), 0, depth, get_number(products), offsets[access, lanes], lanes)
        )

    return _replace_matmuls(user, value, read_product)


def _list_edge_extents(program: Program) -> set[Extent]:
    """Edges are the rows that have two indices."""
    types = [x.type for x in (*program.inputs, *program.producers) if isinstance(x.type, IndexType)]
    counts = Counter(type.row_count for type in types if isinstance(type.segment_count, str))
    return {extent for extent, count in counts.items() if count > 1}


def _is_on_edges(node: KernelNode, edges: set[Extent]) -> bool:
    return node.is_row_local and len(node.outputs) == 1 and node.outputs[0].shape[0] in edges


def _get_op(node: KernelNode) -> RowwiseOp:
    """`node` is row-local."""
    return cast(RowwiseOp, node.operation)


@cache
def _list_copied_columns(op: RowwiseOp) -> list[tuple[int, int]]:
    """Return the operand and the column that each output column copies, or nothing if `op` computes."""
    copies = {}
    for lanes, writes in op.loops:
        for destination, value in writes:
            if not (
                isinstance(source := value.data, StridedAccess) and isinstance(destination, StridedAccess)
            ):
                return []
            for lane in range(lanes):
                column = destination.offset + lane * destination.stride
                if column in copies or op.inputs[source.tensor].access != "row":
                    return []
                copies[column] = source.tensor, source.offset + lane * source.stride
    return [copies[column] for column in sorted(copies)] if len(copies) == op.outputs[0].width else []


def _is_dense_layer(op: RowwiseOp) -> bool:
    """Whether `op` is one product of its whole row with a matrix."""
    if [spec.access for spec in op.inputs] != ["row", "shared"] or [len(x.writes) for x in op.loops] != [1]:
        return False
    match list_terms(op.loops[0].writes[0].value):
        case [(_, Expr(data=MatmulAccess(depth=depth)))]:
            return depth == op.inputs[0].width
    return False


def _list_matmuls(node: KernelNode, value: Value) -> list[tuple[MatmulAccess, int]]:
    """Return the matrix products of `value`, with their lane counts, if `node` has no other read of it."""
    accesses = dict.fromkeys((access, loop.lanes) for loop in _get_op(node).loops for access in loop.accesses)
    values = node.operands + node.outputs
    reads = [(access, lanes) for access, lanes in accesses if values[access.tensors[0]] is value]
    matmuls = [(access, lanes) for access, lanes in reads if isinstance(access, MatmulAccess)]
    return matmuls if matmuls == reads else []


def _replace_matmuls(
    node: KernelNode, value: Value, create: Callable[[MatmulAccess, int, Callable[[Value], int]], Expr]
) -> KernelNode:
    """Replace each matrix product of `value` by `create(access, lanes, get_number)`, where `get_number`
    numbers any value as an operand."""
    op, values = _get_op(node), [*node.operands, *node.outputs]

    def get_number(operand: Value) -> int:
        values.extend([operand] * (operand not in values))
        return values.index(operand)

    loops = []
    for loop in op.loops:

        def replace_read(access: MemoryAccess, lanes: int = loop.lanes) -> Expr:
            if isinstance(access, MatmulAccess) and values[access.rows] is value:
                return create(access, lanes, get_number)
            return read(access)

        loops.append(substitute_reads(loop, replace_read))
    # The output moves behind the new operands.
    count = len(op.inputs)
    added = values[count + 1 :]
    mapping = {count: len(values) - 1} | {n: n - 1 for n in range(count + 1, len(values))}
    specs = (OperandSpec(int(x.shape[-1]), "row" if x.shape[1:] else "shared") for x in added)
    op = replace(op, inputs=(*op.inputs, *specs), loops=tuple(loop.remap_operands(mapping) for loop in loops))
    op, numbers, _ = op.remove_unused_operands()
    return replace(node, operation=op, operands=tuple((*node.operands, *added)[n] for n in numbers))
