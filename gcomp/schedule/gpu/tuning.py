"""The tuning tables, which select a candidate schedule: the user's entry, else the shipped one.

Selection depends on neither a clock nor the sizes of a call, so results are bitwise reproducible. An entry
that matches no candidate is ignored.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs

from gcomp.algebra.operation import Operation, compute_digest
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.support.diagnostics import SpecError
from gcomp.support.files import write_atomically

SHIPPED_TABLE = Path(__file__).with_name("tuned.json")
_HINT = "repair it, or remove it and run `gcomp tune` again"


def get_user_table() -> Path:
    return Path(os.environ.get("GCOMP_TUNING_FILE") or platformdirs.user_data_path("gcomp") / "tuned.json")


def list_entries(digest: str, target: GpuTarget) -> list[Any]:
    """Return the tables' entries for the operation with `digest`, in order of precedence."""
    key = _format_key(digest, target)
    return [table[key] for table in map(read_table, (get_user_table(), SHIPPED_TABLE)) if key in table]


def select_candidate[Config](operation: Operation, target: GpuTarget, candidates: Sequence[Config]) -> Config:
    """Return the candidate that a table names, or else the first."""
    entries = list_entries(compute_digest(operation), target)
    return next((c for entry in entries for c in candidates if _encode_config(c) == entry), candidates[0])


def read_table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SpecError(str(path), f"cannot read this tuning table: {error}", _HINT) from error
    if not isinstance(table, dict):
        raise SpecError(str(path), "this tuning table is not a JSON object", _HINT)
    return table


def save_entry(path: Path, operation: Operation, target: GpuTarget, config: Any) -> None:
    """Writers hold a lock and replace the file atomically, so readers need no lock."""
    import fcntl  # Only GPU kernels are tuned, and those need Linux.

    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f"{path.name}.lock").open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            try:
                table = read_table(path)
                table[_format_key(compute_digest(operation), target)] = _encode_config(config)
                write_atomically(path, f"{json.dumps(table, indent=1, sort_keys=True)}\n".encode())
            finally:
                # Closing would not release it while a forked child holds the descriptor.
                fcntl.flock(lock_file, fcntl.LOCK_UN)
    except OSError as error:
        raise SpecError(str(path), f"cannot write this tuning table: {error}") from error


def _format_key(digest: str, target: GpuTarget) -> str:
    return f"{target} {target.dtype} {target.precision} {digest}"


def _encode_config(config: Any) -> Any:
    """Return `config` as `json.loads` would, with lists for tuples."""
    return json.loads(json.dumps(asdict(config)))
