"""Loads what a built package has stored, so that importing it parses no spec and does no group theory."""

import json
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from gcomp.algebra.operation import ALGEBRA_VERSION
from gcomp.jit.triton_source import register_package_kernels
from gcomp.program.storage import PROGRAM_VERSION, decode_program
from gcomp.runtime.built_from import BuiltFrom
from gcomp.runtime.driver import Driver
from gcomp.runtime.model import Description
from gcomp.runtime.ports import FeatureSpec, decode_port
from gcomp.runtime.schema import Schema
from gcomp.runtime.scopes import Entry


def load_stored(package: ModuleSpec, algebra_file: str) -> dict[str, Description]:
    """Return each model's description by its name. The packages of every release call this function."""
    path = Path(str(package.origin)).with_name(algebra_file)
    try:
        # Through the loader, since the package may lie in a zip file or in memory.
        data = json.loads(package.loader.get_data(str(path)))  # type: ignore[union-attr]
    except (OSError, ValueError) as error:
        raise ImportError(f"cannot read {path}; run `gcomp build` on the spec again") from error
    _check_up_to_date(data, path.parent)
    register_package_kernels(f"{package.name}.kernels", data["kernels"])
    return {name: _decode_description(**model) for name, model in data["models"].items()}


def _check_up_to_date(data: dict[str, Any], directory: Path) -> None:
    spec = BuiltFrom(*data["spec"])
    command = spec.format_command(directory.parent)
    if data["versions"] != [PROGRAM_VERSION, ALGEBRA_VERSION]:
        raise ImportError(f"{directory} was built for another version of gcomp; run `{command}`")
    # Only a warning, so that the last good package stays usable while the spec is being edited.
    if spec.has_changed(directory.parent):
        warnings.warn(f"{directory} is older than its spec; run `{command}`", stacklevel=3)


def _decode_description(
    inputs: list[dict], outputs: list[dict], state: list[list], schema: dict, program: dict
) -> Description:
    return Description(
        {port.name: port for port in map(decode_port, inputs)},
        tuple(port for port in map(decode_port, outputs) if isinstance(port, FeatureSpec)),
        [Entry(*entry) for entry in state],
        Schema(**schema),
        Driver(decode_program(program)),
    )
