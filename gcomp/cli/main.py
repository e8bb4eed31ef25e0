"""The command line. A command imports torch and the back ends only when it runs, so `check` starts fast."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import typer

from gcomp.cli.commands import bench, build, check, dump, explain, tune, verify
from gcomp.support.diagnostics import SpecError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"gcomp {version('gcomp')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A compiler for equivariant neural networks."""


@contextmanager
def _report_errors() -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None


for module in (check, build, explain, verify, bench, dump, tune):
    app.command(module.__name__.rpartition(".")[2])(_report_errors()(module.run_command))
