"""Prints a kernel module as Triton source, without importing Triton."""

from collections import ChainMap
from ctypes import c_int32
from itertools import count
from math import isfinite, prod
from typing import Any

from gcomp.backends import host
from gcomp.backends.triton_analysis import IndexRanges, count_uses
from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.kernel.verifier import InvalidKernel, verify_module

# Triton's `range` takes the options of a loop.
IMPORTS = host.IMPORTS.replace(
    "import torch\n",
    "import torch\nimport triton\nimport triton.language as tl\nfrom triton.language import range\n",
)

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}
_FUNCTIONS = {
    **{name: name for name in ("exp", "log", "sqrt", "erf", "floor", "abs")},
    **{"min": "minimum", "max": "maximum", "select": "where"},
}
SUPPORTED = {
    *_OPERATORS,
    *_RELATIONS,
    *_FUNCTIONS,
    *("constant", "size", "program", "counter", "lanes", "load", "state", "broadcast", "sum", "dot"),
    *("narrow", "host", "cast", "mask_bits", "reduce_max"),
    *("Define", "Assign", "Store", "Barrier", "Loop", "If"),
}
_PREFIXES = {"real": "v", "half": "h", "index": "i", "mask": "m"}
_MAX_INLINED_LENGTH = 70


def print_module(module: ir.KernelModule, dtype: str, precision: str) -> str:
    """Return the kernels, their launcher, and `<name>_kernels`, which lists each with its compiler options.

    The text needs `IMPORTS`. `precision` is an `input_precision` of `tl.dot`, or `half`.
    """
    verify_module(module, SUPPORTED)
    if len({kernel.name for kernel in module.kernels}) < len(module.kernels):
        raise InvalidKernel(f"{module.name}: duplicate kernel name")
    printers = [_Printer(kernel, dtype, precision) for kernel in module.kernels]
    kernels = [printer.print_function() for printer in printers]
    launcher = host.print_launcher(module, dtype, {p.kernel: list(p.integers) for p in printers})
    # Triton has announced that it will stop fusing multiply-adds by default.
    listing = "".join(f"    ({k.name}, {k.options | {'enable_fp_fusion': True}}),\n" for k in module.kernels)
    return "\n\n".join([*kernels, launcher, f"{module.name}_kernels = [\n{listing}]\n"])


class _Printer:
    def __init__(self, kernel: ir.Kernel, dtype: str, precision: str) -> None:
        self.kernel, self.precision = kernel, precision
        real = "tl.float64" if dtype == "float64" else "tl.float32"
        self.types = {"data": f"tl.{dtype}", "real": real, "half": "tl.float16"}
        self.types |= {"index": "tl.int64", "mask": "tl.int1"}
        # The parameter for each integer from the host: a size's name, or the expression of a `host` value.
        self.integers: dict[str | Value, str] = {}
        self.uses, self.ranges = count_uses(kernel), IndexRanges()
        # The text of each value in scope, and the name of each text.
        self.texts: ChainMap[Any, str] = ChainMap()
        self.names: ChainMap[str, str] = ChainMap()
        self.lines: list[str] = []
        self.name_ids = count()

    def print_function(self) -> str:
        self.emit_block(self.kernel.body)
        sizes = list(self.integers.values())
        parameters = [f"{b.name}: tl.pointer_type({self.types[b.element]})" for b in self.kernel.buffers]
        parameters += [f"{size}: tl.int64" for size in sizes]
        header = [f"@triton.jit(do_not_specialize={sizes})", f"def {self.kernel.name}("]
        header += [f"    {parameter}," for parameter in parameters]
        return "\n".join([*header, "):", *(self.lines or ["    pass"]), ""])

    def emit(self, line: str) -> None:
        self.lines.append("    " * (len(self.texts.maps) - 1) + line)

    def emit_local(self, prefix: str, text: str) -> str:
        name = f"{prefix}{next(self.name_ids)}"
        self.emit(f"{name} = {text}")
        return name

    def emit_once(self, prefix: str, text: str) -> str:
        if text not in self.names:
            self.names[text] = self.emit_local(prefix, text)
        return self.names[text]

    def emit_block(self, body: list[ir.Statement], bindings: dict[Value, str] | None = None) -> None:
        self.texts, self.names = self.texts.new_child(bindings), self.names.new_child()
        for statement, next_statement in zip(body, [*body[1:], None]):
            self.emit_statement(statement, next_statement)
        self.texts, self.names = self.texts.parents, self.names.parents

    def emit_nested(self, header: str, body: list[ir.Statement], bindings: dict[Value, str]) -> None:
        self.emit(header)
        length = len(self.lines)
        self.emit_block(body, bindings)
        if len(self.lines) == length:
            self.lines.pop()

    def emit_statement(self, statement: ir.Statement, next_statement: ir.Statement | None) -> None:
        match statement:
            case ir.Define(value) if value in self.uses:
                self.emit_definition(value, next_statement)
            case ir.Assign(variable, value) if variable in self.uses:
                text = self.print_int64(value) if value.kind == "index" else self.print_tensor(value)
                if variable in self.texts:
                    self.emit(f"{self.texts[variable]} = {_unwrap(text)}")
                else:
                    self.texts[variable] = self.emit_local("acc", _unwrap(text))
            case ir.Store(buffer, offset, value, mask):
                # The store itself narrows the value to the type of the buffer.
                arguments = [self.print_pointer(buffer, offset), _unwrap(self.print_tensor(value))]
                arguments += [] if mask is None else [self.print_value(mask)]
                self.emit(f"tl.store({', '.join(arguments)})")
            case ir.Barrier():
                self.emit("tl.debug_barrier()")
            case ir.Loop(counter, start, stop, step, body, options) if {start, stop} <= self.uses.keys():
                self.ranges.add_counter(statement)
                last = self.print_value(stop) if self.ranges.is_narrow(counter) else self.print_int64(stop)
                name = f"k{next(self.name_ids)}"
                hints = "".join(f", {key}={setting}" for key, setting in options.items())
                header = f"for {name} in range({self.print_value(start)}, {last}, {step}{hints}):"
                self.emit_nested(header, body, {counter: name})
            case ir.If(condition, body) if condition in self.uses:
                self.emit_nested(f"if {self.print_value(condition)}:", body, {})

    def emit_definition(self, value: Value, next_statement: ir.Statement | None) -> None:
        if value.op == "load":
            self.texts[value] = self.emit_local(_PREFIXES[value.kind], self.print_load(value))
        elif value.op == "state":
            name = self.texts[value.data]
            is_updated = isinstance(next_statement, ir.Assign) and next_statement.variable is value.data
            is_in_place = is_updated and self.uses[value] == 1 and value in next_statement.value.args  # type: ignore[union-attr]
            # Indices are cached by their text, which would be stale after an in-place update.
            self.texts[value] = name if is_in_place and value.kind == "real" else self.emit_local("v", name)
        elif not (text := self.print_value(value)).isidentifier() and value.op != "constant":
            self.texts[value] = self.emit_local(_PREFIXES[value.kind], _unwrap(text))

    def print_load(self, value: Value) -> str:
        buffer, (offset, *mask) = value.data, value.args
        arguments = [self.print_pointer(buffer, offset)] + ([self.print_value(mask[0]), "0"] if mask else [])
        stored, computed = self.types[buffer.element], self.types[value.kind]
        return f"tl.load({', '.join(arguments)})" + ("" if stored == computed else f".to({computed})")

    def print_pointer(self, buffer: ir.Buffer, offset: Value) -> str:
        """Add the terms of `offset` by increasing size, and the constant last. Lanes then share the 64-bit
        arithmetic, and adjacent accesses differ only in an immediate."""
        terms, constant, pending = [], 0, [offset]
        while pending:
            term = pending.pop()
            if term.op == "add":
                pending += reversed(term.args)
            elif term.op == "constant":
                constant += term.data
            else:
                terms.append(term)
        text = buffer.name
        for term in sorted(terms, key=lambda term: (prod(term.shape), self.ranges.is_narrow(term))):
            text = self.emit_once("p", f"{text} + {self.print_value(term)}")
        return f"{text} + {self.print_value(ir.lift(constant))}" if constant else text

    def print_value(self, root: Value) -> str:
        """Return a name, a literal or a parenthesized expression."""
        for value in ir.walk([root], self.texts):
            text = self.print_expression(value)
            if value.kind != "real" and value.op not in ("constant", "size", "host"):
                text = self.emit_once(_PREFIXES[value.kind], _unwrap(text))
            elif value.args and (self.uses[value] > 1 or len(text) > _MAX_INLINED_LENGTH):
                text = self.emit_local("v", _unwrap(text))
            self.texts[value] = text
        return self.texts[root]

    def print_tensor(self, value: Value) -> str:
        """Outside + - * /, Triton rounds a float literal to float32."""
        if value.op == "constant" and value.kind == "real":
            return f"tl.full((), {self.print_value(value)}, {self.types['real']})"
        return self.print_value(value)

    def print_int64(self, value: Value) -> str:
        if not self.ranges.is_narrow(value):
            return self.print_value(value)
        if value.op == "constant":
            return f"tl.full((), {value.data}, tl.int64)"
        return self.emit_once("i", f"{self.print_value(value)}.to(tl.int64)")

    def print_expression(self, value: Value) -> str:
        match value.op:
            case "constant" if value.kind == "index" and not self.ranges.is_narrow(value):
                return f"tl.full((), {value.data}, tl.int64)"
            case "constant":
                return repr(value.data) if isfinite(value.data) else f'float("{value.data}")'
            case "size":
                return self.integers.setdefault(value.data, value.data)
            case "host":
                return self.integers.setdefault(value.data, f"host{len(self.integers)}")
            case "program":
                return "tl.program_id(0)"
            case "lanes":
                axes = ", ".join(":" if axis == value.data else "None" for axis in range(len(value.shape)))
                return f"tl.arange(0, {value.shape[value.data]})" + (f"[{axes}]" if "None" in axes else "")
            case "narrow":
                return f"tl.cast({self.print_value(value.args[0])}, tl.int32)"
            case "broadcast":
                return self.print_broadcast(value.args[0], value.shape)
            case "sum" | "reduce_max":
                function, operand = value.op.removeprefix("reduce_"), _unwrap(self.print_value(value.args[0]))
                return f"tl.{function}({operand}, {value.data}, keep_dims={bool(value.shape)})"
            case "cast":
                return f"tl.cast({_unwrap(self.print_tensor(value.args[0]))}, {self.types[value.kind]})"
            case "mask_bits":
                bits = f"tl.cast({_unwrap(self.print_tensor(value.args[0]))}, tl.int32, bitcast=True)"
                return f"tl.cast({bits} & {c_int32(value.data).value}, tl.float32, bitcast=True)"
            case "dot":
                return self.print_dot(value)
            case op if op in _OPERATORS:
                return self.print_arithmetic(value)
            case op if op in _RELATIONS:
                left, right = map(self.print_tensor, value.args)
                return f"({left} {_RELATIONS[op]} {right})"
        return self.print_call(value)

    def print_arithmetic(self, value: Value) -> str:
        left, right = value.args
        print_left = self.print_tensor if right.op == "constant" else self.print_value
        texts = [print_left(left), self.print_value(right)]
        is_narrow = self.ranges.is_narrow
        if value.kind == "index" and not is_narrow(value) and is_narrow(left) and is_narrow(right):
            side = int(left.op == "constant")
            texts[side] = self.print_int64(value.args[side])
        return f"({texts[0]} {_OPERATORS[value.op]} {texts[1]})"

    def print_call(self, value: Value) -> str:
        function, arguments = _FUNCTIONS[value.op], [_unwrap(self.print_tensor(arg)) for arg in value.args]
        if value.op in ("min", "max") and value.kind == "real":
            arguments.append("propagate_nan=tl.PropagateNan.ALL")
        if value.op == "sqrt" and self.types["real"] == "tl.float32":
            function = "sqrt_rn"
        return f"tl.{function}({', '.join(arguments)})"

    def print_broadcast(self, value: Value, shape: tuple[int, ...]) -> str:
        if value.op == "constant" and value.kind == "real":
            return f"tl.full({shape}, {self.print_value(value)}, {self.types['real']})"
        if value.op == "constant" and self.ranges.is_narrow(value):
            return f"tl.full({shape}, {value.data}, tl.int32)"
        added = len(shape) - len(value.shape) if value.shape else 0
        axes = f"[{', '.join(['None'] * added + [':'] * len(value.shape))}]" if added else ""
        return f"tl.broadcast_to({self.print_value(value)}{axes}, {shape})"

    def print_dot(self, value: Value) -> str:
        left, right, accumulator = value.args
        is_half, precision = self.precision == "half", "tf32" if value.data else self.precision
        cast = f".to({self.types['data']})" if is_half else ""
        operands = [self.print_value(operand) + cast for operand in (left, right)]
        # By default, tl.dot rounds float32 to TF32.
        options = f'input_precision="{"ieee" if is_half else precision}", out_dtype={self.types["real"]}'
        return f"tl.dot({', '.join(operands)}, {_unwrap(self.print_value(accumulator))}, {options})"


def _unwrap(text: str) -> str:
    """Remove the outer parentheses of a printed expression."""
    return text[1:-1] if text.startswith("(") else text
