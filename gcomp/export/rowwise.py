"""A row-wise operation as affine maps of channels, with a few vectorised functions between them.

Each lane of each expression is a `Channel`. All lanes that apply one function at one depth share a call.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from gcomp.algebra.expression import Expr, MemoryAccess, StridedAccess
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop
from gcomp.export.layers import Affine, Channel, Filter, Geometry, add_affine, add_filter, combine_channels
from gcomp.layers.framework.activations import FUNCTIONS as ACTIVATIONS
from gcomp.support.traversal import postorder

# Above this many terms from one tensor, a matmul is faster than a gather for each term.
_MAX_GATHERS = 4

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "product": lambda a, b: a * b,
    "maximum": lambda *args: reduce(torch.maximum, args),
    "if_at_most": lambda left, right, then, otherwise: torch.where(left <= right, then, otherwise),
    "power": torch.pow,
    # Past this threshold, the identity is exact in float64.
    "softplus": lambda x: F.softplus(x, threshold=40),
    "sinpi": lambda x: torch.sin(pi * x),
    "cospi": lambda x: torch.cos(pi * x),
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "reciprocal", "sigmoid", "tanh", "erf")},
    **{name: getattr(F, name) for name in ("relu", "silu", "gelu", "elu")},
}


@dataclass(eq=False)
class _BatchedCall:
    """One function on many lanes: `arguments` holds those of each lane, and `lanes` finds equal ones."""

    depth: int
    function: str
    arguments: list[Sequence[Channel]] = field(default_factory=list)
    lanes: dict[Any, int] = field(default_factory=dict)


def run_rowwise(
    operation: RowwiseOp, inputs: Sequence[fx.Proxy | torch.Tensor], rank: int, name: str
) -> list[fx.Proxy]:
    """What each row adds to each output. Shared inputs are known tensors. The others have `rank` sides."""
    lanes = _LaneEvaluator(operation, inputs, rank, name)
    parts: list[list[list[Channel]]] = [[[] for _ in range(output.width)] for output in operation.outputs]
    for loop in operation.loops:
        values = lanes.evaluate(loop)
        for access, value in loop.writes:
            assert isinstance(access, StridedAccess)  # only derivatives write to projections
            for lane, channel in enumerate(values[value]):
                parts[access.tensor - len(inputs)][access.offset + lane * access.stride].append(channel)
    lanes.emit_calls()
    return [lanes.tensor([combine_channels((1, term) for term in terms) for terms in part]) for part in parts]


def _match_function(expr: Expr) -> tuple[str, tuple[Expr, ...]]:
    """Return the function and the arguments of `expr`, matching whole activations and chains of maxima."""
    for name, activation in ACTIVATIONS.items():
        if expr.args and name in _FUNCTIONS and activation(expr.args[0]) is expr:
            return name, expr.args[:1]
    if expr.op == "maximum":
        parts = (_match_function(arg)[1] if arg.op == "maximum" else (arg,) for arg in expr.args)
        return "maximum", sum(parts, ())
    return expr.op, expr.args


class _LaneEvaluator:
    def __init__(self, operation: RowwiseOp, inputs: Sequence[Any], rank: int, name: str) -> None:
        self._rank, self._name = rank, name
        self._first_input = next(x for x in inputs if isinstance(x, fx.Proxy))
        self._inputs: list[Any] = [x.node if isinstance(x, fx.Proxy) else x.tolist() for x in inputs]
        self._calls: dict[tuple[int, str, int], _BatchedCall] = {}
        self._results: dict[_BatchedCall, fx.Node] = {}
        for x, tensor in zip(self._inputs, operation.inputs):
            if isinstance(x, fx.Node):
                x.meta["width"] = tensor.width

    def evaluate(self, loop: VectorLoop) -> dict[Expr, list[Channel]]:
        values: dict[Expr, list[Channel]] = {}
        for expr in postorder((write.value for write in loop.writes), lambda e: _match_function(e)[1]):
            function, args = _match_function(expr)
            by_lane = zip(*(values[arg] for arg in args))
            if function == "constant":
                values[expr] = [Channel({}, expr.data)] * loop.lanes
            elif function == "read":
                values[expr] = [self._read(expr.data, lane) for lane in range(loop.lanes)]
            elif function == "sum":
                values[expr] = [combine_channels(zip(expr.data, channels)) for channels in by_lane]
            else:
                values[expr] = [self._apply(function, channels) for channels in by_lane]
        return values

    def _read(self, access: MemoryAccess, lane: int) -> Channel:
        if isinstance(access, StridedAccess):
            x, column = self._inputs[access.tensor], access.offset + lane * access.stride
            return Channel({(x, column): 1.0}) if isinstance(x, fx.Node) else Channel({}, x[column])
        x, matrix = self._inputs[access.rows], self._inputs[access.matrix]
        first = access.offset + lane
        return Channel({(x, access.start + k): matrix[first + k * access.pitch] for k in range(access.depth)})

    def _apply(self, function: str, args: Sequence[Channel]) -> Channel:
        if not any(arg.terms for arg in args):
            constants = torch.tensor([arg.constant for arg in args], dtype=torch.float64)
            return Channel({}, _FUNCTIONS[function](*constants).item())
        if function == "product" and not all(arg.terms for arg in args):
            factor, other = sorted(args, key=lambda arg: len(arg.terms))
            return combine_channels([(factor.constant, other)])
        depths = (source.depth for arg in args for source, _ in arg.terms if isinstance(source, _BatchedCall))
        depth = 1 + max(depths, default=0)
        call = self._calls.setdefault((depth, function, len(args)), _BatchedCall(depth, function))
        key = tuple((frozenset(arg.terms.items()), arg.constant) for arg in args)
        if key not in call.lanes:
            call.lanes[key] = len(call.arguments)
            call.arguments.append(args)
        return Channel({(call, call.lanes[key]): 1.0})

    def emit_calls(self) -> None:
        for (_, function, count), call in sorted(self._calls.items()):
            args, width = list(zip(*call.arguments)), len(call.arguments)
            if function == "maximum":
                stacked = self.tensor([channel for arg in args for channel in arg])
                result = stacked.unflatten(1, (count, width)).amax(1)
            else:
                result = _FUNCTIONS[function](*map(self.tensor, args))
            result.node.meta["width"] = width
            self._results[call] = result.node

    def tensor(self, channels: Sequence[Channel]) -> Any:
        channels = [
            Channel({(self._results.get(s, s), n): c for (s, n), c in terms.items()}, constant)
            for terms, constant in channels
        ]
        counts = (Counter(source for source, _ in channel.terms) for channel in channels)
        for source in dict.fromkeys(s for count in counts for s in count if count[s] > _MAX_GATHERS):
            channels = self._replace_with_matmul(channels, source)
        node, tracer = self._first_input.node, self._first_input.tracer
        return fx.Proxy(add_affine(node.graph, Affine(list(channels), self._rank), node), tracer)

    def _replace_with_matmul(self, channels: Sequence[Channel], source: fx.Node) -> list[Channel]:
        """Return `channels`, with their terms from `source` computed by one linear layer."""
        source_terms = [{n: c for (s, n), c in channel.terms.items() if s is source} for channel in channels]
        reads = sorted(set().union(*source_terms))
        rows = [index for index, row in enumerate(source_terms) if row]
        entries = [[source_terms[row].get(n, 0.0) for n in reads] for row in rows]
        matrix = torch.tensor(entries, dtype=torch.float64)
        ones, zeros = (1,) * self._rank, (0,) * self._rank
        weight, bias = matrix.view(*matrix.shape, *ones), matrix.new_zeros(len(rows))
        filter = Filter(self._name, Geometry(ones, ones, ones, zeros, zeros), reads, weight, bias)
        node, channels = add_filter(source.graph, filter, source), list(channels)
        for index, row in enumerate(rows):
            terms = channels[row].replace_terms([source], (node, index))
            channels[row] = Channel(terms, channels[row].constant)
        return channels
