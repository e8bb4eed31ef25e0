"""The driver: from a spec to a checked model, a package on disk, or an imported module."""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from gcomp.checker.spec import Spec, check_spec
from gcomp.package.cached import Origin, load_cached_package
from gcomp.package.directory import get_package_directory, write_package
from gcomp.program.ir import Program
from gcomp.program.passes import optimize_model
from gcomp.support.diagnostics import Source, SpecError
from gcomp.support.progress import report_progress
from gcomp.syntax.parser import create_source, parse_spec, read_source


def check(path: str | os.PathLike[str], constants: Mapping[str, object] | None = None) -> Spec:
    """Parse and check the spec at `path`. Raises `SpecError` if it is invalid."""
    return _check_source(read_source(Path(path)), constants)


def check_text(text: str, constants: Mapping[str, object] | None = None, name: str = "spec") -> Spec:
    return _check_source(create_source(name, text), constants)


def _check_source(source: Source, constants: Mapping[str, object] | None) -> Spec:
    with report_progress("checking the spec"):
        return check_spec(source, parse_spec(source), constants or {})


def read_settings(settings: Iterable[str], location: str) -> dict[str, object]:
    """Parse overrides such as `width=64`. `location` is where an error is reported."""
    constants = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise SpecError(location, f"the setting `{setting}` gives no value", f"write `{name}=64`, say")
        constants[name] = _parse_setting(text)
    return constants


def _parse_setting(text: str) -> object:
    for read in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def build_programs(spec: Spec) -> list[Program]:
    """Return each model's program, as a package stores it."""
    return [optimize_model(model.build_program()) for model in spec.models]


def build(spec: Spec, parent_directory: Path | None = None) -> Path:
    """Write the package beside the spec, or in `parent_directory`. Returns its directory."""
    path = Path(spec.source.name)
    directory = get_package_directory(path, parent_directory or path.parent)
    write_package(directory, _generate_files(spec, directory))
    return directory


def load(path: str | os.PathLike[str], /, **constants: object) -> ModuleType:
    """Builds a spec into the cache and imports it. Keyword arguments override its constants."""
    return import_spec_package(_emit_warnings(check(path, constants)))


def loads(text: str, /, **constants: object) -> ModuleType:
    """As `load`, from the text of a spec."""
    return import_spec_package(_emit_warnings(check_text(text, constants)))


def _emit_warnings(spec: Spec) -> Spec:
    for warning in spec.warnings:
        warnings.warn(str(warning), stacklevel=3)
    return spec


def import_spec_package(spec: Spec) -> ModuleType:
    """Import the package of `spec`, building it into the cache if it is missing."""
    origin = Origin(spec.source.text, spec.overrides, Path(spec.source.name).name)
    return load_cached_package(origin, lambda: _generate_files(spec), unpickled)


def unpickled(origin: Origin, model: str) -> object:
    """Return an uninitialised model for a pickle to fill. Pickles refer to this function by name."""
    package = sys.modules.get(origin.package) or import_spec_package(check_text(*origin))
    return object.__new__(getattr(package, model))


def _generate_files(spec: Spec, directory: Path | None = None) -> dict[str, str]:
    # Imported lazily, so that checking a spec does not load the back ends.
    from gcomp.package.contents import generate_files

    with report_progress("building the package"):
        return generate_files(spec, build_programs(spec), directory)
