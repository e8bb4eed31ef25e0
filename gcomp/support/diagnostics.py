"""Errors in user input, as data: a location, a reason and a suggested fix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

from rich.cells import cell_len

_MAX_EXCERPT_LENGTH = 160
_MAX_ERRORS = 20


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)


class Span(NamedTuple):
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def to(self, other: Span) -> Span:
        return self._replace(end=other.end)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def format_excerpt(self) -> list[str]:
        """Return the first source line of the span, and a line of carets that underlines it."""
        line = self.source.text.split("\n")[self.line - 1].replace("\t", " ")
        skipped = max(0, self.column - 1 - _MAX_EXCERPT_LENGTH // 2) if len(line) > _MAX_EXCERPT_LENGTH else 0
        line = escape_control_characters(line[skipped : skipped + _MAX_EXCERPT_LENGTH])
        start = self.column - 1 - skipped
        marks = "^" * max(1, cell_len(line[start : start + self.end - self.start]))
        return [f"    {line}".rstrip(), f"    {' ' * cell_len(line[:start])}{marks}"]


@dataclass
class Diagnostic:
    """`place` is a span, or a file name. `calls` is the stack of block calls, innermost first."""

    location: Span | str
    reason: str
    fix: str = ""
    calls: list[tuple[str, Span]] = field(default_factory=list)
    severity: str = "error"

    def __str__(self) -> str:
        lines = [f"{self.location}: {self.severity}: {self.reason}"]
        lines += self.location.format_excerpt() if isinstance(self.location, Span) else []
        lines += [f"  fix: {self.fix}"] if self.fix else []
        lines += [f"  in {block}, called at {span}" for block, span in self.calls]
        return "\n".join(map(escape_control_characters, lines))


class SpecError(ValueError):
    """A spec is invalid. `diagnostics` lists every error that was found."""

    def __init__(self, location: Span | str, reason: str, fix: str = "") -> None:
        super().__init__(location, reason, fix)
        self.diagnostics = [Diagnostic(location, reason, fix)]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class DiagnosticCollector:
    """Collects errors, so that one run can report several. Only the first error at a location is kept."""

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []

    def add(self, error: SpecError) -> None:
        locations = {diagnostic.location for diagnostic in self.diagnostics}
        self.diagnostics += [new for new in error.diagnostics if new.location not in locations]

    @property
    def is_full(self) -> bool:
        return len(self.diagnostics) >= _MAX_ERRORS

    def raise_errors(self) -> None:
        if self.diagnostics:
            first = self.diagnostics[0]
            error = SpecError(first.location, first.reason, first.fix)
            error.diagnostics = self.diagnostics[:_MAX_ERRORS]
            raise error from None


def escape_control_characters(text: str) -> str:
    """Replace control characters, which a terminal would interpret."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def suggest_name(name: str, candidates: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """Return a "did you mean" hint if `name` is close to a candidate or an alias, else an empty string."""

    def normalize_name(candidate: str) -> str:
        return candidate.lower().replace("_", "")

    spellings = {normalize_name(candidate): candidate for candidate in candidates}
    for alias, candidate in (aliases or {}).items():
        if candidate.partition("(")[0] in spellings.values():
            spellings.setdefault(normalize_name(alias), candidate)
    matches = get_close_matches(normalize_name(name), spellings, n=1, cutoff=0.7)
    return f"did you mean `{spellings[matches[0]]}`?" if matches else ""


def join_words(words: Iterable[object], conjunction: str = "and") -> str:
    *leading, last = map(str, words)
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
