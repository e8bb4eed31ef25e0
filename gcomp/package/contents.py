"""The files of a package, as text."""

import hashlib
import json
import os
from dataclasses import astuple
from pathlib import Path
from typing import Any

from gcomp.algebra.operation import ALGEBRA_VERSION
from gcomp.checker.model import CheckedModel
from gcomp.checker.schema import describe_schema
from gcomp.checker.spec import Spec
from gcomp.jit.triton_source import list_package_digests, print_package_module
from gcomp.package.ownership import SIGNATURE_PREFIX, sign_text
from gcomp.package.ports import describe_port
from gcomp.package.source import print_models_module
from gcomp.program.ir import Program
from gcomp.program.passes import lower_for_execution, specialize_model
from gcomp.program.passes.edge_classes import get_gpu_flags
from gcomp.program.storage import PROGRAM_VERSION, encode_program
from gcomp.runtime.built_from import BuiltFrom, compute_text_digest


def generate_files(spec: Spec, programs: list[Program], directory: Path | None = None) -> dict[str, str]:
    """Return each file's text by name. `__init__.py` is last, and names the algebra file by its digest.

    Given the output `directory`, the package records the relative path to its spec.
    """
    specialized = (specialize_model(program, get_gpu_flags(program)) for program in programs)
    kernels = (node for program in specialized for node in lower_for_execution(program).kernels)
    operations = list(dict.fromkeys(node.operation for node in kernels))
    stored = {
        "signature": SIGNATURE_PREFIX,
        "versions": [PROGRAM_VERSION, ALGEBRA_VERSION],
        "spec": _describe_origin(spec, directory),
        "kernels": list_package_digests(operations),
        "models": {
            model.name: _describe_model(model, program) for model, program in zip(spec.models, programs)
        },
    }
    algebra = sign_text(json.dumps(stored, separators=(",", ":")) + "\n")
    algebra_file = f"algebra-{hashlib.sha256(algebra.encode()).hexdigest()[:8]}.json"
    return {
        algebra_file: algebra,
        "kernels.py": sign_text(f"# {SIGNATURE_PREFIX}\n{print_package_module(operations)}"),
        "__init__.py": sign_text(f"# {SIGNATURE_PREFIX}\n{print_models_module(spec.models, algebra_file)}"),
    }


def _describe_origin(spec: Spec, directory: Path | None) -> BuiltFrom:
    path = Path(spec.source.name)
    relative_path = os.path.relpath(path.parent.resolve(), directory.parent.resolve()) if directory else "."
    return BuiltFrom(
        Path(relative_path, path.name).as_posix(),
        compute_text_digest(spec.source.text),
        [f"{name}={json.dumps(value)}" for name, value in spec.overrides.items()],
    )


def _describe_model(model: CheckedModel, program: Program) -> dict[str, Any]:
    return {
        "inputs": [describe_port(model, name, value, is_input=True) for name, value in model.inputs.items()],
        "outputs": [describe_port(model, "result", output, is_input=False) for output in model.outputs],
        "state": [astuple(weight) for weight in model.weights],
        "schema": describe_schema(model),
        "program": encode_program(program),
    }
