"""Specs in IPython and Jupyter: after `%load_ext gcomp.notebook`, a cell may start with `%%geq`."""

import sys
from typing import Any

from gcomp import compiler
from gcomp.checker.report import format_report
from gcomp.support.diagnostics import SpecError


def load_ipython_extension(shell: Any) -> None:
    def geq(line: str, cell: str) -> None:
        """Builds the cell, and defines its models. The line may override constants: `%%geq width=64`."""
        try:
            # The newline replaces the `%%geq` line, so that line numbers match the cell's.
            spec = compiler.check_text("\n" + cell, compiler.read_settings(line.split(), "cell"), "cell")
        except SpecError as error:
            # A traceback through the compiler would hide the message.
            lines = str(error).splitlines()
            error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
            raise
        package = compiler.import_spec_package(spec)
        for warning in spec.warnings:
            print(warning, file=sys.stderr)
        for model in spec.models:
            shell.push({model.name: getattr(package, model.name)})
            print(format_report(model))

    shell.register_magic_function(geq, "cell")
