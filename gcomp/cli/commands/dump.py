from typing import Annotated, Literal

from typer import Option, echo

from gcomp.cli.options import Settings, SpecPath, check_spec_file

Stage = Literal[
    "syntax", "types", "unfused", "fused", "backward", "algebra", "cpu-plan", "gpu-plan", "llvm", "triton"
]


def run_command(
    spec: SpecPath,
    stage: Stage,
    settings: Settings = None,
    only: Annotated[str, Option(metavar="NAME", help="Only operations whose names have this prefix.")] = "",
) -> None:
    """Print one stage of the compiler."""
    checked = check_spec_file(spec, settings)
    from gcomp.cli.dump import dump_stage

    for line in dump_stage(checked, stage, only):
        echo(line)
