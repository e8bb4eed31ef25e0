"""Compiles kernels to object files for a level of an architecture."""

from dataclasses import replace
from typing import NamedTuple

import torch

from gcomp.algebra.operation import Operation
from gcomp.backends.llvm import print_module
from gcomp.backends.llvm_entry import print_entry
from gcomp.jit import llvm_runner
from gcomp.jit.llvm_runner import Processor
from gcomp.schedule.cpu import schedule
from gcomp.schedule.cpu.host_steps import lower_host_steps
from gcomp.schedule.cpu.sorting import build_counting_sort


class Target(NamedTuple):
    """`feature` is the one that tells this level from those below it."""

    architecture: str
    processor: str
    feature: str
    implied_features: str


TARGETS = {
    "x86-64-v4": Target("x86_64", "x86-64-v4", "avx512f", "+sse2,+avx,+avx512f"),
    "x86-64-v3": Target("x86_64", "x86-64-v3", "avx2", "+sse2,+avx"),
    "x86-64-v2": Target("x86_64", "x86-64-v2", "sse4.2", "+sse2"),
    "x86-64": Target("x86_64", "x86-64", "sse2", "+sse2"),
    "aarch64": Target("aarch64", "generic", "", "+neon"),
}


def find_host_target() -> str:
    features = llvm_runner.get_host_processor().features.split(",")
    return next((name for name, target in TARGETS.items() if f"+{target.feature}" in features), "aarch64")


def compile_kernel(operation: Operation | None, dtype: torch.dtype, symbol: str, target_name: str) -> bytes:
    """Return an object file that defines `<symbol>_entry`. Without `operation`, it is the counting sort."""
    target, is_double = TARGETS[target_name], dtype == torch.float64
    processor = Processor(
        f"{target.architecture}-unknown-linux-gnu", target.processor, target.implied_features
    )
    cpu = llvm_runner.get_cpu_target(processor, is_double)
    module = lower_host_steps(schedule(operation, cpu) if operation else build_counting_sort("index"), cpu)
    text = print_module(module, is_double) + print_entry(replace(module, name=symbol), is_double)
    # Kernels of different operations may have one name, so only the entry is visible to the linker.
    return llvm_runner.compile_object(text.replace("define void @", "define private void @"), processor)
