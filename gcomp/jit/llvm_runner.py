"""Compiles an operation for this CPU with LLVM, and runs it on torch's own threads."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import torch

from gcomp.algebra.operation import Operation
from gcomp.backends import host
from gcomp.backends.llvm import print_module
from gcomp.backends.llvm_entry import OPENMP, print_entry
from gcomp.backends.llvm_sequence import OFFSET_BITS, SEQUENCE_MODULE
from gcomp.jit.cache import compute_cache_key, fetch_entry
from gcomp.jit.launcher import CPU, Runner
from gcomp.kernel import ir
from gcomp.schedule.cpu import schedule
from gcomp.schedule.cpu.host_steps import lower_host_steps
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.support.forking import create_fork_safe_lock, register_at_fork
from gcomp.support.progress import report_progress
from gcomp.support.torch_internals import empty_cpu, load_extension_library

# Each thread keeps a workspace of this size, which so stays in the cache. Larger ones are allocated per call.
_WORKSPACE_BYTES = 2**20

# The addresses in torch's copy of OpenMP, or zeros if it has none. A second pool would compete with torch's.
_TORCH = load_extension_library()
_OPENMP = {name: ctypes.cast(getattr(_TORCH, name, 0), ctypes.c_void_p).value or 0 for name in OPENMP}
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)

_lock = create_fork_safe_lock()
_libraries: list[Any] = []  # code is unloaded when its library is dropped
_has_thread_pool = all(_OPENMP.values())


class Processor(NamedTuple):
    """In LLVM's notation."""

    triple: str
    name: str
    features: str


def get_variant(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if device != CPU:
        raise ValueError(f"the llvm back end runs CPU tensors, but these are on {device}")
    return dtype


def prepare(operation: Operation, digest: str, dtype: torch.dtype) -> Runner:
    if dtype.itemsize < 4:
        return _upcast_to_float32(prepare(operation, digest, torch.float32), dtype)
    return compile_module(operation.name, digest, dtype, lambda target: schedule(operation, target))


def compile_module(
    name: str, digest: str, dtype: torch.dtype, build_module: Callable[[CpuTarget], ir.KernelModule]
) -> Runner:
    """The last size of the module is the thread count. The result has the attribute `entry_address`."""
    is_double = dtype == torch.float64

    @report_progress(f"compiling {name}")
    def generate_entry() -> bytes:
        target = get_host_target(is_double)
        module = lower_host_steps(build_module(target), target)
        argument_count = len(module.arguments + module.results) + len(module.sizes)
        code = compile_object(print_module(module, is_double) + print_entry(module, is_double))
        return b"\0".join([str(argument_count).encode(), host.print_native_launcher(module).encode(), code])

    count, source, code = _fetch_code(generate_entry, digest, dtype).split(b"\0", 2)
    address = _link_object(code, f"{name}_entry")
    entry, pack = _Entry(address), struct.Struct(f"{int(count)}q").pack

    def enter(*numbers: int) -> None:
        arguments = pack(*numbers, get_thread_count())
        if required_bytes := entry(arguments, _workspace.description):
            workspace = _Workspace(required_bytes)
            entry(arguments, workspace.description)

    namespace: dict[str, Any] = {"torch": torch, "empty": empty_cpu, "dtype": dtype, "enter": enter}
    exec(source, namespace)
    namespace["launch"].entry_address = address
    return namespace["launch"]


@cache
def load_sequence_runner() -> Callable[[bytes], None]:
    """Return the function that runs packed commands: see `backends/llvm_sequence.py`."""
    code = _fetch_code(lambda: compile_object(SEQUENCE_MODULE), "sequence")
    entry = _Entry(_link_object(code, "sequence_entry"))

    def run_commands(commands: bytes) -> None:
        workspace: _Workspace = _workspace
        while status := entry(commands, workspace.description):
            required_bytes, offset = divmod(status, 1 << OFFSET_BITS)
            commands, workspace = commands[8 * offset :], _Workspace(required_bytes)

    return run_commands


def get_thread_count() -> int:
    return torch.get_num_threads() if _has_thread_pool else 1


def _forget_thread_pool() -> None:
    """A fork copies OpenMP's record of its threads, but not the threads: it would wait for them forever."""
    global _has_thread_pool
    _has_thread_pool = _has_thread_pool and torch.get_num_threads() == 1


register_at_fork(after_in_child=_forget_thread_pool)


def _upcast_to_float32(run: Runner, dtype: torch.dtype) -> Runner:
    def run_upcast(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        return [out.to(dtype) for out in run([t.float() if t.dtype == dtype else t for t in tensors], sizes)]

    return run_upcast


@cache
def get_host_processor() -> Processor:
    return Processor(
        llvm.get_default_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def get_host_target(is_double: bool) -> CpuTarget:
    return get_cpu_target(get_host_processor(), is_double)


def get_cpu_target(processor: Processor, is_double: bool) -> CpuTarget:
    features = processor.features.split(",")
    vector_bytes = 64 if "+avx512f" in features else 32 if "+avx" in features else 16
    return CpuTarget(vector_bytes, 16 if "+sse2" in features and vector_bytes < 64 else 32, is_double)


def _fetch_code(generate: Callable[[], bytes], *key_parts: object) -> bytes:
    return fetch_entry(compute_cache_key(*key_parts, get_host_processor(), llvmlite.__version__), generate)


def _create_machine(processor: Processor | None = None) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, name, features = processor or get_host_processor()
    return llvm.Target.from_triple(triple).create_target_machine(
        name, features, reloc="pic", codemodel="small"
    )


def compile_object(text: str, processor: Processor | None = None) -> bytes:
    """Compile LLVM IR for `processor`, by default this one."""
    with _lock:
        machine, module = _create_machine(processor), llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The schedule has done the optimising. All that is left is to keep variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


@cache
def _get_linker() -> Any:
    """JITLink keeps code and constants together. LLVM's older linker maps them apart, and aborts the
    process if they land more than 2 GB from each other. On Windows llvmlite has only that one."""
    return llvm.create_lljit_compiler(_create_machine(), use_jit_link=sys.platform != "win32")


def _link_object(code: bytes, symbol: str) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    for function, address in _OPENMP.items():
        builder.import_symbol(function, address)
    with _lock:
        _libraries.append(builder.link(_get_linker(), f"kernels{len(_libraries)}"))
        return _libraries[-1][symbol]


class _Workspace:
    def __init__(self, length: int = _WORKSPACE_BYTES) -> None:
        self._memory = empty_cpu((length,), (1,), torch.uint8)
        self.description = struct.pack("2q", self._memory.data_ptr(), length)


class _ThreadWorkspace(_Workspace, threading.local):
    """Each thread allocates its own on first use."""


_workspace = _ThreadWorkspace()
