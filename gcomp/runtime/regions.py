"""Runs a message region: as one kernel over tiles of edges on a CPU, and elsewhere in chunks of edges."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from gcomp.algebra.operation import compute_digest
from gcomp.jit.launcher import Runner, get_contiguous_converter
from gcomp.jit.workspace import get_workspace_limit
from gcomp.program.builder import get_extent
from gcomp.program.ir import IndexType, Program
from gcomp.program.passes.buffers import assign_buffers
from gcomp.program.passes.regions import build_pipeline
from gcomp.program.regions import get_row_width
from gcomp.runtime.index import sort_index
from gcomp.runtime.python_function import Function, compile_function, list_sizes, list_slots

# However small the bound, so that the launches of a chunk have some work to share
_MIN_CHUNK_ROW_COUNT = 16
_pipelines: dict[tuple[str, torch.dtype], Runner] = {}


def compile_tiled_region(region: Program, dtype: torch.dtype) -> Function:
    """Equal regions, as in the layers of a model, share their code."""
    # Here, so that a process without a CPU kernel does not load LLVM.
    from gcomp.jit.llvm_runner import compile_module
    from gcomp.schedule.cpu.rows import schedule_pipeline

    pipeline, call = build_pipeline(region)
    stages = [(compute_digest(op), operands) for op, operands in pipeline.stages]
    digest = hashlib.sha256(repr((pipeline[:2], stages)).encode()).hexdigest()[:16]
    if (digest, dtype) not in _pipelines:
        for op, _ in pipeline.stages:
            op.verify()
        _pipelines[digest, dtype] = compile_module(
            pipeline.interface.name, digest, dtype, lambda target: schedule_pipeline(pipeline, target)
        )
    return compile_function(region.replace_nodes([call]), lambda _: _pipelines[digest, dtype])


def wrap_in_chunks(region: Program, run_kernels: Function) -> Function:
    """`run_kernels` runs `region`. Each chunk has as many rows as keep its tensors within the bound."""
    rows, slots = get_extent(region.kernels[0].sizes[0]), list_slots(region.inputs)
    is_row_count = [get_extent(size) == rows for size in list_sizes(region.inputs)]
    output_widths = [get_row_width(x, rows) for x in region.outputs]
    row_width = sum(width for _, width in assign_buffers(region).shapes) + sum(output_widths)

    def slice_inputs(tensors: list[Any], start: int, stop: int) -> list[torch.Tensor]:
        chunk: list[torch.Tensor] = []
        for position, (value, part) in enumerate(slots):
            if not isinstance(value.type, IndexType):
                chunk.append(
                    tensors[position][start:stop] if get_row_width(value, rows) else tensors[position]
                )
            elif part == 0:
                index = tensors[position][start:stop]
                chunk += [index, *sort_index(index, len(tensors[position + 2]) - 1)]
        return list(map(get_contiguous_converter(chunk[0].device), chunk))

    def run(tensors: list[Any], sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        row_count, itemsize = (
            sizes[is_row_count.index(True)],
            next(filter(torch.is_floating_point, tensors)).itemsize,
        )
        step = max(get_workspace_limit() // (row_width * itemsize), _MIN_CHUNK_ROW_COUNT)
        if row_count <= step:
            return run_kernels(tensors, sizes)
        results: list[torch.Tensor] = []
        for start in range(0, row_count, step):
            stop = min(start + step, row_count)
            chunk_sizes = [stop - start if is_rows else size for size, is_rows in zip(sizes, is_row_count)]
            parts = run_kernels(slice_inputs(tensors, start, stop), chunk_sizes)
            results = results or [
                part.new_empty(row_count, width) if width else torch.zeros_like(part)
                for part, width in zip(parts, output_widths)
            ]
            for result, part, width in zip(results, parts, output_widths):
                result[start:stop].copy_(part) if width else result.add_(part)
            del parts, part
        return results

    return run
