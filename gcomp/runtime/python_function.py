"""Turns a program into a Python function, which Dynamo can trace.

The function is `run(values, sizes)`: a list with the other inputs, which it empties, and the size inputs. It
returns a list with the outputs. In both lists a prepared index is three tensors. No text of the program
reaches the source: functions and constants are globals.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from gcomp.program.ir import ExternCall, IndexType, KernelNode, Node, Program, ProgramCall, SizeType, Value
from gcomp.runtime import extern_ops
from gcomp.runtime.index import PreparedIndex

Function = Callable[[list[Any], Sequence[int]], Sequence[Any]]


class Slot(NamedTuple):
    """One entry of a list of inputs or outputs: a value, or one `part` of an index."""

    value: Value
    part: int = 0


def list_slots(values: Iterable[Value]) -> list[Slot]:
    """Sizes have none."""
    values = [value for value in values if not isinstance(value.type, SizeType)]
    return [
        Slot(value, part) for value in values for part in range(3 if isinstance(value.type, IndexType) else 1)
    ]


def list_sizes(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if isinstance(value.type, SizeType)]


def create_selector(
    selected: Iterable[Any], available: Sequence[Any]
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that takes a list parallel to `available`, and returns the entries of `selected`."""
    positions = {item: position for position, item in enumerate(available)}
    numbers = [positions[item] for item in selected]
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def compile_function(program: Program, bind: Callable[[Any], Function]) -> Function:
    """`bind` returns the function for a kernel node or a program call. Each value is freed after its last
    use."""
    return _FunctionBuilder(program, bind).build()


class _FunctionBuilder:
    def __init__(self, program: Program, bind: Callable[[Any], Function]) -> None:
        self._program, self._bind = program, bind
        self._globals: dict[str, Any] = {"PreparedIndex": PreparedIndex}
        self._names = {value: f"v{n}" for n, value in enumerate([*program.inputs, *program.producers])}

    def build(self) -> Function:
        program, outputs = self._program, set(self._program.outputs)
        sizes = list_sizes(program.inputs)
        others = self._print_flat(value for value in program.inputs if value not in sizes)
        lines = [f"[{others}] = values", "values.clear()", f"[{self._print_flat(sizes)}] = sizes"]
        for node in program.nodes:
            lines += self._print_node(node, [x for x in program.list_last_uses(node) if x not in outputs])
        lines.append(f"return [{self._print_flat(program.outputs)}]")
        source = "def run(values, sizes):\n" + "".join(f"    {line}\n" for line in lines if line != "del ")
        exec(compile(source, f"<gcomp program {program.name!r}>", "exec"), self._globals)
        return self._globals["run"]

    def _print_node(self, node: Node, dead: list[Value]) -> list[str]:
        flat, targets = self._print_flat, self._print_flat(node.outputs)
        if isinstance(node, ExternCall):
            function = self._add_global(getattr(extern_ops, node.function))
            call = f"{function}({', '.join(map(self._print_argument, node.arguments))})"
            targets = ", ".join(f"({flat([output])})" for output in node.outputs)
            return [f"{targets} = {call}" if targets else call, f"del {flat(dead)}"]
        function = self._add_global(self._bind(node))
        if isinstance(node, KernelNode):
            call = f"{function}([{flat(node.operands + node.indices)}], {self._print_argument(node.sizes)})"
            return [f"[{targets}] = {call}", f"del {flat(dead)}"]
        assert isinstance(node, ProgramCall)
        # The list holds the last reference to a dead argument, so that the callee can free it.
        sizes = list_sizes(node.arguments)
        arguments = [value for value in node.arguments if value not in sizes]
        return [
            f"values = [{flat(arguments)}]",
            f"del {flat(value for value in dead if value in arguments)}",
            f"[{targets}] = {function}(values, [{flat(sizes)}])",
            "values = None",
        ]

    def _add_global(self, value: Any) -> str:
        self._globals[name := f"g{len(self._globals)}"] = value
        return name

    def _print_flat(self, values: Iterable[Value]) -> str:
        names = ((self._names[value], isinstance(value.type, IndexType)) for value in values)
        return ", ".join(f"{name}_0, {name}_1, {name}_2" if is_index else name for name, is_index in names)

    def _print_argument(self, argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(f'{self._print_argument(item)}, ' for item in argument)})"
        if not isinstance(argument, Value):
            # As a literal, a number is a constant for Dynamo too.
            return repr(argument) if type(argument) in (int, float, bool) else self._add_global(argument)
        is_index = isinstance(argument.type, IndexType)
        return f"PreparedIndex({self._print_flat([argument])})" if is_index else self._names[argument]
