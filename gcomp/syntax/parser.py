"""Reads a spec and parses it."""

import re
import unicodedata
from functools import cache
from importlib.resources import files
from pathlib import Path

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from gcomp.support import limits
from gcomp.support.diagnostics import DiagnosticCollector, Source, Span, SpecError, suggest_name
from gcomp.syntax import tree
from gcomp.syntax.construction import build_syntax_tree
from gcomp.syntax.lines import create_character_error, get_token_span, join_continued_lines

_DECLARATIONS = ("group", "const", "feature", "block", "model")
_DECLARATION_PATTERN = re.compile(rf"^({'|'.join(_DECLARATIONS)}) +\w", re.MULTILINE)
_ALIASES = {"def": "block", "fn": "block", "class": "model", "type": "feature", "let": "const"}
_TERMINAL_NAMES = {
    "EQUAL": "`=`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "LBRACE": "`{`",
    "_NL": "the end of the line",
    "$END": "the end of the file",
}


def read_source(path: Path) -> Source:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(str(path), f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SpecError(str(path), "it is not UTF-8 text", "save the spec as UTF-8") from None
    return create_source(str(path), text)


def create_source(name: str, text: str) -> Source:
    if len(text.encode(errors="replace")) > limits.FILE_BYTES:
        raise SpecError(name, f"a spec may hold at most {limits.FILE_BYTES // 1024} KiB")
    return Source(name, unicodedata.normalize("NFC", text))


@cache
def _load_grammar() -> Lark:
    text = files("gcomp.syntax").joinpath("geq.lark").read_text(encoding="utf-8")
    # Without `always_accept`, lark drops the error terminals, which no rule uses.
    return Lark(text, parser="lalr", lexer="basic", postlex=_ErrorTerminals())


class _ErrorTerminals:
    always_accept = ("AMBIGUOUS", "MALFORMED")

    def process(self, tokens: object) -> object:
        return tokens


def parse_spec(source: Source) -> tuple[tree.Declaration, ...]:
    """Return the declarations. After a syntax error, parsing resumes at the next declaration."""
    errors, start = DiagnosticCollector(), 0
    while not errors.is_full:
        try:
            declarations = _parse_from(source, start)
            break
        except SpecError as error:
            errors.add(error)
            span = error.diagnostics[0].location
            assert isinstance(span, Span)
            if not (next_declaration := _DECLARATION_PATTERN.search(source.text, max(span.start, start) + 1)):
                break
            start = next_declaration.start()
    errors.raise_errors()
    return declarations


def _parse_from(source: Source, start: int) -> tuple[tree.Declaration, ...]:
    parser = _load_grammar().parse_interactive()
    consumed: list[Token] = []
    try:
        for token in join_continued_lines(source, _load_grammar().lex(" " * start + source.text[start:])):
            parser.feed_token(token)
            consumed.append(token)
        return build_syntax_tree(source, parser.feed_eof(consumed[-1] if consumed else None))
    except UnexpectedCharacters as error:
        raise create_character_error(source, error.pos_in_stream or 0) from None
    except UnexpectedToken as error:
        raise _create_token_error(source, error.token, consumed, parser.accepts()) from None


def _create_token_error(source: Source, token: Token, consumed: list[Token], accepted: set[str]) -> SpecError:
    is_at_end = token.type in ("_NL", "$END")
    span = get_token_span(source, consumed[-1] if is_at_end else token)
    if is_at_end:
        span = Span(source, span.end, span.end)
    actual = _TERMINAL_NAMES[token.type] if is_at_end else f"`{token}`"
    if "MODEL" in accepted:
        fix = suggest_name(token, _DECLARATIONS, _ALIASES)
        expected, fix = "a declaration", fix or f"start the line with {', '.join(_DECLARATIONS)}"
    else:
        expected, fix = _describe_expected(token, consumed, accepted)
    return SpecError(span, f"expected {expected}, but found {actual}", fix)


def _describe_expected(token: Token, consumed: list[Token], accepted: set[str]) -> tuple[str, str]:
    """Return a description of the `accepted` terminals, and a suggested fix."""
    if token.type in ("REPEAT", "RETURN", "OF") and "NAME" in accepted:
        return "a name or a value", f"`{token}` is a reserved word"
    if "RETURN" in accepted:
        return "a statement", "a line goes on only after an operator, or before `|>`, `+` or `-`"
    if "NUMBER" in accepted:
        return "a value", ""
    if "NAME" in accepted:
        return ("a layer or a block" if consumed[-1] == "|>" else "a name"), ""
    if "PIPE" in accepted:
        if token.type in ("TIMES", "DIVIDE"):
            return "`|>`, `+` or `-` after a pipe", "put the pipe in brackets"
        terminator = next(name for name in ("RPAR", "RSQB", "LBRACE", "_NL") if name in accepted)
        return f"an operator or {_TERMINAL_NAMES[terminator]}", ""
    if accepted == {"COMMA", "EQUAL"}:
        fix = suggest_name(consumed[-1], ("return", "repeat"), {"for": "repeat"})
        return "`=`", fix or "a statement is `name = ...`, `repeat N { ... }` or `return ...`"
    if "COLON" in accepted:
        return "`:`", "give the parameter's type, as in `x: nodes of 1o` or `image: grid of trivial`"
    return " or ".join(text for name, text in _TERMINAL_NAMES.items() if name in accepted - {"$END"}), ""
