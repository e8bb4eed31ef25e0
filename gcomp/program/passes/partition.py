"""Moves runs of nodes into programs of their own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby

from gcomp.program.ir import FLAG, OBJECT, ExternCall, KernelNode, Node, Program, ProgramCall, Value, is_call
from gcomp.program.radial import find_radial_networks
from gcomp.support.traversal import postorder

# A node that stays in the calling program, or a group of nodes that becomes a program of its own
Item = Node | list[Node]


def partition_graph(program: Program) -> Program:
    """Group the nodes that gcomp differentiates into as few calls as possible. Each is one autograd node.

    A node that must stay outside moves before the open group, or after it if it depends on the group. The
    group ends where one of its nodes would depend on such a deferred node.
    """
    items, result_masks = list[Item](), _compute_result_masks(program)
    group, deferred = list[Node](), list[Node]()
    group_values, deferred_values = set[Value](), set[Value]()
    for node in program.nodes:
        reads_group, reads_deferred = (not s.isdisjoint(node.inputs) for s in (group_values, deferred_values))
        if _belongs_in_group(node, reads_group):
            if reads_deferred:
                items += [*_split_group(group, result_masks), *deferred]
                group, deferred, group_values, deferred_values = [], [], set(), set()
            group.append(node)
            group_values.update(node.outputs)
        elif reads_group or reads_deferred:
            deferred.append(node)
            deferred_values.update(node.outputs)
        else:
            items.append(node)
    items += [*_split_group(group, result_masks), *deferred]
    return outline_groups(program, _copy_shared_nodes(program, items))


def _compute_result_masks(program: Program) -> dict[Node, int]:
    """Return for each node a bit for each output of `program` that depends on it."""
    masks: dict[Node, int] = {}
    for node in reversed(program.nodes):
        masks[node] = sum(1 << n for n, output in enumerate(program.outputs) if output in node.outputs)
        for user in (user for output in node.outputs for user in program.users[output]):
            masks[node] |= masks[user]
    return masks


def _split_group(group: list[Node], result_masks: dict[Node, int]) -> list[list[Node]]:
    """A backward pass from some results must not reach the weights or saved tensors of the others. A producer
    has all the bits of its users, so descending masks are a valid order."""
    parts = groupby(sorted(group, key=result_masks.__getitem__, reverse=True), result_masks.__getitem__)
    return [component for _, part in parts for component in _split_components(list(part))]


def _copy_shared_nodes(program: Program, items: list[Item]) -> Iterator[Item]:
    """Give each group the parts of radial networks that it reads. Pairs and forward mode need them whole.

    Likewise the kernels on weights alone. As the result of another group, a product of matrices would get a
    gradient whenever that group's backward pass runs, as it does for forces.
    """
    copied: set[Node] = {
        node
        for node in program.kernels
        if not any(isinstance(size, Value) for size in node.sizes)
        and all(isinstance(user, KernelNode) for x in node.outputs for user in program.users[x])
        and set(node.outputs).isdisjoint(program.outputs)
    }
    for network in find_radial_networks(program):
        is_private = all(isinstance(node, KernelNode) for node in network.consumers)
        if is_private and network.values.isdisjoint(program.outputs):
            copied.update([network.marker, *network.kernels])
    positions = {node: position for position, node in enumerate(program.nodes)}

    def list_copied_producers(node: Node) -> list[Node]:
        return [program.producers[x] for x in node.inputs if program.producers.get(x) in copied]

    for item in items:
        if not isinstance(item, list):
            yield item
        elif roots := [node for node in item if node not in copied]:
            yield sorted(postorder(roots, list_copied_producers), key=positions.__getitem__)


def _split_components(group: list[Node]) -> list[list[Node]]:
    """Nodes that share no computation may differ in dtype, and a program of kernels has only one."""
    subgraph = Program("", (), tuple(group), ())

    def list_neighbours(node: Node) -> list[Node]:
        producers = [subgraph.producers[x] for x in node.inputs if x in subgraph.producers]
        return producers + [user for output in node.outputs for user in subgraph.users[output]]

    roots: dict[Node, Node] = {}
    components: dict[Node, list[Node]] = {}
    for node in group:
        roots |= dict.fromkeys(postorder([node], list_neighbours, roots), node)
        components.setdefault(roots[node], []).append(node)
    return list(components.values())


def _belongs_in_group(node: Node, reads_group: bool) -> bool:
    if not isinstance(node, ExternCall) or node.kind == "linear" or is_call(node, "stop_gradient"):
        return True
    has_objects = any(value.type == OBJECT for value in node.inputs + node.outputs)
    has_flag = any(output.type == FLAG for output in node.outputs)
    return node.kind == "pure" and not has_objects and (reads_group or has_flag)


def group_kernel_runs(program: Program, is_native: Callable[[Node], bool]) -> Program:
    """Make a call of each run of two or more consecutive nodes for which `is_native` holds."""
    items: list[Item] = []
    for is_run, nodes in groupby(_hoist_externs(program, is_native), is_native):
        run = list(nodes)
        items += [run] if is_run and len(run) > 1 else run
    return outline_groups(program, items)


def _hoist_externs(program: Program, is_native: Callable[[Node], bool]) -> list[Node]:
    """Move each other node up to its last input, so that it interrupts fewer runs."""
    nodes: list[Node] = []
    for node in program.nodes:
        position = len(nodes)
        while position and not is_native(node) and not set(nodes[position - 1].outputs) & set(node.inputs):
            position -= 1
        nodes.insert(position, node)
    return nodes


def outline_groups(program: Program, items: Iterable[Item]) -> Program:
    items = list(items)
    inputs = [_list_free_values(item if isinstance(item, list) else [item]) for item in items]
    required, nodes, numbers = set(program.outputs).union(*inputs), list[Node](), count(1)
    for item, arguments in zip(items, inputs):
        if isinstance(item, list):
            outputs = tuple(output for node in item for output in node.outputs if output in required)
            callee = Program(f"{program.name}_{next(numbers)}", arguments, tuple(item), outputs)
            item = ProgramCall(callee, arguments, outputs=outputs)
        nodes.append(item)
    return replace(program, nodes=tuple(nodes))


def _list_free_values(nodes: list[Node]) -> tuple[Value, ...]:
    computed = {output for node in nodes for output in node.outputs}
    return tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in computed))
