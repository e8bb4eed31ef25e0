"""Verifies a kernel module before it is printed, so that a schedule bug is reported, not compiled."""

from collections.abc import Container
from dataclasses import dataclass

from gcomp.kernel import ir

_IMPURE_OPS = ("load", "state", "counter")


class InvalidKernel(Exception):
    pass


def verify_module(module: ir.KernelModule, supported: Container[str]) -> None:
    """Raise InvalidKernel on an error. `supported` has the ops and statements that the printer handles."""
    for kernel in module.kernels:
        verifier, declared = _Verifier(module, kernel, supported), module.arguments + module.allocations
        for buffer in kernel.buffers:
            verifier.require(buffer in declared, f"buffer {buffer.name} is not declared in the module")
        verifier.check_statements(kernel.body, set())


@dataclass
class _Verifier:
    module: ir.KernelModule
    kernel: ir.Kernel
    supported: Container[str]

    def require(self, condition: bool, message: str) -> None:
        if not condition:
            raise InvalidKernel(f"{self.kernel.name}: {message}")

    def check_statements(self, body: list[ir.Statement], visible: set[object]) -> None:
        for statement in body:
            name = type(statement).__name__
            self.require(name in self.supported, f"this target has no {name}")
            match statement:
                case ir.Define(value):
                    self.check_values([value], visible, defined=value)
                case ir.Assign(variable, value):
                    self.check_values([value], visible)
                    self.require(value.kind == variable.kind, "an assignment changes a variable's kind")
                    visible.add(variable)
                case ir.Store(buffer, offset, value, mask):
                    self.check_values([offset, value] + ([] if mask is None else [mask]), visible)
                    self.require(buffer not in self.module.arguments, f"{buffer.name} is an input")
                    self.require(offset.kind == "index", "a store offset is not of kind index")
                    self.require(len(value.shape) <= len(offset.shape), "a store's rank exceeds its offset's")
                case ir.Prefetch(_, offset):
                    self.check_values([offset], visible)
                case ir.Loop(counter, start, stop, _, inner):
                    self.check_values([start, stop], visible)
                    self.require(start.shape == stop.shape == (), "a loop bound is not a scalar")
                    self.check_statements(inner, visible | {counter})
                case ir.If(condition, inner):
                    self.check_values([condition], visible)
                    self.require(condition.kind == "mask" and not condition.shape, "expected a scalar mask")
                    self.check_statements(inner, set(visible))

    def check_values(self, roots: list[ir.Value], visible: set[object], defined: object = None) -> None:
        for value in ir.walk(roots, visible):
            self.require(value.op in self.supported, f"this target has no {value.op}")
            self.require(value.op not in _IMPURE_OPS or value is defined, f"a {value.op} is out of scope")
            self.require(value.op != "state" or value.data in visible, "a variable is out of scope")
            operands = value.args[1:] if value.op in ("select", "load") else value.args
            operands = operands[:2] if value.op == "dot" else operands
            self.require(len({arg.kind for arg in operands}) <= 1, f"{value.op} mixes kinds")
            visible.add(value)
