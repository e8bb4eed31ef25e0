"""The token filter between the lexer and the parser: joins continued lines, and rejects invalid tokens."""

import re
from collections.abc import Iterable, Iterator

from lark import Token

from gcomp.support import limits
from gcomp.support.diagnostics import Source, Span, SpecError

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_DECLARATION_TOKENS = {"GROUP", "CONST", "FEATURE", "BLOCK", "MODEL"}
_CONTINUES_AFTER = {"|>", "+", "-", "*", "/", "//", "%", "**", "^", "=", ","}
_CONTINUES_BEFORE = {"|>", "+", "-", "{"}


def get_token_span(source: Source, token: Token) -> Span:
    return Span(source, token.start_pos or 0, token.end_pos or 0)


def join_continued_lines(source: Source, tokens: Iterable[Token]) -> Iterator[Token]:
    """Yield the tokens, with one line break at the end of each logical line."""
    open_brackets: list[Token] = []
    previous: Token | None = None
    line_break: Token | None = None
    for token in tokens:
        if token.type == "_NL":
            line_break = line_break or token
            continue
        in_brackets = bool(open_brackets) and open_brackets[-1] != "{"
        if line_break and not (in_brackets or previous in _CONTINUES_AFTER or token in _CONTINUES_BEFORE):
            yield line_break
        # Declaration keywords are ordinary names except at the start of a top-level line.
        if token.type in _DECLARATION_TOKENS and (open_brackets or (previous and not line_break)):
            token = token.update("NAME")
        _check_token(get_token_span(source, token), token)
        _match_brackets(source, token, open_brackets)
        yield token
        previous, line_break = token, None
    if open_brackets:
        raise _create_unclosed_error(source, open_brackets[-1])


def _create_unclosed_error(source: Source, opener: Token) -> SpecError:
    fix = f"add `{_CLOSING_BRACKETS[opener]}`"
    return SpecError(get_token_span(source, opener), f"this `{opener}` is never closed", fix)


def _match_brackets(source: Source, token: Token, open_brackets: list[Token]) -> None:
    if token.type == "RETURN" and open_brackets and open_brackets[-1] != "{":
        raise _create_unclosed_error(source, open_brackets[-1])
    if token in _CLOSING_BRACKETS:
        open_brackets.append(token)
        if len(open_brackets) > limits.NESTING:
            raise SpecError(get_token_span(source, token), f"brackets nest more than {limits.NESTING} deep")
    elif token in _CLOSING_BRACKETS.values():
        if token not in (_CLOSING_BRACKETS[opener] for opener in open_brackets):
            raise SpecError(get_token_span(source, token), f"this `{token}` closes nothing", "remove it")
        if _CLOSING_BRACKETS[open_brackets[-1]] != token:
            raise _create_unclosed_error(source, open_brackets[-1])
        open_brackets.pop()


def _check_token(span: Span, token: Token) -> None:
    if token.type == "AMBIGUOUS":
        irrep, number = token.split("+")
        fix = f"write `{irrep}{number}` for the number, or `{irrep} + {number}e` for the irreps"
        raise SpecError(span, f"`{token}` could be a number or a sum of irreps", fix)
    if token.type == "MALFORMED":
        product = re.fullmatch(r"([0-9]+)x?([a-z]{3,})", token)
        fix = f"write `{product[1]} * {product[2]}`" if product else "irreps look like `32x1o` or `0e`"
        raise SpecError(span, f"`{token}` is neither a number nor an irrep", fix)
    if token.type == "NAME" and not token.isidentifier():
        position = next(n for n in range(len(token)) if not token[: n + 1].isidentifier())
        raise create_character_error(span.source, span.start + position)


def create_character_error(source: Source, position: int) -> SpecError:
    character = source.text[position]
    fixes = {
        "|>": "the pipe is `|>`",
        ";": "write one statement a line",
        "\u2212\u2013\u2014": "write a plain `-`",
        "\u00d7": "write `*`, or `x` as in `32x0e`",
        "\"'": "words such as `max` take no quotes",
    }
    is_visible = character.isascii() and character.isprintable()
    description = f"`{character}`" if is_visible else f"U+{ord(character):04X}"
    fix = next((fix for characters, fix in fixes.items() if character in characters), "remove it")
    return SpecError(Span(source, position, position + 1), f"unexpected character {description}", fix)
