"""Runs a program in the specialisation for the flags of each call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from gcomp.program.ir import Program, Value
from gcomp.program.passes.specialization import split_at_flags
from gcomp.runtime.python_function import Function, list_slots
from gcomp.support.torch_internals import run_while_tracing


class _Bodies:
    """Has an attribute for each compiled body. Dynamo sees a new attribute, but not a new key of a dict."""


class Specializer:
    """`compile_body` is called once for each combination of the values of `flags` that occurs."""

    def __init__(
        self,
        program: Program,
        flags: Sequence[Value],
        compile_head: Callable[[Program], Function],
        compile_body: Callable[[Program, dict[Value, bool]], Function],
    ) -> None:
        head, self._body = split_at_flags(program, flags)
        self._flags, self._compile_body, self._bodies = flags, compile_body, _Bodies()
        self._head, self._flag_count = compile_head(head), len(flags)
        self._size_start = len(flags) + len(list_slots(self._body.inputs))

    def run(self, values: list[Any], sizes: Sequence[int]) -> Sequence[Any]:
        values = self._head(values, sizes)  # type: ignore[assignment]
        key = "".join(["y" if flag else "n" for flag in values[: self._flag_count]])
        values, sizes = values[self._flag_count : self._size_start], values[self._size_start :]
        if is_dynamo_compiling() or not hasattr(self._bodies, key):
            self._prepare_body(key)
        return getattr(self._bodies, key)(values, sizes)

    @run_while_tracing
    def _prepare_body(self, key: str) -> None:
        if not hasattr(self._bodies, key):
            flags = {flag: letter == "y" for flag, letter in zip(self._flags, key)}
            setattr(self._bodies, key, self._compile_body(self._body, flags))
