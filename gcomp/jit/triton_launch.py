"""Loads compiled kernels onto a GPU and launches them through Triton's driver."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gcomp.jit.triton_compile import CompiledKernel, triton

# `launch(function, program_count, buffers, integers)`, as a generated launcher calls it.
type Launch = Callable[[Any, int, Sequence[torch.Tensor], Sequence[int]], None]


@contextmanager
def _explain_build_errors() -> Iterator[None]:
    """Triton compiles its driver from C at first use, and in version 3.6 its launchers too."""
    try:
        yield
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise RuntimeError(
            "running on a GPU needs a C compiler and Python's headers, with which Triton builds its driver. "
            "Install them (on Debian: apt install gcc python3-dev), or set CC to a compiler's path. "
            f"The build failed with: {error}"
        ) from error


def get_chip_name(device: torch.device) -> str:
    """Return a name such as `cuda:90`."""
    with torch.cuda.device(device), _explain_build_errors():
        chip = triton.runtime.driver.active.get_current_target()
    return f"{chip.backend}:{chip.arch}"


def load_kernels(binaries: Sequence[CompiledKernel], device: torch.device) -> Launch:
    """`device` must be current, now and at each launch. Kernels stay loaded, since graphs may hold them."""
    driver, device_index, get_address = triton.runtime.driver.active, device.index, torch.Tensor.data_ptr
    get_stream = driver.get_current_stream
    with _explain_build_errors():
        kernels = {binary.name: _load_kernel(binary, device_index) for binary in binaries}

    def launch(function: Any, program_count: int, buffers: Sequence[Any], integers: Sequence[int]) -> None:
        if program_count:
            launcher, handle, metadata = kernels[function.__name__]
            stream, addresses = get_stream(device_index), map(get_address, buffers)
            # The three Nones are for Triton's launch hooks.
            launcher(program_count, 1, 1, stream, handle, metadata, None, None, None, *addresses, *integers)

    return launch


def _load_kernel(compiled: CompiledKernel, device_index: int) -> tuple[Any, int, Any]:
    """Return the launcher, the kernel's handle, and its packed metadata."""
    driver, metadata = triton.runtime.driver.active, compiled.metadata
    max_shared_bytes = triton.compiler.compiler.max_shared_mem(device_index)
    if metadata.shared > max_shared_bytes:
        raise triton.OutOfResources(metadata.shared, max_shared_bytes, f"shared memory of {compiled.name}")
    _, handle, _, _, max_thread_count = driver.utils.load_binary(
        metadata.name, compiled.binary, metadata.shared, device_index
    )
    if (thread_count := metadata.num_warps * metadata.target.warp_size) > max_thread_count:
        raise triton.OutOfResources(thread_count, max_thread_count, f"threads of {compiled.name}")
    # Addresses are passed as integers. The launcher then makes no driver call to validate each one, and
    # kernels with equally many parameters share one launcher.
    function = compiled.job.function
    source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    packed_metadata = triton.compiler.make_backend(metadata.target).pack_metadata(metadata)
    return driver.launcher_cls(source, metadata), handle, packed_metadata
