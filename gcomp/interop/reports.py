"""The result of `gcomp.interop.report`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    """`name` is the module's name in `named_modules`, and `kind` the name of its class."""

    name: str
    kind: str
    remark: str

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({self.kind}){self.remark and ': '}{self.remark}"


@dataclass(frozen=True)
class Report:
    """Unpacks as `swapped, left`. `host_notice` names the packages in the model that have no adapters."""

    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]
    host_notice: str = ""

    def __iter__(self) -> Iterator[tuple[Entry, ...]]:
        return iter((self.swapped, self.left))

    def __str__(self) -> str:
        sections = [
            "\n  ".join([f"{title}: {len(entries)}", *map(str, entries)])
            for title, entries in (("Swapped", self.swapped), ("Left", self.left))
        ]
        return "\n".join(filter(None, [self.host_notice, *sections]))


def format_fallbacks(counts: Mapping[str, int]) -> list[str]:
    return [f"{count} calls ran the host's code, since {reason}" for reason, count in list(counts.items())]
