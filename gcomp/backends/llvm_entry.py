"""Prints the LLVM function that runs all kernels of a module.

It is `i64 <module>_entry(i64* arguments, i64* workspace)`. `arguments` holds the addresses of the module's
arguments and results, then its sizes, of which the last is the thread count. `workspace` holds the address
and the byte length of the memory for all other buffers. If that is too small, the function does nothing and
returns the required length. Otherwise it returns zero.
"""

import numpy as np

from gcomp.backends.llvm import FunctionPrinter
from gcomp.kernel import ir

_CACHE_LINE_BYTES = 64
# The OpenMP functions that a multithreaded launch calls.
OPENMP = {
    "GOMP_parallel": "void @GOMP_parallel(ptr, ptr, i32, i32)",
    "omp_get_thread_num": "i32 @omp_get_thread_num()",
    "omp_get_num_threads": "i32 @omp_get_num_threads()",
}
# A thread runs the same program indices in every kernel, so its earlier writes are in its own cache.
_WORKER = """define private void @{0}.worker(ptr %arguments) nounwind {{
  %thread = call i32 @omp_get_thread_num()
  %threads = call i32 @omp_get_num_threads()
  %first = zext i32 %thread to i64
  %step = zext i32 %threads to i64
  call void @{0}(ptr %arguments, i64 %first, i64 %step)
  ret void
}}
"""


def print_entry(module: ir.KernelModule, is_double: bool) -> str:
    """All steps of `module` must be kernels, and they must zero the `zeroed` buffers themselves."""
    printer, definitions = FunctionPrinter(is_double), [f"declare {name}\n" for name in OPENMP.values()]
    names = [*(buffer.name for buffer in module.arguments + module.results), *module.sizes]
    printer.lines.append(f"%block = alloca i64, i64 {1 + len(names) + len(module.allocations)}")
    printer.emit_parameters("i64", names, 0)
    start, length = (printer.emit(f"load i64, {printer.emit_element('workspace', n)}") for n in (0, 1))
    used_bytes = ir.lift(0)
    for buffer in module.allocations:
        dtype = np.dtype("int64" if buffer.element == "index" else "float64" if is_double else "float32")
        if buffer.shape is None:
            definitions.append(_print_table(buffer.name, np.array(buffer.contents, dtype).tobytes()))
            printer.lines.append(f"%{buffer.name} = ptrtoint ptr @{buffer.name} to i64")
        elif buffer not in module.results:
            printer.lines.append(f"%{buffer.name} = add i64 {start}, {printer.emit_operand(used_bytes)}")
            line_count = ir.ceil_div(buffer.count_elements() * dtype.itemsize, _CACHE_LINE_BYTES)
            used_bytes += line_count * _CACHE_LINE_BYTES
    required = printer.emit_operand(used_bytes)
    overflows = printer.emit(f"icmp ugt i64 {required}, {length}")
    printer.lines += [f"br i1 {overflows}, label %fail, label %run", "fail:", f"ret i64 {required}", "run:"]
    for kernel in module.kernels:
        definitions.append(_WORKER.format(kernel.name))
        _emit_launch(printer, kernel, module.sizes)
    printer.lines.append("ret i64 0")
    entry = printer.print_function(f"i64 @{module.name}_entry(ptr %arguments, ptr %workspace)")
    return "".join(definitions) + entry


def _print_table(name: str, data: bytes) -> str:
    text = "".join(f"\\{byte:02x}" for byte in data)
    return f'@{name} = private constant [{len(data)} x i8] c"{text}", align 64\n'


def _emit_launch(printer: FunctionPrinter, kernel: ir.Kernel, sizes: list[str]) -> None:
    name, parameters = kernel.name, [*(buffer.name for buffer in kernel.buffers), *sizes]
    for index, value in enumerate([printer.emit_operand(kernel.programs), *(f"%{p}" for p in parameters)]):
        printer.lines.append(f"store i64 {value}, {printer.emit_element('block', index)}")
    is_serial = printer.emit_operand(ir.minimum(kernel.programs, ir.size("threads")) <= 1)
    # Always request all threads: OpenMP terminates those that a smaller team leaves idle.
    team_size = printer.emit("trunc i64 %threads to i32")
    printer.lines += [
        f"br i1 {is_serial}, label %{name}.serial, label %{name}.parallel",
        f"{name}.serial: call void @{name}(ptr %block, i64 0, i64 1)",
        f"br label %{name}.end",
        f"{name}.parallel: call void @GOMP_parallel(ptr @{name}.worker, ptr %block, i32 {team_size}, i32 0)",
        f"br label %{name}.end",
        f"{name}.end:",
    ]
