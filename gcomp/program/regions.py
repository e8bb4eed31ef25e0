"""Finds message regions: kernels over the same edges that gather rows, multiply them by matrices and scatter
the results. A region can run on a few edges at a time, so that its intermediates never exist for all."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import get_extent
from gcomp.program.cost import FLOPS_PER_ELEMENT, estimate_row_flops
from gcomp.program.ir import Extent, IndexType, KernelNode, Node, Program, TensorType, Value, is_call

# Kernels whose intermediates are all narrower than this gain too little to pay for a larger compilation.
MIN_MESSAGE_WIDTH = 256
# Holding this many further columns for each edge does not matter.
_NARROW_WIDTH = 16
# A stored number is written to a new page, which is cleared first, and read again.
_FLOPS_PER_STORED_ELEMENT = 4 * FLOPS_PER_ELEMENT


def list_edge_extents(program: Program) -> set[Extent]:
    """Return the row counts of the indices into rows that are no table, unless an index points to those rows
    too, as to nodes."""
    types = {x.type for node in program.kernels for x in node.indices if isinstance(x.type, IndexType)}
    row_counts = {type.row_count for type in types if isinstance(type.segment_count, str)}
    return {rows for rows in row_counts - {type.segment_count for type in types} if isinstance(rows, str)}


def get_row_width(value: Value, rows: Extent | None) -> int:
    """Return the width of `value`, or 0 unless it is a tensor with that many `rows`."""
    return int(value.shape[1]) if isinstance(value.type, TensorType) and value.shape[:-1] == (rows,) else 0


def _sum_widths(values: Iterable[Value], rows: Extent) -> int:
    return sum(get_row_width(x, rows) for x in values)


def _get_row_extent(node: Node) -> Extent | None:
    """Return the row count of `node`, if it can run on any part of its rows."""
    if is_call(node, "add"):
        rows, *columns = node.outputs[0].shape
        return rows if columns else None
    if not (isinstance(node, KernelNode) and isinstance(op := node.operation, RowwiseOp)):
        return None
    # Tables, pairs and classes of edges have schedules of their own.
    is_plain = all(spec.columns == spec.width and spec.class_index is None for spec in op.tensors)
    return get_extent(node.sizes[0]) if is_plain else None


def _count_matmul_flops(node: Node) -> int:
    return estimate_row_flops(node.operation, 0) if isinstance(node, KernelNode) else 0


class RegionAnalysis:
    """`program` has no effects."""

    def __init__(self, program: Program) -> None:
        self._program, edge_extents = program, list_edge_extents(program)
        # The row count of each node that may join a region
        candidates = ((node, _get_row_extent(node)) for node in program.nodes)
        self._extents = {node: rows for node, rows in candidates if rows and rows in edge_extents}
        # Whether rows that depend on a gather are multiplied by a matrix
        self._has_messages, gathered = False, set[Value]()
        for node, rows in self._extents.items():
            reads_gathered = not gathered.isdisjoint(node.inputs)
            self._has_messages |= reads_gathered and _count_matmul_flops(node) > 0
            if reads_gathered or (isinstance(node, KernelNode) and node.indices):
                gathered.update(x for x in node.outputs if get_row_width(x, rows))

    @cached_property
    def items(self) -> list[Node | list[Node]]:
        """The nodes in a valid order, with a list for each region."""
        if not self._has_messages:
            return list(self._program.nodes)
        levels, groups = self._assign_levels(), defaultdict[tuple[int, str], list[Node]](list)
        for node in self._program.nodes:
            groups[levels[node], str(self._extents.get(node, ""))].append(node)
        items: list[Node | list[Node]] = []
        for (_, rows), nodes in sorted(groups.items()):
            items += [nodes] if self._is_region(nodes, rows) else nodes
        return items

    @cached_property
    def expansions(self) -> dict[Value, set[Node]]:
        """The rows that are cheaper to compute again than to store, from rows of less than half their width,
        as Wigner matrices and gathered features are. Each has the nodes that compute it from those."""
        expansions: dict[Value, set[Node]] = {}
        for node, rows in self._extents.items():
            nodes = {node}.union(*(expansions.get(x, ()) for x in node.inputs))
            width = get_row_width(node.outputs[0], rows) if len(node.outputs) == 1 else 0
            is_cheap = sum(map(_count_matmul_flops, nodes)) <= _FLOPS_PER_STORED_ELEMENT * width
            if is_cheap and 2 * _sum_widths(self._list_sources(nodes), rows) < width:
                expansions[node.outputs[0]] = nodes
        return expansions

    def find_transient_values(self) -> dict[Value, bool]:
        """Return the values that need not exist for all edges, and for each whether it is cheaper to save
        than to recompute. They are the rows that stay inside a region, and the expansions that one reads."""
        transient, program = dict[Value, bool](), self._program
        for nodes in (item for item in self.items if isinstance(item, list)):
            rows, members = self._extents[nodes[0]], set(nodes)
            for node in nodes:
                expanding = (other for x in node.inputs for other in self.expansions.get(x, ()))
                transient |= {other.outputs[0]: False for other in expanding}
                is_costly = _count_matmul_flops(node) > _FLOPS_PER_STORED_ELEMENT * _sum_widths(
                    node.outputs, rows
                )
                for x in node.outputs:
                    if get_row_width(x, rows) and members.issuperset(program.users[x]):
                        transient[x] = is_costly
        return {x: is_costly for x, is_costly in transient.items() if x not in program.outputs}

    def _list_sources(self, nodes: set[Node]) -> set[Value]:
        return {x for node in nodes for x in node.inputs if self._program.producers.get(x) not in nodes}

    def _is_region(self, nodes: list[Node], rows: Extent) -> bool:
        members, users = set(nodes), self._program.users
        intermediates = (x for node in nodes for x in node.outputs if not members.isdisjoint(users[x]))
        is_wide = any(get_row_width(x, rows) >= MIN_MESSAGE_WIDTH for x in intermediates)
        return is_wide and any(map(_count_matmul_flops, nodes))

    def _count_barriers(self, value: Value, user: Node) -> int:
        """Return 1 if `user` must wait until the producer of `value` has run on all edges."""
        rows, producer_rows = self._extents.get(user), self._extents.get(self._program.producers[value])
        return int(producer_rows is not None and not (rows == producer_rows and get_row_width(value, rows)))

    def _assign_levels(self) -> dict[Node, int]:
        """At each level the other nodes run first, and then those on edges, which need only the current row
        of each other's results. Each runs at the first possible level, unless no more is held in memory if it
        runs with its users: as a radial network, or a value that a backward program recomputes."""
        levels, producers, users = dict[Node, int](), self._program.producers, self._program.users
        for node in self._program.nodes:
            bounds = (
                levels[producers[x]] + self._count_barriers(x, node) for x in node.inputs if x in producers
            )
            levels[node] = max(bounds, default=0)
        # A scatter or a reduction stays at its first level, and so do the nodes of that level that it needs.
        pinned: set[Node] = set()
        for node, rows in reversed(self._extents.items()):
            peers = (user for x in node.outputs for user in users[x] if levels[user] == levels[node])
            if not all(get_row_width(x, rows) for x in node.outputs) or not pinned.isdisjoint(peers):
                pinned.add(node)
        # The rows that must be held for the users of a value to run at a later level
        held = defaultdict[Value, set[Value]](set)
        for node, rows in self._extents.items():
            sources = set().union(*(held[x] for x in node.inputs))
            for x in node.outputs:
                is_fixed = node in pinned and x not in self.expansions
                held[x] = {x} if is_fixed or get_row_width(x, rows) < _sum_widths(sources, rows) else sources
        for node, rows in reversed(self._extents.items()):
            bounds = (levels[user] - self._count_barriers(x, user) for x in node.outputs for user in users[x])
            level = min(bounds, default=levels[node])
            added = (x for x in node.inputs if all(levels[user] < level for user in users[x]))
            width = _sum_widths(set().union(*(held[x] for x in added)), rows)
            if node not in pinned and width <= _sum_widths(node.outputs, rows) + _NARROW_WIDTH:
                levels[node] = level
        return levels
