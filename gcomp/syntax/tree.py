"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gcomp.support.diagnostics import Span


@dataclass(frozen=True)
class Node:
    span: Span


@dataclass(frozen=True)
class Number(Node):
    value: int | float


@dataclass(frozen=True)
class Irreps(Node):
    multiplicity: int
    degree: int
    parity: int


@dataclass(frozen=True)
class Name(Node):
    text: str


@dataclass(frozen=True)
class ListLiteral(Node):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Subscript(Node):
    name: Name
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Argument:
    keyword: Name | None
    value: Expression


@dataclass(frozen=True)
class Call(Node):
    function: Name
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Negation(Node):
    operand: Expression


@dataclass(frozen=True)
class OperatorTerm(Node):
    """An operator, which the span covers, and its right operand. After `|>` the operand is a `Call`."""

    operator: str
    operand: Expression


@dataclass(frozen=True)
class OperatorChain(Node):
    """Left-associative operators of one precedence. The node is flat, so a long pipe does not nest."""

    first: Expression
    terms: tuple[OperatorTerm, ...]


Expression = Number | Irreps | Name | ListLiteral | Subscript | Call | Negation | OperatorChain


def iter_calls(root: Expression) -> Iterator[tuple[Call, bool]]:
    """Yield each call in `root`, and whether a pipe supplies its first argument.

    Iterative, because it also runs on expressions that exceed the nesting limit.
    """
    pending: list[tuple[Expression, bool]] = [(root, False)]
    while pending:
        node, is_piped = pending.pop()
        match node:
            case Call():
                yield node, is_piped
                pending += [(argument.value, False) for argument in reversed(node.arguments)]
            case OperatorChain():
                pending += [(link.operand, link.operator == "|>") for link in reversed(node.terms)]
                pending.append((node.first, False))
            case Negation():
                pending.append((node.operand, False))
            case ListLiteral() | Subscript():
                pending += [(item, False) for item in reversed(node.items)]


@dataclass(frozen=True)
class Assignment(Node):
    targets: tuple[Name, ...]
    value: Expression


@dataclass(frozen=True)
class Repeat(Node):
    count: Expression
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Return(Node):
    values: tuple[Expression, ...]


Statement = Assignment | Repeat | Return


@dataclass(frozen=True)
class GroupDeclaration(Node):
    value: Expression


@dataclass(frozen=True)
class Definition(Node):
    keyword: str
    name: Name
    value: Expression


@dataclass(frozen=True)
class Parameter:
    name: Name
    default: Expression | None = None


@dataclass(frozen=True)
class BlockDeclaration(Node):
    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Port:
    """`name: domain of type`, or `name: type`."""

    name: Name
    domain: Expression | None
    type: Expression


@dataclass(frozen=True)
class ModelDeclaration(Node):
    name: Name
    ports: tuple[Port, ...]
    body: tuple[Statement, ...]


Declaration = GroupDeclaration | Definition | BlockDeclaration | ModelDeclaration
