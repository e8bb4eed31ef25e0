"""Writes a package to disk, without overwriting or shadowing anything that gcomp did not generate."""

import importlib.util
import keyword
import os
import re
import sys
import unicodedata
from importlib.machinery import all_suffixes
from pathlib import Path

from gcomp.package.ownership import is_generated
from gcomp.package.staging import create_staging_directory
from gcomp.support.diagnostics import SpecError
from gcomp.support.files import write_staged

_RENAME = "rename the spec"
_RENAME_OR_MOVE = "rename the spec, or build elsewhere with `-o DIR`"


def get_package_directory(spec: Path, parent_directory: Path) -> Path:
    """Return the directory of the package for `spec`. Raises if its name clashes with another module."""
    name = re.sub(r"[-. ]", "_", unicodedata.normalize("NFKC", spec.stem))
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("__"):
        raise SpecError(str(spec), f"Python could not import a package called `{name}`", _RENAME)
    for neighbour in (parent_directory / f"{name}{suffix}" for suffix in all_suffixes()):
        if os.path.exists(neighbour):
            raise SpecError(str(spec), f"the package `{name}` would hide {neighbour}", _RENAME_OR_MOVE)
    if _is_installed(name, parent_directory / name):
        reason = f"the package `{name}` would clash with a module that Python finds"
        raise SpecError(str(spec), reason, _RENAME)
    return parent_directory / name


def _is_installed(name: str, directory: Path) -> bool:
    if name in sys.stdlib_module_names:
        return True
    module_spec = importlib.util.find_spec(name)
    if module_spec and module_spec.origin:
        origin = Path(module_spec.origin)
        return origin.parent.resolve() != directory.resolve() and not is_generated(origin)
    # Any directory on the path counts as a namespace package, so only installed ones matter.
    locations = module_spec.submodule_search_locations if module_spec else None
    return any(Path(path).parent.name in ("site-packages", "dist-packages") for path in locations or ())


def is_package_intact(directory: Path) -> bool:
    """Whether `directory` holds all files of a package, with valid checksums."""
    modules = (directory / "__init__.py", directory / "kernels.py")
    return all(map(is_generated, modules)) and any(map(is_generated, directory.glob("algebra-*.json")))


def write_package(directory: Path, files: dict[str, str], is_private: bool = False) -> None:
    """The previous package stays importable until the last file is renamed.

    Users' files are kept. A private directory has none, so damaged files there are replaced.
    """
    try:
        if not is_private:
            _check_owned(directory, files)
        directory.parent.mkdir(parents=True, exist_ok=True)
        with create_staging_directory(directory.parent) as staging:
            write_staged(directory, {name: text.encode() for name, text in files.items()}, staging)
        _remove_stale_files(directory, files)
    except OSError as error:
        raise SpecError(str(directory), f"cannot write the package: {error.strerror}") from None


def _check_owned(directory: Path, files: dict[str, str]) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise SpecError(str(directory), "this file is in the way of the package", _RENAME_OR_MOVE)
    for path in (directory / name for name in files):
        if (path.exists() or path.is_symlink()) and not is_generated(path):
            reason = "gcomp did not write this file, or it was edited"
            raise SpecError(str(path), reason, f"move it away, {_RENAME_OR_MOVE}")
    is_built = any(map(is_generated, [directory / "__init__.py", *directory.glob("algebra-*.json")]))
    if not is_built and any(path.name != "__pycache__" for path in directory.iterdir()):
        raise SpecError(str(directory), "gcomp did not create this directory", _RENAME_OR_MOVE)


def _remove_stale_files(directory: Path, files: dict[str, str]) -> None:
    generated = filter(is_generated, directory.glob("algebra-*.json"))
    stale = [path for path in generated if path.name not in files]
    # Python trusts old bytecode if the source has the same size and was written in the same second.
    stale += [path for name in files for path in directory.glob(f"__pycache__/{Path(name).stem}.*.pyc")]
    for path in stale:
        path.unlink(missing_ok=True)
