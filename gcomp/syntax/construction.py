"""Turns lark's parse tree into the syntax tree: one method for each rule of the grammar."""

import unicodedata
from itertools import pairwise
from typing import Any

from lark import Token, Tree
from lark.exceptions import VisitError
from lark.visitors import Transformer_NonRecursive, v_args

from gcomp.support import limits
from gcomp.support.diagnostics import Source, Span, SpecError
from gcomp.syntax import tree
from gcomp.syntax.lines import get_token_span


def build_syntax_tree(source: Source, parse_tree: Tree) -> tuple[tree.Declaration, ...]:
    try:
        return _TreeBuilder(source).transform(parse_tree)
    except VisitError as error:
        raise error.orig_exc from None


@v_args(inline=True)
class _TreeBuilder(Transformer_NonRecursive):
    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._source = source

    def _get_span(self, first: Token | tree.Node, last: Token | tree.Node | None = None) -> Span:
        """Return the span from the start of `first` to the end of `last`."""
        span = get_token_span(self._source, first) if isinstance(first, Token) else first.span
        return span if last is None else span.to(self._get_span(last))

    def _parse_number(self, token: Token, digits: str) -> Any:
        if float(digits) > limits.MAGNITUDE:
            raise SpecError(self._get_span(token), f"numbers may not exceed {limits.MAGNITUDE:g}")
        return int(digits.lstrip("0") or "0") if digits.isdigit() else float(digits)

    def start(self, *declarations: tree.Declaration) -> tuple[tree.Declaration, ...]:
        return declarations

    def group(self, keyword: Token, value: tree.Expression) -> tree.GroupDeclaration:
        return tree.GroupDeclaration(self._get_span(keyword, value), value)

    def definition(self, keyword: Token, name: tree.Name, value: tree.Expression) -> tree.Definition:
        return tree.Definition(self._get_span(keyword, name), str(keyword), name, value)

    def block(self, keyword: Token, name: tree.Name, *rest: Any) -> tree.BlockDeclaration:
        return tree.BlockDeclaration(self._get_span(keyword, name), name, rest[:-2], rest[-1])

    def model(self, keyword: Token, name: tree.Name, *rest: Any) -> tree.ModelDeclaration:
        return tree.ModelDeclaration(self._get_span(keyword, name), name, rest[:-2], rest[-1])

    def parameter(self, name: tree.Name, default: tree.Expression | None = None) -> tree.Parameter:
        return tree.Parameter(name, default)

    def port(self, name: tree.Name, *parts: tree.Expression) -> tree.Port:
        return tree.Port(name, parts[0] if len(parts) == 2 else None, parts[-1])

    def body(self, *statements: tree.Statement) -> tuple[tree.Statement, ...]:
        return statements

    def assignment(self, *parts: Any) -> tree.Assignment:
        return tree.Assignment(parts[0].span.to(parts[-2].span), parts[:-1], parts[-1])

    def repeat(self, keyword: Token, count: tree.Expression, body: Any) -> tree.Repeat:
        return tree.Repeat(self._get_span(keyword), count, body)

    def result(self, keyword: Token, *values: tree.Expression) -> tree.Return:
        return tree.Return(self._get_span(keyword), values)

    def chain(self, first: tree.Expression, *rest: Any) -> tree.Expression:
        terms = []
        for operator, operand in zip(rest[::2], rest[1::2]):
            if operator == "|>" and isinstance(operand, tree.Name):
                operand = tree.Call(operand.span, operand, ())
            symbol = str(operator).replace("^", "**")
            terms.append(tree.OperatorTerm(self._get_span(operator), symbol, operand))
        _reject_ambiguous_residual(first, terms)
        return tree.OperatorChain(first.span.to(rest[-1].span), first, tuple(terms)) if terms else first

    def negation(self, minus: Token, operand: tree.Expression) -> tree.Negation:
        return tree.Negation(self._get_span(minus, operand), operand)

    def number(self, token: Token) -> tree.Number:
        return tree.Number(self._get_span(token), self._parse_number(token, token))

    def irrep(self, token: Token) -> tree.Irreps:
        multiplicity, _, degree = token[:-1].rpartition("x")
        numbers = self._parse_number(token, multiplicity or "1"), self._parse_number(token, degree)
        return tree.Irreps(self._get_span(token), *numbers, parity=1 if token[-1] == "e" else -1)

    def subscript(self, name: tree.Name, *rest: Any) -> tree.Subscript:
        return tree.Subscript(self._get_span(name, rest[-1]), name, rest[1:-1])

    def items(self, opener: Token, *rest: Any) -> tree.ListLiteral:
        return tree.ListLiteral(self._get_span(opener, rest[-1]), rest[:-1])

    def bracketed(self, opener: Token, value: tree.Expression, closer: Token) -> tree.OperatorChain:
        return tree.OperatorChain(self._get_span(opener, closer), value, ())

    def call(self, function: tree.Name, *rest: Any) -> tree.Call:
        return tree.Call(self._get_span(function, rest[-1]), function, rest[:-1])

    def argument(self, *parts: Any) -> tree.Argument:
        return tree.Argument(parts[0] if len(parts) == 2 else None, parts[-1])

    def name(self, token: Token) -> tree.Name:
        # Python normalises identifiers to NFKC, and these names become identifiers.
        return tree.Name(self._get_span(token), unicodedata.normalize("NFKC", str(token)))


def _reject_ambiguous_residual(first: tree.Expression, terms: list[tree.OperatorTerm]) -> None:
    """Reject `a + a |> f`, which parses as `f(a + a)` but is almost always meant as `a + f(a)`."""
    names = {first.text} if isinstance(first, tree.Name) else set()
    for term, next_term in pairwise(terms):
        if term.operator == "|>":
            names.clear()
        elif isinstance(term.operand, tree.Name):
            name, sign = term.operand.text, term.operator
            if name in names and next_term.operator == "|>":
                reason = f"this pipes the whole sum, not `{name}` alone"
                fix = f"add brackets: `{name} {sign} ({name} |> ...)` or `({name} {sign} {name}) |> ...`"
                raise SpecError(term.operand.span.to(next_term.span), reason, fix)
            names.add(name)
