from typer import echo

from gcomp.checker.report import format_report
from gcomp.cli.options import Settings, SpecPath, check_spec_file


def run_command(spec: SpecPath, settings: Settings = None) -> None:
    """Check a spec, and print each model's types, size and symmetry."""
    for model in check_spec_file(spec, settings).models:
        echo(format_report(model))
