"""Each stage of the compiler as text, for `gcomp dump`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from gcomp import compiler
from gcomp.algebra.convolution import Convolution
from gcomp.algebra.expression import Expr, MemoryAccess, StridedAccess, walk
from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import VectorLoop
from gcomp.backends.host import print_integer, print_tuple
from gcomp.backends.llvm import print_module
from gcomp.checker.spec import Spec
from gcomp.jit.llvm_runner import get_host_target
from gcomp.jit.triton_source import PACKAGE_TARGET, print_package_module
from gcomp.kernel import ir
from gcomp.program.ir import Program, ProgramCall, TensorType, Value
from gcomp.program.passes import lower_for_execution, lower_for_inference, specialize_model
from gcomp.program.passes.partition import partition_graph
from gcomp.program.printer import get_kernel_name, print_program
from gcomp.program.training import TrainingProgram
from gcomp.schedule import cpu, gpu
from gcomp.support.diagnostics import SpecError, join_words
from gcomp.syntax.parser import parse_spec


def dump_stage(spec: Spec, stage: str, only: str) -> Iterator[str]:
    """The stages from `algebra` on show the operations whose names start with `only`."""
    if stage == "syntax":
        yield from (line for declaration in parse_spec(spec.source) for line in _print_tree(declaration))
    elif stage == "types":
        yield from _print_types(spec)
    elif stage == "unfused":
        yield from (print_program(model.build_program()) + "\n" for model in spec.models)
    elif stage in ("fused", "backward"):
        for program in compiler.build_programs(spec):
            driver = partition_graph(specialize_model(program, {}))
            programs = [driver] if stage == "fused" else _derive_backward_programs(driver)
            yield from (print_program(program) + "\n" for program in programs)
    else:
        for operation in _select_operations(compiler.build_programs(spec), only):
            yield f"{';' if stage == 'llvm' else '#'} {get_kernel_name(operation)}"
            yield from _PRINTERS[stage](operation)
            yield ""


def _derive_backward_programs(driver: Program) -> Iterator[Program]:
    """For each group of kernels, the gradients of all its inputs."""
    for callee in (node.program for node in driver.nodes if isinstance(node, ProgramCall)):
        inputs = [value for value in callee.inputs if isinstance(value.type, TensorType)]
        training = TrainingProgram(callee, dict.fromkeys(inputs, 1))
        cotangents = {
            value: Value("grad_output", value.type) for value in callee.outputs if value in training.masks
        }
        yield lower_for_execution(training.derive_backward(inputs, cotangents)[0])


def _select_operations(programs: Sequence[Program], only: str) -> list[Operation]:
    operations = (node.operation for program in programs for node in lower_for_inference(program).kernels)
    named = {get_kernel_name(operation): operation for operation in operations}
    if only and not any(name.startswith(only) for name in named):
        names = dict.fromkeys(operation.name for operation in named.values())
        fix = f"the operations are {join_words(names)}" if names else ""
        raise SpecError("--only", f"the name of no operation starts with `{only}`", fix)
    return [operation for name, operation in named.items() if name.startswith(only)]


def _indent(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _print_tree(node: Any) -> Iterator[str]:
    parts = [getattr(node, field.name) for field in fields(node) if field.name != "span"]
    parts = [item for part in parts for item in (part if isinstance(part, tuple) else [part])]
    labels = [str(part) for part in parts if part is not None and not is_dataclass(part)]
    location = [f"@{node.span.line}:{node.span.column}"] if hasattr(node, "span") else []
    yield " ".join([type(node).__name__, *labels, *location])
    yield from _indent(line for part in parts if is_dataclass(part) for line in _print_tree(part))


def _print_types(spec: Spec) -> Iterator[str]:
    for model in spec.models:
        names = {feature: f"%{index}" for index, feature in enumerate(model.features)}
        yield f"model {model.name}"
        for feature, name in names.items():
            inputs = ", ".join(names[x] for x in feature.inputs)
            yield f"  {name} = {'.'.join(feature.site.path)}({inputs}): {feature}"
        yield f"  return {', '.join(map(names.__getitem__, model.outputs))}"


def _print_operation(operation: Operation) -> Iterator[str]:
    if isinstance(operation, Convolution):
        for name in ("taps", "stride", "divisor", "source", "target", "weights", "groups"):
            yield f"{name}: {getattr(operation, name)}"
        kind = "profile" if operation.profiles else "tap"
        for index, values in enumerate(operation.profiles.values if operation.profiles else ()):
            yield f"profile {index}: {' '.join(f'{value:.3g}' for value in values)}"
        for tap, source, target, weight, coefficient in operation.entries:
            yield f"target[{target}] += {coefficient:g} * source[{kind} {tap}, {source}] @ filter[{weight}]"
        if operation.epilogue:
            yield "epilogue:"
            yield from _indent(_print_operation(operation.epilogue))
        return
    for index, tensor in enumerate(operation.tensors):
        rows = f"rows by index {tensor.access}" if tensor.indices else tensor.access
        role = "input" if index < len(operation.inputs) else "output"
        yield f"t{index}: {role}, {rows}, width {tensor.width}"
    for loop in operation.loops:
        yield f"for lane in range({loop.lanes}):"
        yield from _indent(_print_loop(loop))


def _print_loop(loop: VectorLoop) -> Iterator[str]:
    names: dict[Expr, str] = {}
    for expr in walk(write.value for write in loop.writes):
        arguments = [names[argument] for argument in expr.args]
        if expr.op in ("constant", "read"):
            names[expr] = _print_access(expr.data) if expr.op == "read" else f"{expr.data:g}"
            continue
        names[expr] = f"v{len(names)}"
        if expr.op == "sum":
            yield f"{names[expr]} = {' + '.join(f'{c:g} * {a}' for c, a in zip(expr.data, arguments))}"
        else:
            yield f"{names[expr]} = {expr.op}({', '.join(arguments)})"
    yield from (f"{_print_access(access)} += {names[value]}" for access, value in loop.writes)


def _print_access(access: MemoryAccess) -> str:
    if isinstance(access, StridedAccess):
        lane = {0: "", 1: " + lane"}.get(access.stride, f" + {access.stride} * lane")
        return f"t{access.tensor}[{access.offset}{lane}]"
    rows, start, depth, matrix, offset, pitch = access
    return f"(t{rows}[{start}:{start + depth}] @ t{matrix}[{offset} + lane::{pitch}])"


class _KernelPrinter:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}

    def print_module(self, plan: ir.KernelModule) -> Iterator[str]:
        yield f"plan({', '.join([*(buffer.name for buffer in plan.arguments), *plan.sizes])})"
        yield from self.print_steps(plan.steps)

    def print_steps(self, steps: list[ir.Step]) -> Iterator[str]:
        for step in steps:
            self.names = {}
            match step:
                case ir.ReducePartials(target, parts):
                    yield f"{target.name} = sum of {parts.name}"
                case ir.LibraryCall(function, arguments, results):
                    yield f"{self.print_host(results)} = {function}{self.print_host(arguments)}"
                case ir.HostLoop(counter, stop, stride, inner):
                    yield f"for {counter.data} in range{self.print_host((0, stop, stride))}"
                    yield from _indent(self.print_steps(inner))
                case ir.Kernel(name, programs, body, _, options):
                    yield f"kernel {name}, {print_integer(programs)} programs {options or ''}".rstrip()
                    yield from _indent(self.print_body(body))

    def print_host(self, argument: object) -> str:
        if isinstance(argument, tuple):
            return print_tuple([*map(self.print_host, argument)])
        return print_integer(argument) if isinstance(argument, ir.Value) else self.format_part(argument)

    def print_body(self, statements: list[ir.Statement]) -> Iterator[str]:
        for statement in statements:
            parts = {field.name: getattr(statement, field.name) for field in fields(statement)}
            inner = parts.pop("body", [])
            yield from self.print_definitions([part for part in parts.values() if isinstance(part, ir.Value)])
            if not isinstance(statement, ir.Define):
                shown = (f"{k}={self.format_part(v)}" for k, v in parts.items() if v not in (None, {}))
                yield f"{type(statement).__name__.lower()} {', '.join(shown)}"
            yield from _indent(self.print_body(inner))

    def print_definitions(self, roots: list[ir.Value]) -> Iterator[str]:
        for value in ir.walk(roots, self.names):
            if value.op in ("constant", "size", "host"):
                self.names[value] = print_integer(value)
                continue
            operands = map(self.format_part, [*([] if value.data is None else [value.data]), *value.args])
            kind = f"{value.kind}{list(value.shape) or ''}"
            yield f"{self.format_part(value)}: {kind} = {value.op}({', '.join(operands)})"

    def format_part(self, part: object) -> str:
        if isinstance(part, ir.Value | ir.Variable):
            return self.names.setdefault(part, f"v{len(self.names)}")
        return part.name if isinstance(part, ir.Buffer) else str(part)


def _schedule_for_cpu(operation: Operation) -> ir.KernelModule:
    return cpu.schedule(operation, get_host_target(is_double=False))


_PRINTERS: dict[str, Callable[[Operation], Any]] = {
    "algebra": _print_operation,
    "cpu-plan": lambda operation: _KernelPrinter().print_module(_schedule_for_cpu(operation)),
    "gpu-plan": lambda operation: _KernelPrinter().print_module(gpu.schedule(operation, PACKAGE_TARGET)),
    "llvm": lambda operation: [print_module(_schedule_for_cpu(operation), False)],
    "triton": lambda operation: [print_package_module([operation]).split("\n\n\n", 1)[1]],
}
