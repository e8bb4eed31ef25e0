"""The explanation for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from gcomp.checker.spec import Spec
from gcomp.cli.explain import formatting
from gcomp.cli.explain.layers import LayerReport
from gcomp.cli.explain.summary import Summary, format_model_header, format_names, summarize_spec
from gcomp.symbolic.groups import FiniteGroup

# Larger patterns and couplings are only counted.
_MAX_POSITIONS, _MAX_COEFFICIENTS = 600, 200
_WIDTH = 110


def format_explanation(spec: Spec) -> Iterator[str]:
    summary = summarize_spec(spec)
    for model, layers in summary.models:
        yield from format_model_header(model, layers)
        yield ""
        yield from (line for layer in layers for line in _format_layer(layer))
        yield ""
    yield from (line for group in summary.groups for line in _format_group(group))
    yield from _format_sharings(summary)
    yield from _format_products(summary)


def _format_layer(layer: LayerReport) -> Iterator[str]:
    yield f"{layer.name} (line {layer.line}): {', '.join(layer.inputs) or 'index'} → {layer.output}"
    facts = [f"parameters: {layer.parameters:,}"] * bool(layer.parameters)
    if layer.flops:
        dense = layer.derivation.dense_flops
        facts.append(f"FLOPs: {layer.flops:,} per {layer.unit}" + (f" (dense: {dense:,})" if dense else ""))
    facts.append(f"symmetry: {layer.symmetry}")
    facts += [f"runs in: {layer.runs_in}"] * bool(layer.runs_in)
    yield f"    {'; '.join(facts)}"
    yield from (f"    {note}" for note in layer.derivation.notes)


def _format_group(group: FiniteGroup) -> Iterator[str]:
    yield f"Elements of {group}"
    yield from _format_table(formatting.tabulate_elements(group))
    yield f"Irreps of {group}"
    yield from _format_table([("", "dimension", "type", "character"), *formatting.tabulate_irreps(group)])
    yield ""


def _format_sharings(summary: Summary) -> Iterator[str]:
    for sharing, names in summary.sharings:
        yield f"Weight sharing in {format_names(names)}"
        yield f"  {formatting.describe_sharing(sharing)}"
        if sharing.position_count <= _MAX_POSITIONS and not sharing.basis:
            yield from (f"    {row}" for row in formatting.format_sharing_rows(sharing))
        yield ""


def _format_products(summary: Summary) -> Iterator[str]:
    for paths, names in summary.products:
        yield f"Paths of {format_names(names)}"
        rows = [(*path[:3], f"{path.weights:,}", formatting.format_sparsity(path)) for path in paths]
        yield from _format_table([("first", "second", "into", "weights", "coefficients"), *rows])
        yield ""
    for path in summary.couplings:
        yield f"Coefficients of {path.signature}: {formatting.format_sparsity(path)} are not zero"
        values = formatting.tabulate_coefficients(path)
        if sum(map(len, values.values())) <= _MAX_COEFFICIENTS:
            for value, positions in values.items():
                line = f"  {value:>12} at {' '.join(positions)}"
                yield from textwrap.wrap(line, _WIDTH, subsequent_indent=" " * 18)


def _format_table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for row in rows:
        yield f"  {'  '.join(str(cell).ljust(width) for cell, width in zip(row, widths))}".rstrip()
