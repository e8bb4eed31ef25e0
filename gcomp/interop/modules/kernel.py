"""A callable operation, or program of kernels, that can be copied and pickled."""

from typing import Any

from gcomp.algebra.operation import Operation, decode, encode
from gcomp.program.ir import Program
from gcomp.program.storage import decode_program, encode_program
from gcomp.runtime.ops import define


class PicklableOp:
    def __init__(self, operation: Operation) -> None:
        self.operation, self.op = operation, define(operation)

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode_kernel, (encode(self.operation),)

    def __deepcopy__(self, memo: Any) -> "PicklableOp":
        return self


def _decode_kernel(data: dict[str, Any]) -> PicklableOp:
    return PicklableOp(decode(data))


class PicklableProgram:
    def __init__(self, program: Program) -> None:
        self.run = define(program)

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode_program, (encode_program(self.run.program),)

    def __deepcopy__(self, memo: Any) -> "PicklableProgram":
        return self


def _decode_program(data: dict[str, Any]) -> PicklableProgram:
    return PicklableProgram(decode_program(data))
