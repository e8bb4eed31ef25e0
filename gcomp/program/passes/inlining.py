"""Inlines row-wise kernels into the kernels that read them, so that the intermediate is never stored."""

from collections.abc import Callable
from dataclasses import replace

from gcomp.algebra.composition import compose, is_cheap
from gcomp.algebra.linearity import is_affine
from gcomp.algebra.rewrites import is_copy
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.cost import FLOPS_PER_ELEMENT, estimate_row_flops
from gcomp.program.ir import KernelNode, Node, Program


def inline_rowwise_ops(program: Program) -> Program:
    return _inline_producers(program, lambda producer, consumer: not (producer.indices or consumer.indices))


def inline_indexed_ops(program: Program) -> Program:
    """Inline gathers and constant scales into their users, and producers into scatters."""
    # `gcomp.export` replaces the gather that reads such an index by a padding.
    padding_indices = {call.outputs[0] for call in program.find_calls("index_padding")}
    line_indices = {call.outputs[0] for call in program.find_calls("index_lines")}

    def should_inline(producer: KernelNode, consumer: KernelNode) -> bool:
        indices = {*producer.indices, *consumer.indices}
        # The index from pixels to lines is sorted, so a norm and the layers after it stream as one kernel.
        if len(producer.indices) == 1 and indices <= line_indices:
            return _is_contiguous(producer) and _is_contiguous(consumer)
        return bool(indices) and indices.isdisjoint(padding_indices) and _is_profitable(producer, consumer)

    return _inline_producers(program, should_inline)


def _is_contiguous(node: KernelNode) -> bool:
    assert isinstance(node.operation, RowwiseOp)
    return all(getattr(a, "stride", 2) <= 1 for loop in node.operation.loops for a in loop.accesses)


def _is_profitable(producer: KernelNode, consumer: KernelNode) -> bool:
    first, second = producer.operation, consumer.operation
    assert isinstance(first, RowwiseOp) and isinstance(second, RowwiseOp)
    width, indices = first.outputs[0].width, {*producer.indices, *consumer.indices}
    if any(spec.columns > spec.width or spec.class_index is not None for spec in first.inputs):
        return False
    # `pair_edges` recognises a point convolution by its two indices.
    if 2 <= len(consumer.indices) < len(indices):
        return False
    # The rows of one segment may run on one thread, so only a memory-bound kernel gets a further index.
    extended = [node.operation for node in (producer, consumer) if indices != set(node.indices)]
    if any(estimate_row_flops(op) > FLOPS_PER_ELEMENT * width for op in extended):
        return False
    # The chain rule of a nonlinear producer, such as the harmonics, would move onto the consumer's lanes.
    is_free = len(first.inputs) == 1 and is_affine(first, (0,)) and estimate_row_flops(first) <= width
    return (is_free and _is_contiguous(producer)) or (is_copy(second) and bool(second.outputs[0].indices))


def _inline_producers(program: Program, predicate: Callable[[KernelNode, KernelNode], bool]) -> Program:
    """Inline each kernel into all its users, if `predicate(producer, consumer)` holds for each of them."""
    current: dict[Node, Node] = {node: node for node in program.nodes}
    # Users come later, so a node's users are still the original ones when it is visited.
    for original in program.nodes:
        producer = current[original]
        if not (isinstance(producer, KernelNode) and isinstance(op := producer.operation, RowwiseOp)):
            continue
        if [spec.access for spec in op.outputs] != ["row"] or producer.outputs[0] in program.outputs:
            continue
        users = program.users[producer.outputs[0]]
        consumers = [
            node
            for node in map(current.get, users)
            if isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)
        ]
        if len(consumers) < len(users) or (len(users) > 1 and not is_cheap(op)):
            continue
        fused = [predicate(producer, node) and _inline(producer, node) for node in consumers]
        if all(fused):
            current.update(zip(users, filter(None, fused)))  # type: ignore[arg-type]
            del current[original]
    return program.replace_nodes(current.values())


def merge_layers(*nodes: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))


def _inline(producer: KernelNode, consumer: KernelNode) -> KernelNode | None:
    first, second, (intermediate,) = producer.operation, consumer.operation, producer.outputs
    assert isinstance(first, RowwiseOp) and isinstance(second, RowwiseOp)
    added = {x: size for x, size in zip(producer.indices, producer.sizes[1:]) if x not in consumer.indices}
    indices, sizes = (*consumer.indices, *added), (*consumer.sizes, *added.values())
    first_specs = tuple(
        spec._replace(access=indices.index(producer.indices[spec.indices[0]])) if spec.indices else spec
        for spec in first.inputs
    )
    # One tensor is two operands if it is read through two indices.
    first_keys, second_keys = [*zip(producer.operands, first_specs)], [*zip(consumer.operands, second.inputs)]
    keys = [key for key in dict.fromkeys(first_keys + second_keys) if key != (intermediate, first.outputs[0])]
    operands = tuple(operand for operand, _ in keys)
    if intermediate in operands:
        return None
    operation = compose(
        replace(first, inputs=first_specs),
        replace(second, index_count=len(indices)),
        tuple(map(keys.index, first_keys)),
        tuple(keys.index(key) if key in keys else None for key in second_keys),
    )
    if operation is None:
        return None
    layers = merge_layers(producer, consumer)
    return KernelNode(operation, operands, indices, sizes, outputs=consumer.outputs, layers=layers)
