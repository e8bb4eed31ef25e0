"""Liveness and range analysis for the Triton printer."""

from collections import Counter, defaultdict

from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.support.traversal import postorder

_INT32_MAX = 2**31 - 1


def count_uses(kernel: ir.Kernel) -> Counter[Value | ir.Variable]:
    """Return the use count of each value and variable on which a store depends. The others are dead."""
    roots: list[Value] = []
    assigned: dict[ir.Variable, list[Value]] = defaultdict(list)

    def visit(body: list[ir.Statement], guards: list[Value]) -> None:
        for statement in body:
            match statement:
                case ir.Store(_, offset, value, mask):
                    roots.extend([offset, value, *guards] + ([] if mask is None else [mask]))
                case ir.Assign(variable, value):
                    assigned[variable] += [value, *guards]
                case ir.Loop(_, start, stop, _, inner):
                    visit(inner, [*guards, start, stop])
                case ir.If(condition, inner):
                    visit(inner, [*guards, condition])

    def list_operands(node: Value | ir.Variable) -> list[Value] | tuple[Value | ir.Variable, ...]:
        if isinstance(node, ir.Variable):
            return assigned[node]
        return (node.data,) if node.op == "state" else node.args

    visit(kernel.body, [])
    uses: Counter[Value | ir.Variable] = Counter(roots)
    for node in postorder(list(uses), list_operands):
        uses.update(list_operands(node))
    return uses


class IndexRanges:
    """An index is computed in 32 bits only where its range proves that it cannot wrap."""

    def __init__(self) -> None:
        self._ranges: dict[Value, tuple[int, int] | None] = {}

    def is_narrow(self, value: Value) -> bool:
        for node in ir.walk([value], self._ranges):
            bounds = self._compute_range(node) if node.kind == "index" else None
            fits = bounds and bounds[0] >= ~_INT32_MAX and bounds[1] <= _INT32_MAX
            self._ranges[node] = bounds if fits else None
        return self._ranges[value] is not None

    def add_counter(self, loop: ir.Loop) -> None:
        self.is_narrow(loop.start), self.is_narrow(loop.stop)
        start, stop = self._ranges[loop.start], self._ranges[loop.stop]
        fits = start and stop and stop[1] + loop.step <= _INT32_MAX
        self._ranges[loop.counter] = (start[0], stop[1]) if start and stop and fits else None

    def _compute_range(self, value: Value) -> tuple[int, int] | None:
        match value.op:
            case "constant":
                return value.data, value.data
            case "program":
                return 0, _INT32_MAX
            case "narrow":
                return ~_INT32_MAX, _INT32_MAX
            case "lanes":
                return 0, value.shape[value.data] - 1
            case "size" | "host" | "load" | "state" | "counter":
                return None
        operands = value.args[1:] if value.op == "select" else value.args
        ranges = [bounds for arg in operands if (bounds := self._ranges[arg])]
        if len(ranges) < len(operands):
            return None
        (low, high), (right_low, right_high) = ranges[0], ranges[-1]
        match value.op:
            case "add":
                return low + right_low, high + right_high
            case "sub":
                return low - right_high, high - right_low
            case "mul":
                corners = (low * right_low, low * right_high, high * right_low, high * right_high)
                return min(corners), max(corners)
            case "floordiv":
                return min(low, 0), high // max(right_low, 1)
            case "mod":
                return min(low, 0), right_high
            case "min":
                return min(low, right_low), min(high, right_high)
            case _:
                return min(low, right_low), max(high, right_high)
