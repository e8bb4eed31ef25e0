"""Compiles Triton kernels for a named chip, which need not be present, and caches the binaries.

A cache entry holds a binary and its metadata. Its key has no path, and no version of gcomp or Python.
"""

import hashlib
import inspect
import json
import re
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from gcomp.algebra.operation import Operation
from gcomp.backends.triton import IMPORTS
from gcomp.jit import cache
from gcomp.jit.compile_pool import WORKER_SCRIPT, Worker, get_pool
from gcomp.jit.triton_source import load_triton_module
from gcomp.schedule.gpu.target import GpuTarget

try:
    import triton
    from triton._C.libtriton import get_cache_invalidating_env_vars
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GPU kernels need Triton, which is not installed: pip install 'gcomp[triton]' (Linux only)",
        name="triton",
    ) from error

_MAX_TENSOR_MEMORY_COLUMNS = 512
_KERNEL_HEADER = "".join(f"{line}\n" for line in IMPORTS.splitlines() if "triton" in line) + "@triton.jit\n"
_WORKER_SOURCE = WORKER_SCRIPT.read_bytes()

# By code digest, the metadata and the compressed assembly of each kernel that this process has compiled.
_assemblies: dict[str, tuple[str, bytes]] = {}


def is_interpreting() -> bool:
    """Whether TRITON_INTERPRET was set when Triton was imported: its own library is decorated then."""
    return not isinstance(triton.language.sum, triton.JITFunction)


class KernelJob:
    """The compiler's inputs for one `triton.jit` function, and the name of its cache entry."""

    def __init__(self, function: Any, options: dict[str, Any], target: GpuTarget) -> None:
        source = inspect.getsource(function.fn) if is_interpreting() else function.src
        self.function, self.name = function, function.fn.__name__
        self.source = _KERNEL_HEADER + source[source.index(f"def {self.name}(") :]
        arch = int(target.arch) if target.arch.isdigit() else target.arch
        self.chip = (target.backend, arch, target.warp_size)
        self.options, self.arguments = options, (self.name, self.source, options, self.chip)
        variables = get_cache_invalidating_env_vars()
        settings = sorted(item for item in variables.items() if "INTERPRET" not in item[0])
        identity = repr((triton.__version__, settings, self.arguments)).encode() + _WORKER_SOURCE
        self.entry_name = f"{hashlib.sha256(identity).hexdigest()[:32]}.bin"

    def compute_code_digest(self) -> str:
        """Equal for kernels that differ only in their name and in the names of their parameters."""
        names = [self.name, *re.findall(r"^    (\w+): tl\.", self.source, re.MULTILINE)]
        placeholders = {name: f"@{index}" for index, name in enumerate(names)}
        # The pattern skips attributes and keyword arguments.
        code = re.sub(r"(?<![.\w])\w+\b(?!=)", lambda name: placeholders.get(name[0], name[0]), self.source)
        return hashlib.sha256(repr((code, self.options, self.chip)).encode()).hexdigest()[:32]


@dataclass
class CompiledKernel:
    """One kernel for one chip. `binary` is a cubin or an hsaco, and `metadata` is Triton's."""

    job: KernelJob
    metadata: Any
    binary: bytes

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def shared_memory(self) -> int:
        """Bytes for each program."""
        return self.metadata.shared

    @property
    def registers(self) -> int:
        """The register count of each thread."""
        return self._get_resource(r"REG:(\d+)", b".vgpr_count")

    @property
    def spills(self) -> int:
        """Bytes of local memory for each thread."""
        return self._get_resource(r"STACK:(\d+)", b".private_segment_fixed_size")

    @cached_property
    def _resource_usage(self) -> str:
        return self.dump_cubin("--dump-resource-usage")

    def _get_resource(self, cuda_pattern: str, hip_key: bytes) -> int:
        if self.job.chip[0] == "cuda":
            return int(re.findall(cuda_pattern, self._resource_usage)[0])
        # In the hsaco's MessagePack note, a value is one byte below 128, or a tag and 1, 2 or 4 bytes.
        tag, *payload = self.binary.partition(hip_key)[2][:5]
        return tag if tag < 0x80 else int.from_bytes(payload[: 1 << (tag - 0xCC)])

    def dump_cubin(self, option: str) -> str:
        """Return the output of `cuobjdump` with `option`."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def compile_operations(operations: Iterable[Operation], target: GpuTarget) -> Iterator[list[CompiledKernel]]:
    """Compile the kernels of all `operations` in parallel, into the cache. Yield those of each operation."""
    futures = [submit_kernels(load_triton_module(op, target).kernels, target) for op in operations]
    return ([future.result() for future in group] for group in futures)


def submit_kernels(kernels: Iterable[Any], target: GpuTarget) -> list[Future[CompiledKernel]]:
    """Start to compile the kernels that are not in the cache, the longest first."""
    jobs = [KernelJob(function, options, target) for function, options in kernels]
    futures = {job: _submit_job(job) for job in sorted(jobs, key=lambda job: -len(job.source))}
    return [futures[job] for job in jobs]


def _submit_job(job: KernelJob) -> Future[CompiledKernel]:
    if compiled := _read_compiled(job):
        future: Future[CompiledKernel] = Future()
        future.set_result(compiled)
        return future
    return get_pool().submit(job.entry_name, partial(_run_job, job))


def _run_job(job: KernelJob, worker: Worker, may_defer: bool) -> CompiledKernel | None:
    """Return None to defer a kernel whose code is being compiled, by any process that shares the cache."""
    code_digest = job.compute_code_digest()
    with cache.claim_entry(code_digest) as is_claimed:
        if compiled := _read_compiled(job):
            return compiled
        if may_defer and not is_claimed:
            return None
        metadata, binary = _compile_or_assemble(job, code_digest, worker)
        compiled = CompiledKernel(job, _parse_metadata(metadata), binary)
        # Triton compiles such a kernel, with no error, into one that only traps.
        if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _MAX_TENSOR_MEMORY_COLUMNS:
            raise triton.OutOfResources(columns, _MAX_TENSOR_MEMORY_COLUMNS, f"tensor memory of {job.name}")
        cache.write_entry(job.entry_name, zlib.compress(metadata.encode() + b"\0" + binary))
        return compiled


def _compile_or_assemble(job: KernelJob, code_digest: str, worker: Worker) -> tuple[str, bytes]:
    """A derivative often repeats another operation's kernel. Each gets its own name, which profiles show."""
    if code_digest in _assemblies:
        metadata, compressed_assembly = _assemblies[code_digest]
        assembly = zlib.decompress(compressed_assembly).decode()
        return worker.run_job((job.name, assembly, job.options, job.chip, metadata), "assemble_kernel")[:2]
    metadata, binary, assembly = worker.run_job(job.arguments)
    _assemblies[code_digest] = (metadata, zlib.compress(assembly.encode(), 1))
    return metadata, binary


def _read_compiled(job: KernelJob) -> CompiledKernel | None:
    if (content := cache.read_entry(job.entry_name)) is None:
        return None
    metadata, _, binary = zlib.decompress(content).partition(b"\0")
    return CompiledKernel(job, _parse_metadata(metadata), binary)


def _parse_metadata(text: str | bytes) -> Any:
    fields = json.loads(text)
    return SimpleNamespace(**fields | {"target": triton.backends.compiler.GPUTarget(**fields["target"])})
