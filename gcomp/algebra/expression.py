"""Scalar expressions. They are interned, so common subexpressions merge on construction.

The constructors simplify but never expand a product, so every derivative keeps the original factorisation.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from gcomp.support.traversal import postorder


class StridedAccess(NamedTuple):
    """Column `offset + lane * stride` of an operand. Stride 0 broadcasts a read and reduces a write."""

    tensor: int
    offset: int
    stride: int = 1

    @property
    def tensors(self) -> tuple[int, ...]:
        return (self.tensor,)

    def remap_operands(self, mapping: dict[int, int]) -> StridedAccess:
        return self._replace(tensor=mapping.get(self.tensor, self.tensor))


class MatmulAccess(NamedTuple):
    """The products `rows[start + k] * matrix[offset + k * pitch + lane]` for k in `range(depth)`.

    A read sums them over k. In a write, one of the two operands is an output, and it accumulates the other
    operand times the written value. These are the two gradients of the matrix product.
    """

    rows: int
    start: int
    depth: int
    matrix: int
    offset: int
    pitch: int

    @property
    def tensors(self) -> tuple[int, ...]:
        return (self.rows, self.matrix)

    def remap_operands(self, mapping: dict[int, int]) -> MatmulAccess:
        rows, matrix = (mapping.get(operand, operand) for operand in self.tensors)
        return self._replace(rows=rows, matrix=matrix)


MemoryAccess = StridedAccess | MatmulAccess


class Expr:
    """One node. `op` is one of:

    - `constant`, `read`: `data` is the number, or the `MemoryAccess`
    - `sum`: `data` holds one coefficient for each argument
    - `product`, `maximum`, `power`: of two arguments. The base of a power must not be negative.
    - `if_at_most`: `args[2] if args[0] <= args[1] else args[3]`
    - `exp`, `log`, `sqrt`, `reciprocal`, `sigmoid`, `softplus`, `tanh`, `erf`, `sinpi`, `cospi`: of one
    """

    __slots__ = ("__weakref__", "args", "data", "op")
    op: str
    args: tuple[Expr, ...]
    data: Any

    def __add__(self, other: Expr | float) -> Expr:
        return combine([(1.0, self), (1.0, lift(other))])

    def __sub__(self, other: Expr | float) -> Expr:
        return combine([(1.0, self), (-1.0, lift(other))])

    def __rsub__(self, other: float) -> Expr:
        return lift(other) - self

    def __neg__(self) -> Expr:
        return self * -1.0

    def __mul__(self, other: Expr | float) -> Expr:
        other = lift(other)
        if other.op == "constant":
            return combine([(other.data, self)])
        if self.op == "constant":
            return combine([(self.data, other)])
        return intern_expr("product", (self, other))

    def __truediv__(self, other: Expr | float) -> Expr:
        return self * (apply("reciprocal", other) if isinstance(other, Expr) else 1.0 / other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"<{self.op} of {len(self.args)}: {self.data}>"


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def intern_expr(op: str, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
    """Return the unique node with this content."""
    expr = Expr()
    expr.op, expr.args, expr.data = op, args, data
    return _interned.setdefault((op, args, data), expr)


def lift(value: Expr | float) -> Expr:
    # Adding zero normalises -0.0, which equals 0.0 but is serialised differently.
    return value if isinstance(value, Expr) else intern_expr("constant", data=float(value) + 0.0)


ZERO, ONE = lift(0), lift(1)


def read(access: MemoryAccess) -> Expr:
    return intern_expr("read", data=access)


def apply(function: str, *args: Expr | float) -> Expr:
    return intern_expr(function, tuple(map(lift, args)))


def if_at_most(left: Expr | float, right: Expr | float, then: Expr | float, otherwise: Expr | float) -> Expr:
    """Select by `left <= right`. Both branches are evaluated, so both must be finite."""
    if lift(then) is lift(otherwise):
        return lift(then)
    return apply("if_at_most", left, right, then, otherwise)


def combine(terms: Iterable[tuple[float, Expr]]) -> Expr:
    """Return the sum of `coefficient * term`, with equal terms merged and zeros removed."""
    merged: dict[Expr, float] = {}
    for coefficient, term in terms:
        if term.op == "sum" and len(term.args) == 1:
            coefficient, term = coefficient * term.data[0], term.args[0]
        if term.op == "constant":
            coefficient, term = coefficient * term.data, ONE
        merged[term] = merged.get(term, 0.0) + float(coefficient)
    merged = {term: coefficient for term, coefficient in merged.items() if coefficient != 0}
    if merged.keys() <= {ONE}:
        return lift(merged.get(ONE, 0.0))
    if list(merged.values()) == [1.0]:
        return next(iter(merged))
    return intern_expr("sum", tuple(merged), tuple(merged.values()))


def add_all(terms: Iterable[Expr]) -> Expr:
    return combine((1.0, term) for term in terms)


def walk(roots: Iterable[Expr], visited: Container[Expr] = ()) -> Iterator[Expr]:
    """Yield the nodes reachable from `roots` in postorder, skipping those in `visited`."""
    return postorder(roots, lambda expr: expr.args, visited)


def find_dependents(roots: Iterable[Expr], predicate: Callable[[MemoryAccess], bool]) -> dict[Expr, None]:
    """Return, in postorder, the nodes under `roots` that depend on a read that satisfies `predicate`."""
    dependents: dict[Expr, None] = {}
    for expr in walk(roots):
        if any(arg in dependents for arg in expr.args) or (expr.op == "read" and predicate(expr.data)):
            dependents[expr] = None
    return dependents


def substitute(roots: Iterable[Expr], replace: Callable[[MemoryAccess], Expr]) -> list[Expr]:
    """Return `roots` with each read replaced by `replace(access)`."""
    roots = list(roots)
    replacements: dict[Expr, Expr] = {}
    for expr in walk(roots):
        args = tuple(replacements[arg] for arg in expr.args)
        if expr.op == "read":
            replacements[expr] = replace(expr.data)
        elif expr.op == "sum":
            replacements[expr] = combine(zip(expr.data, args))
        elif expr.op == "product":
            replacements[expr] = args[0] * args[1]
        else:
            replacements[expr] = intern_expr(expr.op, args, expr.data)
    return [replacements[root] for root in roots]
