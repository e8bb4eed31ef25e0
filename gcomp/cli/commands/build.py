from pathlib import Path
from typing import Annotated

from typer import Option, echo

from gcomp import compiler
from gcomp.cli.options import Dtype, Settings, SpecPath, Tf32, check_spec_file
from gcomp.support.diagnostics import escape_control_characters

_OUTPUT = Option("--output", "-o", metavar="DIR", help="Write it here, not beside the spec.")
_TARGET = Option("--target", metavar="GPU", help="Also compile for cuda:90, hip:gfx942... May be repeated.")


def run_command(
    spec: SpecPath,
    output_directory: Annotated[Path | None, _OUTPUT] = None,
    settings: Settings = None,
    target_names: Annotated[list[str] | None, _TARGET] = None,
    dtype: Dtype = "float32",
    tf32: Tf32 = False,
) -> None:
    """Build a spec into a Python package of the same name."""
    checked = check_spec_file(spec, settings)
    if target_names:
        from gcomp.cli import targets, workload

        gpus = [targets.parse_target(name, dtype, tf32) for name in dict.fromkeys(target_names)]
    directory = compiler.build(checked, output_directory)
    models = ", ".join(model.name for model in checked.models)
    echo(escape_control_characters(f"Built {directory}: from {directory.name} import {models}"))
    if target_names:
        calls = workload.list_kernel_calls(compiler.import_spec_package(checked))
        for gpu in gpus:
            echo("\n".join(targets.format_listing(calls, targets.compile_calls(calls, gpu), gpu)))
