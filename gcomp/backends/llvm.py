"""Prints kernels as LLVM IR. A block is a vector.

A kernel is `void name(i64* arguments, i64 first, i64 step)`, where the arguments are the program count,
the buffers and the sizes. It runs the programs `first`, `first + step`, and so on.
"""

import struct
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import cast

import numpy as np

from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.kernel.verifier import verify_module
from gcomp.support.traversal import postorder

_INSTRUCTIONS = {
    "real": {op: f"f{op} contract" for op in ("add", "sub", "mul", "div")}
    | {op: f"fcmp o{op}" for op in ("lt", "le", "eq")},
    "index": {op: op for op in ("add", "sub", "mul")}
    | {"floordiv": "udiv", "mod": "urem", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"},
    "mask": {"and": "and", "or": "or"},
}
_INTRINSICS = {
    "real": {
        "min": "minimum",
        "max": "maximum",
        "abs": "fabs",
        "sqrt": "sqrt",
        "floor": "floor",
    },
    "index": {"min": "smin", "max": "smax"},
}
SUPPORTED = {
    *(op for table in (*_INSTRUCTIONS.values(), *_INTRINSICS.values()) for op in table),
    *("constant", "size", "program", "counter", "lanes", "load", "address", "state"),
    *("select", "pow2", "logb", "broadcast", "sum", "shuffle"),
    *("Define", "Assign", "Store", "Prefetch", "Loop", "If"),
}


def print_module(module: ir.KernelModule, is_double: bool) -> str:
    """Print one function for each kernel. Intrinsics need no declarations: LLVM's parser adds them."""
    verify_module(module, SUPPORTED)
    return "".join(FunctionPrinter(is_double).print_kernel(kernel, module.sizes) for kernel in module.kernels)


def _format_type(scalar: str, shape: tuple[int, ...]) -> str:
    return f"<{shape[0]} x {scalar}>" if shape else scalar


def _format_vector(scalar: str, items: Iterable[object]) -> str:
    return f"<{', '.join(f'{scalar} {item}' for item in items)}>"


class FunctionPrinter:
    def __init__(self, is_double: bool) -> None:
        self.is_double = is_double
        self.scalar_types = {"real": "double" if is_double else "float", "index": "i64", "mask": "i1"}
        self.lines: list[str] = []
        self.ids = count()
        self.stack_slots: dict[ir.Variable, str] = {}
        # The register of each value, and of each pure instruction, that is in scope.
        self.registers: ChainMap[Value | str, str] = ChainMap()

    def print_kernel(self, kernel: ir.Kernel, sizes: list[str]) -> str:
        self.emit_parameters("i64", ["programs"], 0)
        self.emit_parameters("ptr", [buffer.name for buffer in kernel.buffers], 1)
        self.emit_parameters("i64", sizes, 1 + len(kernel.buffers))
        slot = self.get_stack_slot(ir.Variable("index", ()))
        self.lines += [f"store i64 %first, {slot}", "br label %next", "next:", f"%program = load i64, {slot}"]
        self.lines.append(f"store i64 {self.emit('add i64 %program, %step')}, {slot}")
        with self.emit_branch(self.emit("icmp slt i64 %program, %programs"), successor="next"):
            self.emit_statements(kernel.body)
        self.lines.append("ret void")
        # Without this attribute LLVM splits 512-bit vectors on some processors.
        attributes = '"prefer-vector-width"="512"'
        return self.print_function(f"void @{kernel.name}(ptr %arguments, i64 %first, i64 %step) {attributes}")

    def print_function(self, signature: str) -> str:
        allocas = [f"{slot} = alloca {self.get_type(owner)}" for owner, slot in self.stack_slots.items()]
        body = "".join(f"  {line}\n" for line in allocas + self.lines)
        return f"define {signature} nounwind {{\n{body}}}\n"

    # Statements

    def emit_parameters(self, scalar_type: str, names: list[str], first_index: int) -> None:
        for index, name in enumerate(names, first_index):
            self.lines.append(f"%{name} = load {scalar_type}, {self.emit_element('arguments', index)}")

    def emit_statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Define(value):
                    self.emit_operand(value)
                case ir.Assign(variable, value):
                    self.lines.append(f"store {self.emit_typed(value)}, {self.get_stack_slot(variable)}")
                case ir.Store(buffer, offset, value, mask):
                    self.emit_store(buffer, offset, ir.broadcast(value, offset.shape), mask)
                case ir.Prefetch(buffer, offset):
                    pointer, _ = self.emit_pointer(buffer, offset)
                    self.lines.append(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")
                case ir.If(condition, inner):
                    with self.emit_branch(self.emit_operand(condition)):
                        self.emit_statements(inner)
                case ir.Loop():
                    self.emit_loop(statement)

    def emit_loop(self, loop: ir.Loop) -> None:
        slot, header = self.get_stack_slot(ir.Variable("index", ())), f"loop{next(self.ids)}"
        stop, start = self.emit_operand(loop.stop), self.emit_operand(loop.start)
        self.lines.append(f"store i64 {start}, {slot}")
        # The loop is rotated, so that the code generator can fold the exit test into the increment.
        with self.emit_branch(self.emit(f"icmp slt i64 {start}, {stop}")):
            self.lines += [f"br label %{header}", f"{header}:"]
            counter = self.emit(f"load i64, {slot}", is_pure=False)
            # The empty asm blocks loop strength reduction, which would spend a register on each address.
            self.registers[loop.counter] = self.emit(f'call i64 asm "", "=r,0"(i64 {counter}) memory(none)')
            self.emit_statements(loop.body)
            incremented = self.emit(f"add nsw i64 {counter}, {loop.step}")
            self.lines.append(f"store i64 {incremented}, {slot}")
            condition = self.emit(f"icmp slt i64 {incremented}, {stop}")
            self.lines += [f"br i1 {condition}, label %{header}, label %{header}.end", f"{header}.end:"]

    @contextmanager
    def emit_branch(self, condition: str, successor: str | None = None) -> Iterator[None]:
        label = f"then{next(self.ids)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        self.registers = self.registers.new_child()
        yield
        self.registers = self.registers.parents
        self.lines += [f"br label %{successor or label + '.end'}", f"{label}.end:"]

    # Memory

    def get_stack_slot(self, variable: ir.Variable) -> str:
        return "ptr " + self.stack_slots.setdefault(variable, f"%variable{len(self.stack_slots)}")

    def emit_element(self, array: str, index: int) -> str:
        return "ptr " + self.emit(f"getelementptr i64, ptr %{array}, i64 {index}")

    def emit_pointer(self, buffer: ir.Buffer, offset: Value) -> tuple[str, bool]:
        """Return the first lane's address and True if the lanes are contiguous, else one for each lane."""
        if offset.op == "lanes":
            return f"ptr %{buffer.name}", True
        if offset.op == "add" and offset.args[1].op == "lanes" and not offset.args[0].shape:
            offset = offset.args[0]
        scalar = self.scalar_types["index" if buffer.element == "index" else "real"]
        address = self.emit(f"getelementptr {scalar}, ptr %{buffer.name}, {self.emit_typed(offset)}")
        return f"{_format_type('ptr', offset.shape)} {address}", not offset.shape

    def emit_load(self, value: Value, offset: Value, mask: Value | None = None) -> str:
        (pointer, is_contiguous), result_type = self.emit_pointer(value.data, offset), self.get_type(value)
        if is_contiguous and mask is None:
            return self.emit(f"load {result_type}, {pointer}, align 4", is_pure=False)
        operands = f"{pointer}, i32 4, {self.emit_mask(mask, value.shape)}, {result_type} zeroinitializer"
        intrinsic = "load" if is_contiguous else "gather"
        return self.emit(f"call {result_type} @llvm.masked.{intrinsic}({operands})", is_pure=False)

    def emit_store(self, buffer: ir.Buffer, offset: Value, value: Value, mask: Value | None) -> None:
        pointer, is_contiguous = self.emit_pointer(buffer, offset)
        if is_contiguous and mask is None:
            self.lines.append(f"store {self.emit_typed(value)}, {pointer}, align 4")
        else:
            operands = f"{self.emit_typed(value)}, {pointer}, i32 4, {self.emit_mask(mask, value.shape)}"
            self.lines.append(f"call void @llvm.masked.{'store' if is_contiguous else 'scatter'}({operands})")

    def emit_mask(self, mask: Value | None, shape: tuple[int, ...]) -> str:
        return self.emit_typed(Value("constant", "mask", data="true") if mask is None else mask, shape)

    # Values

    def get_type(self, value: Value | ir.Variable) -> str:
        return _format_type(self.scalar_types[value.kind], value.shape)

    def emit(self, instruction: str, is_pure: bool = True) -> str:
        """Return the register that holds the result. A pure instruction that is in scope is reused."""
        if is_pure and instruction in self.registers:
            return self.registers[instruction]
        register = f"%v{next(self.ids)}"
        self.lines.append(f"{register} = {instruction}")
        if is_pure:
            self.registers[instruction] = register
        return register

    def emit_typed(self, value: Value, shape: tuple[int, ...] = ()) -> str:
        value_type = _format_type(self.scalar_types[value.kind], shape or value.shape)
        return f"{value_type} {self.emit_operand(value, shape)}"

    def emit_operand(self, value: Value, shape: tuple[int, ...] = ()) -> str:
        """Return the register or literal that holds `value`, broadcast to `shape`."""
        if value not in self.registers:
            visited = cast(Container[Value], self.registers)
            # A load evaluates its own address, so that a contiguous one needs no vector of offsets.
            for node in postorder([value], lambda node: () if node.op == "load" else node.args, visited):
                self.registers[node] = self.emit_value(node)
        register, scalar = self.registers[value], self.scalar_types[value.kind]
        if value.shape or not shape:
            return register
        if value.op == "constant":
            return f"splat ({scalar} {register})"
        vector, indices = _format_type(scalar, shape), _format_type("i32", shape)
        first = self.emit(f"insertelement {vector} poison, {scalar} {register}, i64 0")
        return self.emit(f"shufflevector {vector} {first}, {vector} poison, {indices} zeroinitializer")

    def emit_value(self, value: Value) -> str:
        op, args, shape, result_type = value.op, value.args, value.shape, self.get_type(value)
        match op:
            case "constant":
                return self.format_real(value.data) if value.kind == "real" else str(value.data)
            case "size" | "program":
                return f"%{value.data or op}"
            case "lanes":
                return _format_vector("i64", range(shape[0]))
            case "load":
                return self.emit_load(value, *args)
            case "address":
                byte_address = self.emit(f"ptrtoint ptr %{value.data.name} to i64")
                return self.emit(f"lshr i64 {byte_address}, {3 if self.is_double else 2}")
            case "state":
                return self.emit(f"load {result_type}, {self.get_stack_slot(value.data)}", is_pure=False)
            case "broadcast":
                return self.emit_operand(args[0], shape)
            case "select":
                operands = [self.emit_typed(args[0]), *(self.emit_typed(arg, shape) for arg in args[1:])]
                return self.emit(f"select {', '.join(operands)}")
            case "sum":
                terms = f"{result_type} -0.0, {self.emit_typed(args[0])}"
                return self.emit(f"call reassoc {result_type} @llvm.vector.reduce.fadd({terms})")
            case "shuffle" | "pow2" | "logb":
                return getattr(self, f"emit_{op}")(value)
            case "lt" if args[0].op == "lanes" and args[1].op == "constant":
                return _format_vector("i1", (int(lane < args[1].data) for lane in range(shape[0])))
        kind = args[0].kind
        if instruction := _INSTRUCTIONS[kind].get(op):
            left, right = self.emit_typed(args[0], shape), self.emit_operand(args[1], shape)
            return self.emit(f"{instruction} {left}, {right}")
        # Distinguishing signed zeros would double the instructions of a maximum.
        flags = "nsz " if kind == "real" and op in ("min", "max") else ""
        operands = [self.emit_typed(arg, shape) for arg in args]
        return self.emit(f"call {flags}{result_type} @llvm.{_INTRINSICS[kind][op]}({', '.join(operands)})")

    def format_real(self, number: float) -> str:
        """LLVM expects the bits of a double, even for a float, which must be rounded already."""
        with np.errstate(over="ignore"):
            rounded = number if self.is_double else float(np.float32(number))
        return f"0x{struct.pack('>d', rounded).hex()}"

    def emit_pow2(self, value: Value) -> str:
        integer, bias, shift = ("i64", 1023, 52) if self.is_double else ("i32", 127, 23)
        # Adding 2^shift puts the integer in the low mantissa bits, which are shifted into the exponent.
        biased = self.emit_typed(value.args[0] + float(2**shift + bias))
        bits_type = _format_type(integer, value.shape)
        amount = f"splat ({integer} {shift})" if value.shape else shift
        shifted = self.emit(f"shl {bits_type} {self.emit(f'bitcast {biased} to {bits_type}')}, {amount}")
        return self.emit(f"bitcast {bits_type} {shifted} to {self.get_type(value)}")

    def emit_logb(self, value: Value) -> str:
        integer, bias, shift = ("i64", 1023, 52) if self.is_double else ("i32", 127, 23)
        bits_type, real_type = _format_type(integer, value.shape), self.get_type(value)

        def format_integer(number: int) -> str:
            return f"splat ({integer} {number})" if value.shape else str(number)

        bits = self.emit(f"bitcast {self.emit_typed(value.args[0])} to {bits_type}")
        biased = self.emit(f"lshr {bits_type} {bits}, {format_integer(shift)}")
        exponent = self.emit(f"sub {bits_type} {biased}, {format_integer(bias)}")
        return self.emit(f"sitofp {bits_type} {exponent} to {real_type}")

    def emit_shuffle(self, value: Value) -> str:
        """Merge the arguments pairwise. Each part maps output lanes to its own lanes."""
        width, vector, args = value.shape[0], self.get_type(value), value.args
        if args[0].shape not in ((), value.shape):
            pair = f"{self.emit_typed(args[0])}, {self.emit_typed(args[-1])}"
            return self.emit(f"shufflevector {pair}, <{width} x i32> {_format_vector('i32', value.data)}")
        parts: list[tuple[str, dict[int, int]]] = []
        for index, arg in enumerate(args):
            if sources := {lane: n % width for lane, n in enumerate(value.data) if n // width == index}:
                parts.append((self.emit_operand(arg, value.shape), sources))
        while True:
            (first, left), (second, right) = parts.pop(0), parts.pop(0) if parts else ("poison", {})
            sources = left | {lane: width + source for lane, source in right.items()}
            order = _format_vector("i32", (sources.get(lane, "poison") for lane in range(width)))
            merged = self.emit(f"shufflevector {vector} {first}, {vector} {second}, <{width} x i32> {order}")
            if not parts:
                return merged
            parts.append((merged, {lane: lane for lane in sources}))
