"""A built package's record of its spec, used to detect that it is stale and to name the rebuild command."""

import hashlib
import shlex
import unicodedata
from pathlib import Path
from typing import NamedTuple

from gcomp.support import limits


def compute_text_digest(text: str) -> str:
    """The digest ignores line endings, which version control may change."""
    lines = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).splitlines()
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:16]


class BuiltFrom(NamedTuple):
    """`path` is the spec's path relative to the directory that contains the package."""

    path: str
    digest: str
    settings: list[str]

    def has_changed(self, directory: Path) -> bool:
        """False if the spec cannot be read, since a package does not need it."""
        path = directory / self.path
        try:
            if not path.is_file():
                return False
            with path.open("rb") as file:
                return (
                    compute_text_digest(file.read(limits.FILE_BYTES + 1).decode(errors="replace"))
                    != self.digest
                )
        except OSError:
            return False

    def format_command(self, directory: Path) -> str:
        output_option = ["-o", str(directory)] if "/" in self.path else []
        settings = (argument for setting in self.settings for argument in ("--set", setting))
        spec = (directory / self.path).parent.resolve() / Path(self.path).name
        return shlex.join(["gcomp", "build", str(spec), *output_option, *settings])
