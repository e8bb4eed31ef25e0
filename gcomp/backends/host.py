"""Prints the Python function that allocates the buffers of a kernel module and launches its kernels."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from gcomp.kernel import ir

_TEMPLATES = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "floordiv": "({} // {})",
    "mod": "({} % {})",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "lt": "({} < {})",
    "le": "({} <= {})",
    "eq": "({} == {})",
    "select": "({1} if {0} else {2})",
}

# The integer parameters of each kernel: the name of a size, or an expression in the sizes.
IntegerParameters = Mapping[ir.Kernel, Sequence[str | ir.Value]]

IMPORTS = "import torch\n\nfrom gcomp.jit.tables import Table\n"


def print_launcher(module: ir.KernelModule, dtype: str, integers: IntegerParameters) -> str:
    """Print `<module.name>(launch, device, *arguments, *sizes)`, which returns the results.

    Each kernel is a global of the same name, and runs as `launch(kernel, programs, buffers, integers)`.
    """
    return _LauncherPrinter(module, dtype, integers).print_function()


class _LauncherPrinter:
    """Allocates each buffer before the first step that uses it, and frees it after the last."""

    def __init__(self, module: ir.KernelModule, dtype: str, integers: IntegerParameters) -> None:
        self.module, self.integers = module, integers
        real = "float64" if dtype == "float64" else "float32"
        self.dtypes = {"data": dtype, "real": real, "half": "float16", "index": "int64"}
        self.imports: dict[str, None] = {}
        self.tables: list[str] = []
        self.lines: list[str] = []
        self.names: ChainMap[str, str] = ChainMap()

    def print_function(self) -> str:
        module = self.module
        used = [_list_buffers(step) for step in module.steps]
        last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
        pending = list(module.allocations)
        temporaries = [buffer for buffer in module.allocations if buffer not in module.results]
        for index, (step, buffers) in enumerate(zip(module.steps, used)):
            for buffer in [buffer for buffer in pending if buffer in buffers]:
                pending.remove(buffer)
                self.emit_allocation(buffer)
            self.emit_step(step)
            dead = [buffer.name for buffer in temporaries if last_use.get(buffer) == index]
            if dead and index + 1 < len(module.steps):
                self.emit(f"del {', '.join(dead)}")
        for buffer in pending:
            if buffer in module.results:
                self.emit_allocation(buffer)
        self.emit(f"return {print_tuple([buffer.name for buffer in module.results])}")
        parameters = ["launch", "device", *(buffer.name for buffer in module.arguments), *module.sizes]
        function = f"def {module.name}({', '.join(parameters)}):\n" + "".join(self.lines)
        return "\n\n".join(filter(None, ["".join(self.imports), "".join(self.tables), function]))

    def emit(self, line: str) -> None:
        self.lines.append(f"{'    ' * len(self.names.maps)}{line}\n")

    def emit_allocation(self, buffer: ir.Buffer) -> None:
        dtype = f"torch.{self.dtypes[buffer.element]}"
        if buffer.contents is not None:
            table = f"{self.module.name}_{buffer.name}"
            self.tables.append(f"{table} = Table({buffer.contents!r}, {dtype})\n")
            self.emit(f"{buffer.name} = {table}.on(device)")
        elif buffer.shape is not None:
            shape, fill = self.print_argument(buffer.shape), "zeros" if buffer.zeroed else "empty"
            self.emit(f"{buffer.name} = torch.{fill}({shape}, dtype={dtype}, device=device)")

    def emit_step(self, step: ir.Step) -> None:
        match step:
            case ir.Kernel():
                integers = [i if isinstance(i, str) else self.print_argument(i) for i in self.integers[step]]
                arguments = [*map(self.print_argument, (step.programs, tuple(step.buffers)))]
                self.emit(f"launch({step.name}, {', '.join(arguments)}, {print_tuple(integers)})")
            case ir.ReducePartials(target, parts):
                if self.dtypes[target.element] == self.dtypes[parts.element]:
                    self.emit(f"torch.sum({parts.name}, 0, out={target.name})")
                else:
                    self.emit(f"{target.name}.copy_({parts.name}.sum(0))")
            case ir.LibraryCall(function, operands, results):
                module_name, _, name = function.rpartition(".")
                self.imports[f"from {module_name} import {name}\n"] = None
                call = f"{name}({', '.join(map(self.print_argument, operands))})"
                self.emit(f"{', '.join(map(self.print_argument, results))} = {call}" if results else call)
            case ir.HostLoop(counter, stop, stride, steps):
                end, increment = self.print_argument(stop), self.print_argument(stride)
                self.emit(f"{counter.data} = 0")
                self.emit(f"while {counter.data} < {end}:")
                self.names = self.names.new_child()
                for inner in steps:
                    self.emit_step(inner)
                self.emit(f"{counter.data} += {increment}")
                self.names = self.names.parents

    def print_argument(self, argument: Any) -> str:
        """Return the source of `argument`. An integer expression is assigned to a variable, once."""
        if isinstance(argument, tuple):
            return print_tuple([*map(self.print_argument, argument)])
        if not isinstance(argument, ir.Value):
            return argument.name if isinstance(argument, ir.Buffer) else repr(argument)
        if argument.op == "host":
            return self.print_argument(argument.data)
        if not argument.args:
            return print_integer(argument)
        text = _TEMPLATES[argument.op].format(*map(self.print_argument, argument.args))
        if text not in self.names:
            self.names[text] = f"n{len(self.lines)}"
            self.emit(f"{self.names[text]} = {text}")
        return self.names[text]


def _list_buffers(item: Any) -> list[ir.Buffer]:
    """Return the buffers used by a step, or by an argument of a library call."""
    match item:
        case ir.Buffer():
            return [item]
        case ir.Kernel():
            return item.buffers
        case ir.ReducePartials(target, parts):
            return [target, parts]
        case ir.LibraryCall(_, arguments, results):
            return _list_buffers(arguments + results)
        case ir.HostLoop(steps=items) | [*items]:
            return [buffer for inner in items for buffer in _list_buffers(inner)]
    return []


def print_native_launcher(module: ir.KernelModule) -> str:
    """Print `launch(tensors, sizes)` for a module that runs in one native call. It allocates the results.

    Its globals are `empty(shape, strides, dtype)`, `dtype`, and `enter`, which takes the addresses of the
    arguments and results, then all sizes but the last.
    """
    sizes = module.sizes[:-1]
    body = [f"{print_tuple([b.name for b in module.arguments])}, {print_tuple(sizes)} = tensors, sizes"]
    for buffer in module.results:
        shape = buffer.shape or ()
        strides = [prod(shape[axis + 1 :], start=ir.lift(1)) for axis in range(len(shape))]
        layout = ", ".join(print_tuple([*map(print_integer, values)]) for values in (shape, strides))
        dtype = "torch.int64" if buffer.element == "index" else "dtype"
        body.append(f"{buffer.name} = empty({layout}, {dtype})")
    addresses = [f"{buffer.name}.data_ptr()" for buffer in module.arguments + module.results]
    body.append(f"enter({', '.join(addresses + sizes)})")
    body.append(f"return {print_tuple([buffer.name for buffer in module.results])}")
    return "def launch(tensors, sizes):\n" + "".join(f"    {line}\n" for line in body)


def print_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def print_integer(value: ir.Value) -> str:
    if value.op in ("constant", "size"):
        return str(value.data)
    if value.op == "host":
        return print_integer(value.data)
    return _TEMPLATES[value.op].format(*map(print_integer, value.args))
