"""Builds the statements of a kernel. Loops and conditions are context managers."""

from collections.abc import Iterator
from contextlib import contextmanager

from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Operand, Value, Variable


class KernelBuilder:
    def __init__(self, module: ir.KernelModule, role: str, programs: Operand, **options: int) -> None:
        """Append an empty kernel to the steps of `module`."""
        self.kernel = ir.Kernel(f"{module.name}_{role}", ir.lift(programs), options=options)
        self.program = Value("program", "index")
        self._body = self.kernel.body
        module.steps.append(self.kernel)

    def partition(self, count: Operand) -> tuple[Value, Value]:
        """Return the start and stop of this program's part of `range(count)`."""
        programs = self.kernel.programs
        return self.program * count // programs, (self.program + 1) * count // programs

    def define(self, value: Value) -> Value:
        """Evaluate `value` at this point instead of at its first use."""
        self._body.append(ir.Define(value))
        return value

    def load(self, buffer: Buffer, offset: Operand, mask: Value | None = None) -> Value:
        offset = ir.lift(offset)
        args = (offset,) if mask is None else (offset, mask)
        return self.define(Value("load", _get_kind(buffer), offset.shape, args, self._use_buffer(buffer)))

    def store(self, buffer: Buffer, offset: Operand, value: Operand, mask: Value | None = None) -> None:
        value = ir.lift(value, _get_kind(buffer))
        self._body.append(ir.Store(self._use_buffer(buffer), ir.lift(offset), value, mask))

    def address(self, buffer: Buffer) -> Value:
        return Value("address", "index", data=self._use_buffer(buffer))

    def prefetch(self, buffer: Buffer, offset: Value) -> None:
        self._body.append(ir.Prefetch(self._use_buffer(buffer), offset))

    def barrier(self) -> None:
        self._body.append(ir.Barrier())

    def variable(self, initial: Value) -> Variable:
        variable = Variable(initial.kind, initial.shape)
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Variable, value: Value) -> None:
        self._body.append(ir.Assign(variable, ir.broadcast(value, variable.shape)))

    def state(self, variable: Variable) -> Value:
        return self.define(Value("state", variable.kind, variable.shape, data=variable))

    def accumulate(self, variable: Variable, value: Value) -> None:
        self.assign(variable, self.state(variable) + value)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1, **options: int) -> Iterator[Value]:
        """Yield the counter. A loop with a constant trip count of 1 is inlined."""
        start, stop = ir.lift(start), ir.lift(stop)
        if start.op == stop.op == "constant" and start.data < stop.data <= start.data + step:
            yield start
            return
        loop = ir.Loop(Value("counter", "index"), start, stop, step, [], options)
        with self._enter_scope(loop):
            yield loop.counter

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        with self._enter_scope(ir.If(condition, [])):
            yield

    @contextmanager
    def _enter_scope(self, statement: ir.Loop | ir.If) -> Iterator[None]:
        outer, self._body = self._body, statement.body
        outer.append(statement)
        yield
        self._body = outer

    def _use_buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self.kernel.buffers:
            self.kernel.buffers.append(buffer)
        return buffer


def _get_kind(buffer: Buffer) -> ir.Kind:
    return "real" if buffer.element == "data" else buffer.element
