"""Evaluates a radial network at a few hundred lengths, and lets the convolution interpolate its weights.

A front end requests it with `request_table(radial, length, ...)`, whose result is the radial operand of a
point convolution. The table is computed in every call, so it is never stale.

- With the further arguments `knot_count, cutoff, tolerance`, `tabulate_radial_networks` makes the program
  sample the network and check the error.
- Without them, `split_tables` moves the sampling to a second program, and the caller chooses the knots.

If the network gathers rows that depend on the species, the edges fall into classes with equal such rows. The
table then has a range of knots for each class, at which the network gathers what one edge of the class does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.lowering.indexed import lower_gather
from gcomp.lowering.radial import (
    MAX_TABLE_ROWS,
    STENCIL,
    lower_error_estimate,
    lower_lagrange_weights,
    tabulate_convolution,
)
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import (
    FLAG,
    Extent,
    ExternCall,
    IndexType,
    KernelNode,
    Program,
    SizeType,
    TensorType,
    Type,
    Value,
    extract_program,
)
from gcomp.support.traversal import postorder

# The row counts in `split_tables`. A window is the `STENCIL + 1` knots of one error estimate.
_STENCILS, _WINDOWS = "stencils", "windows"
_TABLE_ROWS, _SAMPLED_ROWS = f"{_STENCILS}+{STENCIL - 1}", f"{_WINDOWS}+{STENCIL}"


class _Table(NamedTuple):
    """The network's values at the knots, Lagrange's weights, and the index of each edge's stencil. With a
    `flag`, calls in which that is false run the exact convolution."""

    values: Value
    coefficients: Value
    stencils: Value
    flag: Value | None = None


class _Knots(NamedTuple):
    """The rows of a table. The other fields are the results of `classify_table_edges` and `index_knots`."""

    row_count: Extent
    stencil_count: Extent
    flag: Value | None = None
    classes: Value | None = None
    edges: Value | None = None
    windows: Value | None = None
    window_rows: Value | None = None


def tabulate_radial_networks(program: Program) -> Program:
    builder, class_knots = ProgramBuilder(program), dict[Any, _Knots]()

    def add_table(radial: Value, length: Value, knot_count: int, cutoff: float, tolerance: float) -> _Table:
        window_count, paths = knot_count - STENCIL, _list_index_paths(program, radial, length)
        if paths and (paths, knot_count) not in class_knots:
            class_knots[paths, knot_count] = _add_classes(builder, paths, knot_count, len(class_knots))
        rows = class_knots.get((paths, knot_count), _Knots(knot_count, window_count + 1))
        types: dict[str, Type] = {"knots": TensorType((rows.row_count, 1)), "first": length.type}
        types["stencil"] = IndexType(length.shape[0], rows.stencil_count)
        grid: tuple[Any, ...] = knot_count, cutoff, STENCIL, *filter(None, [rows.classes])
        knots, first, index = builder.add_extern("place_knots", length, *grid, outputs=types)
        lagrange = lower_lagrange_weights(cutoff, (knot_count - 1) / cutoff)
        coefficients = builder.apply(lagrange, length, first, name="lagrange")
        values = checked = _sample_network(builder, program, radial, length, knots, rows.edges)
        if rows.windows and rows.window_rows:  # The copy only renames the symbol of the row count.
            gather, windows = lower_gather(int(values.shape[1])), rows.windows
            checked = builder.apply(gather, builder.stop_gradient(values), indices=[rows.window_rows])
        else:
            types = {"rows": IndexType(window_count, window_count)}
            (windows,) = builder.add_extern("index_equal_segments", knots, window_count, 1, outputs=types)
        squares = _estimate_errors(builder, checked, windows)
        # The convolution reads the result of the check, so no pass or tracer removes it.
        arguments: tuple[Any, ...] = squares, index, knot_count, tolerance, *builder.layers[:1]
        (index,) = builder.add_extern("check_table", *arguments, outputs={"stencil": index.type})
        return _Table(values, coefficients, index, rows.flag)

    return _rewrite_convolutions(builder, program, add_table)


def _list_index_paths(program: Program, value: Value, length: Value) -> tuple[tuple[Value, ...], ...]:
    """Return the chains of indices, each from a row of `value` to a row of a constant-size table, that
    determine that row together with `length`."""

    @cache
    def list_paths(value: Value) -> tuple[tuple[Value, ...], ...]:
        if value is length or not isinstance(value.type, TensorType) or isinstance(value.shape[0], int):
            return ()
        node = program.producers[value]
        if not isinstance(node, KernelNode):
            return tuple(dict.fromkeys(path for x in node.inputs for path in list_paths(x)))
        paths: list[tuple[Value, ...]] = []
        for operand, spec in zip(node.operands, node.operation.inputs):
            prefix = tuple(node.indices[n] for n in spec.indices)  # type: ignore[union-attr]
            paths += [prefix + path for path in list_paths(operand) or [()]]
        return tuple(dict.fromkeys(filter(None, paths)))

    return list_paths(value)


def _add_classes(builder: ProgramBuilder, paths: Any, knot_count: int, number: int) -> _Knots:
    edges, stencils, windows = paths[0][0].type.row_count, f"{_STENCILS}{number}", f"{_WINDOWS}{number}"
    rows, window_rows = f"{stencils}+{STENCIL - 1}", f"{windows}+{STENCIL}"
    types: dict[str, Type] = {"has_table": FLAG, "classes": IndexType(edges, f"classes{number}")}
    flag, classes = builder.add_extern(
        "classify_table_edges", paths, knot_count, MAX_TABLE_ROWS, outputs=types
    )
    types = {"knot_edges": IndexType(rows, edges), "windows": IndexType(windows, windows)}
    types |= {"window_rows": IndexType(window_rows, rows)}
    types |= {f"size_{n}": SizeType(x) for n, x in enumerate((stencils, rows, windows, window_rows))}
    indices = builder.add_extern("index_knots", classes, knot_count, STENCIL, outputs=types)[:3]
    return _Knots(rows, stencils, flag, classes, *indices)


def split_tables(program: Program, cutoff: float | None) -> tuple[Program, Program]:
    """Return `program` with the further inputs of `name_table_inputs`, and the sampling program.

    That takes the weights among the inputs of `program`, and those of `name_sampler_inputs`. For each table
    it returns the values at the knots, and the result of `lower_error_estimate`. From `cutoff` on, if it is
    given, the networks must be constant.
    """
    builder, sampler = ProgramBuilder(program), ProgramBuilder(program)
    for owner, symbols in ((builder, (_STENCILS, _TABLE_ROWS)), (sampler, (_WINDOWS, _SAMPLED_ROWS))):
        for symbol in symbols:
            owner.add_input(symbol, SizeType(symbol))
    knots = sampler.add_input("knots", TensorType((_SAMPLED_ROWS, 1)))
    windows = sampler.add_input("window_index", IndexType(_WINDOWS, _WINDOWS))
    edges = program.find_calls("request_table")[0].outputs[0].shape[0]
    first = builder.add_input("first_knots", TensorType((edges, 1)))
    density = builder.add_input("knot_density", TensorType((1,)))
    index, samples = builder.add_input("stencil_index", IndexType(edges, _STENCILS)), list[Value]()

    knot_edges = sampler.add_input("knot_edges", IndexType(_SAMPLED_ROWS, edges))

    def add_table(radial: Value, length: Value) -> _Table:
        values = builder.add_input(f"table_{len(samples) // 2}", TensorType((_TABLE_ROWS, radial.shape[1])))
        sampled = _sample_network(sampler, program, radial, length, knots, knot_edges)
        samples.extend([sampled, _estimate_errors(sampler, sampled, windows)])
        lagrange = lower_lagrange_weights(cutoff, None)
        return _Table(values, builder.apply(lagrange, length, first, density, name="lagrange"), index)

    tabulated = _rewrite_convolutions(builder, program, add_table)
    sampler.inputs += program.inputs
    sampler.nodes = [*extract_program("", [*program.nodes, *sampler.nodes], samples).nodes]
    inputs = (*program.inputs, *builder.inputs)
    return replace(tabulated, inputs=inputs), sampler.build("sample_tables", samples)


def name_sampler_inputs(knots: Any, window_index: Any, knot_edges: Any) -> dict[str, Any]:
    """`knot_edges` selects an edge of each knot's class. It may be None if there are no classes."""
    sizes = {_SAMPLED_ROWS: len(knots), _WINDOWS: len(knots) - STENCIL}
    return sizes | {"knots": knots, "window_index": window_index, "knot_edges": knot_edges}


def name_table_inputs(
    tables: Sequence[Any], first_knots: Any, stencil_index: Any, density: Any
) -> dict[str, Any]:
    sizes = {_TABLE_ROWS: len(tables[0]), _STENCILS: len(tables[0]) - STENCIL + 1}
    edges = {"first_knots": first_knots, "stencil_index": stencil_index, "knot_density": density}
    return sizes | edges | {f"table_{n}": table for n, table in enumerate(tables)}


def _rewrite_convolutions(
    builder: ProgramBuilder, program: Program, add_table: Callable[..., _Table]
) -> Program:
    """Common subexpression elimination later merges what several convolutions share."""
    requests = {request.outputs[0]: request for request in program.find_calls("request_table")}
    for node in program.nodes:
        radial = next((x for x in node.inputs if x in requests), None)
        if radial and isinstance(node, KernelNode):
            assert isinstance(node.operation, RowwiseOp)
            builder.layers, operands = node.layers, list(node.operands)
            values, coefficients, index, flag = add_table(*requests[radial].arguments)
            assert isinstance(index.type, IndexType)
            convolution, project, matrix = tabulate_convolution(node.operation, operands.index(radial))
            operands[matrix] = builder.apply(project, values, operands[matrix], name="table")
            operands[operands.index(radial)] = coefficients
            indices, sizes = (*node.indices, index), (*node.sizes, builder.get_size(index.type.segment_count))
            tabulated = replace(
                node, operation=convolution, operands=tuple(operands), indices=indices, sizes=sizes
            )
            if flag is None:
                builder.append(tabulated)
                continue
            branches = tabulated, node.substitute({radial: requests[radial].arguments[0]})
            results = [builder.append(replace(x, outputs=(replace(x.outputs[0]),)))[0] for x in branches]
            builder.append(
                ExternCall("select", (flag, *results), "pure", outputs=node.outputs, layers=node.layers)
            )
        elif requests.keys().isdisjoint(node.outputs):
            builder.append(node)
    return program.replace_nodes(builder.nodes)


def _sample_network(
    builder: ProgramBuilder,
    program: Program,
    radial: Value,
    length: Value,
    knots: Value,
    knot_edges: Value | None,
) -> Value:
    """Copy the nodes on edges from `length` to `radial`, and return their result at `knots`."""

    def list_row_inputs(value: Value) -> list[Value]:
        inputs = program.producers[value].inputs
        return [x for x in inputs if isinstance(x.type, TensorType) and x.shape[0] == length.shape[0]]

    mapping, rows = {length: knots}, knots.shape[0]
    for node in (program.producers[value] for value in postorder([radial], list_row_inputs, {length})):
        indices = node.indices if isinstance(node, KernelNode) else ()
        for index in (x for x in indices if x not in mapping):
            outputs = {f"knot_{index.name}": replace(index.type, row_count=rows)}  # type: ignore[arg-type]
            (mapping[index],) = builder.add_extern("compose_indices", index, knot_edges, outputs=outputs)
        builder.clone([node], mapping, rows)
    return mapping[radial]


def _estimate_errors(builder: ProgramBuilder, values: Value, windows: Value) -> Value:
    estimate = lower_error_estimate(int(values.shape[1]))
    return builder.apply(estimate, builder.stop_gradient(values), indices=[windows], name="errors")
