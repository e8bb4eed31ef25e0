"""Prints a program as text, for `gcomp dump`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from gcomp.algebra.operation import Operation, compute_digest
from gcomp.program.ir import (
    FLAG,
    ExternCall,
    IndexType,
    KernelNode,
    Node,
    Program,
    ProgramCall,
    SizeType,
    TensorType,
    Type,
    Value,
)


def get_kernel_name(operation: Operation) -> str:
    """Return the operation's name in a dump, in a package's `kernels.py` and in torch's profiler."""
    return f"{operation.name}_{compute_digest(operation)[:8]}"


def print_program(program: Program) -> str:
    """Return the text of `program`, followed by that of each program that it calls."""
    callees = (node.program for node in program.nodes if isinstance(node, ProgramCall))
    return "\n\n".join(["\n".join(_Printer().print_lines(program)), *map(print_program, callees)])


def _print_type(type: Type) -> str:
    match type:
        case TensorType(shape):
            return f"[{', '.join(map(str, shape))}]"
        case IndexType(row_count, segment_count):
            return f"index[{row_count} -> {segment_count}]"
        case SizeType(symbol):
            return f"size[{symbol}]"
    return "flag" if type == FLAG else "object"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._name_counts: Counter[str] = Counter()

    def print_lines(self, program: Program) -> Iterator[str]:
        yield f"program {program.name}({self._define(program.inputs)})"
        for node in program.nodes:
            call, comment = self._print_call(node), f"  # {', '.join(node.layers)}" if node.layers else ""
            yield (
                f"  {self._define(node.outputs)} = {call}{comment}" if node.outputs else f"  {call}{comment}"
            )
        yield f"  return {self._print_list(program.outputs)}"

    def _define(self, values: Iterable[Value]) -> str:
        for value in values:
            count = self._name_counts[value.name] = self._name_counts[value.name] + 1
            self._names[value] = f"%{value.name}" + (f".{count}" if count > 1 else "")
        return ", ".join(f"{self._names[value]}: {_print_type(value.type)}" for value in values)

    def _print_call(self, node: Node) -> str:
        match node:
            case KernelNode(operation, operands, indices):
                return f"kernel {get_kernel_name(operation)}({self._print_list(operands + indices)})"
            case ExternCall(function, arguments, _, guard):
                return f"{function}({self._print_list(arguments)})" + (
                    f" if {self._names[guard]}" if guard else ""
                )
        return f"call {node.program.name}({self._print_list(node.arguments)})"

    def _print_list(self, arguments: Iterable[Any]) -> str:
        return ", ".join(map(self._print_argument, arguments))

    def _print_argument(self, argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({self._print_list(argument)})"
        return self._names[argument] if isinstance(argument, Value) else repr(argument)
