from typing import Annotated

from typer import Option, echo

from gcomp import compiler
from gcomp.cli.options import Dtype, Settings, SpecPath, Tf32, check_spec_file
from gcomp.support.diagnostics import escape_control_characters


def run_command(
    spec: SpecPath,
    settings: Settings = None,
    dtype: Dtype = "float32",
    tf32: Tf32 = False,
    ship: Annotated[bool, Option("--ship", help="Write the table that ships with gcomp.")] = False,
) -> None:
    """Time the schedules of a spec's kernels on this GPU, and save the fastest."""
    package = compiler.import_spec_package(check_spec_file(spec, settings))
    from gcomp.cli.tune import tune_package

    for line in tune_package(package, dtype, tf32, ship):
        echo(escape_control_characters(line))
