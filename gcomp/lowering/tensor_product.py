"""The tensor product, on each row or summed over the edges of a graph.

A wide path that ends in shared weights, as `uvw` does, is a product without weights and then a matrix
product. On a graph, that second stage runs once per node, not per edge. If an operand is many scalars,
the matrix product comes first instead: it then has a single component, and no intermediate is stored.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

from gcomp.algebra.expression import ONE, Expr, MatmulAccess, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, make_loop
from gcomp.lowering.coupling import RECEIVERS, SENDERS, lower_path
from gcomp.lowering.layout import Layout, access_ir_mul, access_mul_ir, select_channels
from gcomp.lowering.operations import create_op
from gcomp.lowering.paths import MIN_WIDE_LANES, Instruction, Operands, PathChannels
from gcomp.symbolic.types import FeatureType, Summand


class ProductOptions(NamedTuple):
    """The layouts of a product's operands, and how they are indexed.

    With a nonzero `depth`, each row's weights are computed on the fly: a third input of that width times a
    fourth, a `[depth, weights]` matrix. Each path must then lower to a single loop.
    """

    shared_weights: bool
    x: Layout = access_ir_mul
    y: Layout = access_ir_mul
    out: Layout = access_ir_mul
    on_graph: bool = False
    depth: int = 0


class Stages(NamedTuple):
    """`product` takes x, y and, if it needs them, the weights. `mix` takes its result and the weights."""

    product: RowwiseOp
    mix: RowwiseOp | None


class _Path(NamedTuple):
    """`column` is the offset of its weights. `scalars` indexes the operand, if any, that a matmul reads."""

    instruction: Instruction
    channels: PathChannels
    column: int
    scalars: int | None = None


def get_graph_options(shared_weights: bool) -> ProductOptions:
    """y stays in `mul_ir` layout: it is read once per edge, so converting it is not profitable."""
    return ProductOptions(shared_weights, y=access_mul_ir, on_graph=True)


def lower_tensor_product(
    operands: Operands, instructions: Sequence[Instruction], form: ProductOptions
) -> Stages:
    *columns, count = accumulate(operands.count_path_weights(instructions), initial=0)
    paths = [_Path(path, operands.channels(path), column) for path, column in zip(instructions, columns)]
    paths = [path for path in paths if path.instruction.path_weight and path.channels.weights]
    if form.shared_weights and not form.on_graph:
        paths = [path._replace(scalars=_find_scalar_operand(operands, path)) for path in paths]
    if form.shared_weights and any(map(_is_matrix_product, paths)):
        return _lower_two_stages(operands, paths, count, form)
    return Stages(_lower_product(operands, paths, count, form), None)


def count_loops(operands: Operands, instruction: Instruction, shared_weights: bool) -> int:
    """Estimate the number of vector loops for `instruction` in a row-wise product."""
    path = _Path(instruction, operands.channels(instruction), 0)
    if shared_weights and (scalars := _find_scalar_operand(operands, path)) is not None:
        return path.channels.sizes["vu"[scalars]]
    is_mixed = shared_weights and _is_matrix_product(path)
    return (_get_unweighted_channels(path.channels) if is_mixed else path.channels).loop_count


def _lower_product(operands: Operands, paths: Sequence[_Path], count: int, form: ProductOptions) -> RowwiseOp:
    inputs = [OperandSpec(operands.x.dim, SENDERS if form.on_graph else "row"), OperandSpec(operands.y.dim)]
    if form.depth:
        inputs += [OperandSpec(form.depth), OperandSpec(form.depth * count, "shared")]
    elif count:
        inputs += [OperandSpec(count, "shared" if form.shared_weights else "row")]

    def read_weight(column: int, step: int) -> Expr:
        if form.depth:
            return read(MatmulAccess(2, 0, form.depth, 3, column, count))
        return read(StridedAccess(2, column, step))

    loops: list[VectorLoop] = []
    for path, channels, column, scalars in paths:
        accesses = (
            form.x(0, operands.x, path.i_in1),
            form.y(1, operands.y, path.i_in2),
            form.out(len(inputs), operands.out, path.i_out),
        )
        if scalars is not None:
            loops += _lower_scalar_matmul(_Path(path, channels, column), scalars, accesses)
            continue
        for lanes, offsets, strides in channels.iter_loops():
            x, y, out = map(select_channels, accesses, offsets, strides)
            factor = read_weight(column + offsets[3], strides[3]) if path.has_weight else ONE
            loops.append(lower_path(lanes, x, y, out, factor, path.path_weight, path.coupling))
    output = OperandSpec(operands.out.dim, RECEIVERS if form.on_graph else "row")
    return create_op("tensor_product_conv" if form.on_graph else "tensor_product", inputs, output, loops)


def _find_scalar_operand(operands: Operands, path: _Path) -> int | None:
    instruction, sizes = path.instruction, path.channels.sizes
    if instruction.connection_mode != "uvw" or not instruction.has_weight or sizes["w"] < MIN_WIDE_LANES:
        return None
    summands = operands.get_summands(instruction)[:2]
    wide = (n for n, s in enumerate(summands) if s.dim == s.multiplicity >= MIN_WIDE_LANES)
    return max(wide, key=lambda n: summands[n].multiplicity, default=None)


def _lower_scalar_matmul(
    path: _Path, scalars: int, accesses: Sequence[list[StridedAccess]]
) -> Iterator[VectorLoop]:
    """Yield one loop for each channel of the operand that is not scalar."""
    instruction, (u, v, w) = path.instruction, (path.channels.sizes[axis] for axis in "uvw")
    (depth, pitch), (channels, step) = ((v, w), (u, v * w)) if scalars else ((u, v * w), (v, w))
    for channel in range(channels):
        factors: list[Any] = [select_channels(operand, channel, 0) for operand in accesses[:2]]
        offset, column = accesses[scalars][0].offset, path.column + channel * step
        factors[scalars] = [MatmulAccess(scalars, offset, depth, 2, column, pitch)]
        x, y = factors
        yield lower_path(w, x, y, accesses[2], ONE, instruction.path_weight, instruction.coupling)


def _is_matrix_product(path: _Path) -> bool:
    is_wide = path.channels.connection.out == "w" and path.channels.loop_count >= MIN_WIDE_LANES
    return is_wide and path.instruction.has_weight and path.scalars is None


def _get_unweighted_channels(channels: PathChannels) -> PathChannels:
    """Return the channels of the first stage. A narrow v is outermost, so that lanes stay contiguous."""
    axes = channels.connection.weight[:-1]
    if not channels.connection.triangular and channels.sizes["v"] < min(MIN_WIDE_LANES, channels.sizes["u"]):
        axes = axes[::-1]
    return replace(channels, connection=channels.connection._replace(out=axes, weight=axes))


def _lower_two_stages(operands: Operands, paths: Sequence[_Path], count: int, form: ProductOptions) -> Stages:
    """The intermediate type has a summand for each matmul path, and one for each output of the others."""
    summands: list[Summand] = []
    # For each output summand: its intermediate summands, each with the path whose matmul is pending.
    sources: dict[int, dict[int, _Path | None]] = defaultdict(dict)
    first_stage = []
    for path in paths:
        instruction, channels = path.instruction, path.channels
        summand, inputs_by_index = operands.out.summands[instruction.i_out], sources[instruction.i_out]
        is_mixed, index = _is_matrix_product(path), len(summands)
        if is_mixed:
            instruction, channels = instruction._replace(has_weight=False), _get_unweighted_channels(channels)
            summand = summand._replace(multiplicity=channels.weights)
        else:
            index = next((n for n, mixed in inputs_by_index.items() if mixed is None), index)
        if index == len(summands):
            summands.append(summand)
            inputs_by_index[index] = path if is_mixed else None
        first_stage.append(path._replace(instruction=instruction._replace(i_out=index), channels=channels))

    middle = FeatureType(tuple(summands))
    used_count = count if any(path.instruction.has_weight for path in first_stage) else 0
    first_form = form._replace(out=access_ir_mul)
    product = _lower_product(operands._replace(out=middle), first_stage, used_count, first_form)
    mixes = (_lower_mix(middle, inputs, operands.out, k, form.out) for k, inputs in sources.items())
    weights = OperandSpec(count, "shared")
    return Stages(product, create_op("mix", (middle.dim, weights), operands.out.dim, chain(*mixes)))


def _lower_mix(
    middle: FeatureType, sources: dict[int, _Path | None], out: FeatureType, summand: int, layout: Layout
) -> Iterator[VectorLoop]:
    lanes = out.summands[summand].multiplicity
    for component, output in enumerate(layout(2, out, summand)):
        inputs = ((access_ir_mul(0, middle, index)[component], path) for index, path in sources.items())
        terms = (term for access, path in inputs for term in _list_mix_terms(access, path, lanes))
        yield make_loop(lanes, ((output, term) for term in terms))


def _list_mix_terms(access: StridedAccess, path: _Path | None, lanes: int) -> list[Expr]:
    if path is None:
        return [read(access)]
    products = _get_unweighted_channels(path.channels)
    groups = products.sizes["v"] if products.connection.out == "vu" else 1
    depth = products.weights // groups
    return [
        read(MatmulAccess(0, access.offset + v * depth, depth, 1, path.column + v * lanes, groups * lanes))
        for v in range(groups)
    ]
