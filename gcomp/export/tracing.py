"""Interprets a model's program on fx proxies, with traceable equivalents of its kernels and its checks.

Weights are real tensors, so whatever depends on them alone is computed here. Other extern calls are traced
as they are. They take grids as rows, and the changes between the two forms cancel wherever they meet.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.operation import Operation
from gcomp.algebra.reference import interpret
from gcomp.algebra.rewrites import is_copy
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.export import guards, hexagons
from gcomp.export.convolutions import run_convolution
from gcomp.export.rowwise import run_rowwise
from gcomp.lowering.linear_forms import convert_to_rowwise
from gcomp.program.ir import ExternCall, KernelNode, Program, Value, is_call
from gcomp.program.passes import specialize_model
from gcomp.runtime import extern_ops
from gcomp.runtime.extern_ops import grids
from gcomp.runtime.model import Model
from gcomp.support.torch_internals import pytree

_TRACEABLE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "check_grid": guards.check_grid,
    "check_leading_dimensions": guards.check_leading_dimensions,
    "restore_leading_dimensions": guards.restore_leading_dimensions,
    "create_ones": lambda reference, shape: torch.ones(shape, dtype=torch.float64),
    "check_rows": guards.check_rows,
    "check_same_size": guards.check_same_size,
    "pack_hexagon": hexagons.pack_hexagon,
    "unpack_hexagon": hexagons.unpack_hexagon,
    "upsample_triangles": hexagons.upsample_triangles,
    # The gather that reads the index pads instead.
    "index_padding": lambda reference, *arguments: arguments,
}
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


def trace_model(model: Model) -> fx.Graph:
    """The model is in eval mode, and in float64 on the CPU."""
    if any(getattr(module, "running_var", True) is None for module in model.modules()):
        raise ValueError(f"cannot export {type(model).__name__}: a `batch_norm` has no running statistics")
    tracer, program = _Tracer(model), specialize_model(model._driver.program, {})
    _, *parameters = inspect.signature(type(model).forward).parameters
    arguments = [tracer.create_proxy("placeholder", name, (), {}) for name in parameters]
    results = _interpret_program(tracer, program, [model, *arguments])
    tracer.graph.output(tracer.create_arg(results[0] if len(results) == 1 else results))
    return tracer.graph


def _interpret_program(tracer: "_Tracer", program: Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
    values = dict(zip(program.inputs, inputs, strict=True))

    def evaluate(argument: Any) -> Any:
        return pytree.tree_map_only(Value, values.__getitem__, argument)

    for node in program.nodes:
        if isinstance(node, ExternCall):
            function = _TRACEABLE_FUNCTIONS.get(node.function) or getattr(extern_ops, node.function)
            results = function(*evaluate(node.arguments))
            results = [results] if len(node.outputs) <= 1 else results
        elif not isinstance(node, KernelNode):
            raise TypeError(f"{program.name} is already partitioned")
        elif node.indices and is_call(program.producers[node.indices[0]], "index_padding"):
            assert isinstance(node.operation, RowwiseOp) and is_copy(node.operation), "the padding was fused"
            results = [grids.pad(*evaluate(node.operands), *evaluate(node.indices[0]))]
        else:
            indices = [index.index for index in evaluate(node.indices)]
            results = tracer.run(node.operation, evaluate(node.operands), indices, evaluate(node.sizes))
        values.update(zip(node.outputs, results))
    return evaluate(program.outputs)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, model: Model) -> None:
        super().__init__(fx.Graph())
        self._node_cache: dict[str, fx.Node] = {}
        self._model = type(model).__name__
        self._rank = max(len(getattr(port, "windows", ())) for port in model.inputs.values())
        self._layers = {id(w): "_".join(path.split(".")[:-1]) for path, w in model.named_parameters()}

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        node = self.graph.create_node("get_attr", "constant")
        node.meta["tensor"] = a.detach()
        return node

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> fx.Node:
        """Simplify neutral operations and round trips of layout, and reuse identical nodes."""
        if target in _NEUTRAL:
            left, right = args
            if type(right) is int and right == _NEUTRAL[target]:
                return left
            if type(left) is int and left == _NEUTRAL[target] and target in (operator.add, operator.mul):
                return right
        is_to_grid = target == "movedim" and args[1:] == (-1, 1) and args[0].target == "reshape"
        if is_to_grid and (grid := _find_source_grid(args[0].args[0])):
            return grid
        # A node prints as its name, which no other has.
        if (call := repr((kind, target, args, kwargs))) not in self._node_cache:
            self._node_cache[call] = super().create_node(kind, target, args, kwargs, *rest, **options)
        return self._node_cache[call]

    def run(
        self, operation: Operation, inputs: Sequence[Any], indices: Sequence[Any], sizes: Sequence[Any]
    ) -> list[Any]:
        name = next((self._layers[id(x)] for x in inputs if id(x) in self._layers), operation.name)
        if not any(isinstance(x, fx.Proxy) for x in inputs):
            arrays = [x.detach().numpy() for x in inputs]
            return list(map(torch.from_numpy, interpret(operation, arrays, [], sizes)))
        if isinstance(operation, Convolution) and operation.name == "linear":
            x, filter, *extras = inputs
            (y,) = self._run_rowwise(
                convert_to_rowwise(operation), [x, filter.flatten()], [], sizes[1:], name
            )
            return self.run(operation.epilogue, [y, *extras], [], sizes[1:2]) if operation.epilogue else [y]
        if isinstance(operation, Convolution):
            return [self._run_convolution(operation, inputs, sizes, name)]
        return self._run_rowwise(operation, inputs, indices, sizes, name)

    def _run_convolution(
        self, conv: Convolution, inputs: Sequence[Any], sizes: Sequence[Any], name: str
    ) -> Any:
        batch, source, target = conv.grids(sizes)
        rows = hexagons.unpack_hexagon(inputs[0], (batch, *source)) if conv.hexagonal else inputs[0]
        grid: Any = grids.rows_to_grid(rows, (batch, *source))
        grid = run_convolution(replace(conv, epilogue=None), grid, inputs[1], sizes, name)
        rows = grids.grid_to_rows(grid)
        rows = hexagons.pack_hexagon(rows, (batch, *target)) if conv.hexagonal else rows
        return self.run(conv.epilogue, [rows, *inputs[2:]], [], [rows.size(0)])[0] if conv.epilogue else rows

    def _run_rowwise(
        self, op: RowwiseOp, inputs: Sequence[Any], indices: Sequence[Any], sizes: Sequence[Any], name: str
    ) -> list[Any]:
        is_constant = [not isinstance(x, fx.Proxy) for x in inputs] + [False] * len(op.outputs)
        if is_constant != [tensor.access == "shared" for tensor in op.tensors]:
            raise ValueError(f"cannot export {self._model}: `{op.name}` mixes the rows of a batch")
        rows = [x for x in inputs if isinstance(x, fx.Proxy)]
        source_grids: dict[fx.Node, Any] = {
            x.node: _find_source_grid(x.node) or x.node.meta.get("array") for x in rows
        }
        if all(source_grids.values()) and not indices:
            arrays = [self.proxy(source_grids[x.node]) if isinstance(x, fx.Proxy) else x for x in inputs]
            results: list[Any] = run_rowwise(op, arrays, self._rank, name)
            square = rows[0].node.meta.get("square")
            results = list(map(grids.grid_to_rows, results))
            return [hexagons.pack_hexagon(x, square) for x in results] if square else results
        gathered = [
            x.index_select(0, indices[access]) if isinstance(access, int) else x
            for x, (_, access, *_) in zip(inputs, op.inputs)
        ]
        return [
            _scatter_rows(x, indices[access], sizes[1 + access], width) if isinstance(access, int) else x
            for x, (width, access, *_) in zip(run_rowwise(op, gathered, 0, name), op.outputs)
        ]


def _find_source_grid(rows: Any) -> Any:
    """Return the grid node that `grid_to_rows` converted into `rows`, if there is one."""
    if rows.target == "flatten" and rows.args[1:] == (0, -2):
        moved = rows.args[0]
        if moved.target == "movedim" and moved.args[1:] == (1, -1):
            return moved.args[0]
    return None


def _scatter_rows(x: Any, index: Any, targets: Any, width: int) -> Any:
    return x.new_zeros(targets, width).scatter_add(0, index[:, None].expand(-1, width), x)
