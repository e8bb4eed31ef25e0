"""Identifies the files that gcomp generated. Each contains its own checksum, which an edit invalidates."""

import hashlib
import re
from pathlib import Path

SIGNATURE_PREFIX = "built-by-gcomp:"
_SIGNATURE = re.compile(f"{SIGNATURE_PREFIX}[0-9a-f]{{16}}")


def sign_text(text: str) -> str:
    """Return `text` with its checksum inserted after the first `SIGNATURE_PREFIX`."""
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text.replace(SIGNATURE_PREFIX, SIGNATURE_PREFIX + checksum, 1)


def is_generated(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    return SIGNATURE_PREFIX in text and sign_text(_SIGNATURE.sub(SIGNATURE_PREFIX, text, 1)) == text
