from pathlib import Path
from typing import Annotated

from typer import Option, echo

from gcomp.cli.options import Settings, SpecPath, check_spec_file
from gcomp.support.diagnostics import escape_control_characters
from gcomp.support.progress import report_progress


def run_command(
    spec: SpecPath,
    settings: Settings = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with pictures.")] = None,
) -> None:
    """Show each layer's types, weight sharing, paths, coefficients, cost and kernels."""
    checked = check_spec_file(spec, settings)
    with report_progress("explaining the spec"):
        if html:
            from gcomp.cli.explain.page import render_page, write_page

            write_page(html, render_page(checked))
            lines = [f"Wrote {html}"]
        else:
            from gcomp.cli.explain.text import format_explanation

            lines = list(format_explanation(checked))
    echo("\n".join(map(escape_control_characters, lines)).rstrip())
