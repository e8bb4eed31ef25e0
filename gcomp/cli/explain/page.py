"""The explanation as one HTML page that needs no other file and runs no script."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer

from gcomp.checker.spec import Spec
from gcomp.cli.explain import formatting, pictures
from gcomp.cli.explain.summary import Summary, format_model_header, format_names, group_by, summarize_spec
from gcomp.highlighting import GeqLexer
from gcomp.jit.triton_source import PACKAGE_TARGET, print_package_module
from gcomp.program.printer import get_kernel_name
from gcomp.support.diagnostics import SpecError, escape_control_characters

# The largest number of items shown in a list, and of lines in a kernel
_MAX_ITEMS, _MAX_LINES = 60, 120
_GENERATOR = '<meta name="generator" content="gcomp explain">'


class KernelListing(NamedTuple):
    name: str
    layers: str
    line_count: int
    code: Markup


def render_page(spec: Spec) -> str:
    summary = summarize_spec(spec)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"format_names": format_names, "thousands": "{:,}".format}
    template = environment.from_string(files("gcomp.cli.explain").joinpath("page.jinja").read_text("utf-8"))
    return template.render(
        title=escape_control_characters(Path(spec.source.name).name),
        overrides=spec.overrides,
        spec=_highlight(spec.source.text, GeqLexer(stripnl=False), linenos="inline"),
        summary=summary,
        models=[(format_model_header(model, layers), layers) for model, layers in summary.models],
        sources=_list_kernels(summary),
        target=PACKAGE_TARGET,
        code_style=Markup(HtmlFormatter(style="friendly").get_style_defs(".code")),
        pictures=pictures,
        formatting=formatting,
        max_items=_MAX_ITEMS,
        max_lines=_MAX_LINES,
    )


def write_page(path: Path, page: str) -> None:
    """Overwrite `path` only if it is empty or is a page that gcomp wrote."""
    try:
        if path.is_file() and (old := path.read_text("utf-8", "replace")) and _GENERATOR not in old[:512]:
            raise SpecError(str(path), "gcomp did not write this file", "choose another name, or remove it")
        path.write_text(page, "utf-8")
    except OSError as error:
        raise SpecError(str(path), f"cannot write it: {error.strerror}") from None


def _list_kernels(summary: Summary) -> list[KernelListing]:
    """Kernels of one name differ only in their sizes, so only the first of each name is listed."""
    uses = ((kernel, layer) for _, layers in summary.models for layer in layers for kernel in layer.kernels)
    sources = []
    for same_name in group_by(uses, lambda use: use[0].name)[:_MAX_ITEMS]:
        operation = same_name[0][0]
        lines = print_package_module([operation]).split("\n\n\n", 1)[1].splitlines()
        layers = format_names([layer.name for kernel, layer in same_name if kernel == operation])
        code = _highlight("\n".join(lines[:_MAX_LINES]), PythonLexer())
        sources.append(KernelListing(get_kernel_name(operation), layers, len(lines), code))
    return sources


def _highlight(text: str, lexer: Lexer, **options: str) -> Markup:
    """Pygments escapes the text."""
    return Markup(pygments.highlight(text, lexer, HtmlFormatter(cssclass="code", **options)))
