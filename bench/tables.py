"""Markdown tables: printed row by row, and written between `<!-- NAME -->` and `<!-- end -->` in docs."""

import re
from collections.abc import Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


class Table:
    """The first `key_count` cells identify a row."""

    def __init__(self, name: str, caption: str, columns: Sequence[str], key_count: int = 1) -> None:
        self.name, self.caption, self.columns, self.key_count = name, caption, list(columns), key_count
        self.rows: list[list[str]] = []

    def add(self, cells: Sequence[str]) -> None:
        if not self.rows:
            print(f"\n{self.caption}\n\n{_format_table(self.columns, [])}")
        self.rows.append(list(cells))
        print(_format_row(cells), flush=True)

    def write(self, page: str, is_partial: bool = False, docs: Path = DOCS) -> None:
        """Replace the table of this name, or only these rows if `is_partial`. A new one goes to `page`."""
        if not self.rows:
            return
        opening = f"<!-- {self.name} -->\n"
        path = next((p for p in sorted(docs.glob("*.md")) if opening in p.read_text("utf-8")), docs / page)
        before, found, rest = path.read_text("utf-8").partition(opening)
        old, _, after = rest.partition("<!-- end -->\n")
        captions, rows = _parse_table(old if is_partial else "")
        rows += [dict(zip(self.columns, row, strict=True)) for row in self.rows]
        rows = list({tuple(row.values())[: self.key_count]: row for row in rows}.values())
        columns = [column for column in self.columns if any(row.get(column) for row in rows)]
        table = _format_table(columns, [[row.get(column, "") for column in columns] for row in rows])
        text = "\n\n".join([*dict.fromkeys([*captions, self.caption]), table])
        start = before if found else f"{before}\n"
        path.write_text(f"{start}{opening}{text}\n\n<!-- end -->\n{after}", "utf-8")


def format_three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _format_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(_format_row, [columns, ["---"] * len(columns), *rows]))


def _parse_table(text: str) -> tuple[list[str], list[dict[str, str]]]:
    """The captions, and the rows by column."""
    lines = list(filter(None, text.splitlines()))
    cells = [
        [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in lines
        if line.startswith("|")
    ]
    return [line for line in lines if not line.startswith("|")], [
        dict(zip(cells[0], row)) for row in cells[2:]
    ]
