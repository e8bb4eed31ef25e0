"""Graph traversal, shared by all IRs."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator


def postorder[Node: Hashable](
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]], excluded: Container[Node] = ()
) -> Iterator[Node]:
    """Yield each node once, after its children, skipping the nodes in `excluded` and their subgraphs.

    Iterative, because derivative graphs exceed Python's recursion limit.
    """
    visited: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in visited and node not in excluded:
                visited.add(node)
                stack.append((node, iter(children(node))))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent
