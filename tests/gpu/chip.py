"""Compiles kernels for a named chip, although the process that runs the tests may be Triton's interpreter."""

import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import NamedTuple

from gcomp.jit.compile_pool import get_pool
from gcomp.jit.triton_source import load_triton_module
from gcomp.schedule.gpu.target import GpuTarget

CHIPS = ("cuda:80", "cuda:90", "cuda:100", "hip:gfx942")


class Report(NamedTuple):
    name: str
    registers: int
    spills: int
    shared_memory: int
    ptx: str
    assembly: str


def _disable_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


@cache
def _get_executor():
    return ProcessPoolExecutor(1, get_context("spawn"), _disable_interpreter)


def run_with_compiler(function, *arguments):
    """Call a module-level `function` in a process where Triton compiles."""
    return _get_executor().submit(function, *arguments).result()


def compile_kernels(kernels, target):
    from gcomp.jit.triton_compile import submit_kernels

    return [future.result() for future in submit_kernels(kernels, target)]


def compile_operation(operation, target, config=None):
    return compile_kernels(load_triton_module(operation, target, config).kernels, target)


def get_ptx(kernel):
    """Return the PTX, or AMD's assembly. A kernel that came from the cache is compiled again for it."""
    from gcomp.jit.triton_compile import _assemblies

    if entry := _assemblies.get(kernel.job.compute_code_digest()):
        return zlib.decompress(entry[1]).decode()
    key, arguments = f"{kernel.job.entry_name}.ptx", kernel.job.arguments
    return get_pool().submit(key, lambda worker, _: worker.run_job(arguments)).result()[2]


def create_report(kernel, code=True):
    ptx = assembly = get_ptx(kernel) if code else ""
    if code and kernel.job.chip[0] == "cuda":
        assembly = kernel.dump_cubin("--dump-sass")
    return Report(kernel.name, kernel.registers, kernel.spills, kernel.shared_memory, ptx, assembly)


def compile_reports(operation, chip="cuda:90", dtype="float32", tf32=False, config=None, code=True):
    kernels = compile_operation(operation, GpuTarget.parse(chip, dtype, tf32), config)
    return [create_report(kernel, code) for kernel in kernels]


def assert_fits(operation, chip="cuda:90", dtype="float32"):
    """Every kernel must compile, and fit the chip's shared memory."""
    for kernel in compile_reports(operation, chip, dtype, code=False):
        assert kernel.shared_memory <= GpuTarget.parse(chip).shared_memory, kernel
