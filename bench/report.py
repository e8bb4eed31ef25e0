"""Results as the cells of a table, with the machine and the versions that gave them."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata

import llvmlite.binding as llvm
import torch

from bench.measure import Case, Ceilings, Result
from bench.tables import format_three_digits

_PACKAGES = ("torch", "llvmlite", "e3nn", "sevenn", "mace-torch", "symmetrix-xl")
_GPU_PACKAGES = ("triton", "cuequivariance-torch", "openequivariance", "lunaequivariance")


def describe_machine(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    processor = (
        torch.cuda.get_device_name(device) if on_gpu else f"{os.cpu_count()} {llvm.get_host_cpu_name()} cores"
    )
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    names = (name for name in _PACKAGES + _GPU_PACKAGES * on_gpu if name in installed)
    return (
        f"{processor}; Python {platform.python_version()}, {', '.join(f'{n} {installed[n]}' for n in names)}"
    )


def describe_ceilings(ceilings: Mapping[int, Ceilings]) -> str:
    descriptions = (
        f"{flops / 1e9:,.0f} GFLOP/s and {traffic / 1e9:,.0f} GB/s on {_format_threads(count)}"
        for count, (flops, traffic) in ceilings.items()
    )
    return f"Ceilings: {'; '.join(descriptions)}."


def list_columns(threads: Sequence[int]) -> list[str]:
    """Columns that name no thread count are for the first of `threads`."""
    ratios = ["Ratio (quartiles)", *(f"On {_format_threads(count)}" for count in threads[1:])]
    return ["Work", "Shape", "gcomp, ms", "Peer", *ratios, "Roofline", "Less memory"]


def format_cells(case: Case, results: Sequence[Result]) -> list[str]:
    first = results[0]
    ratios = []
    for result in results:
        mark = "**" if result is first else ""
        quartiles = "-".join(map(format_three_digits, result.ratio_quartiles))
        ratios.append(f"{mark}{format_three_digits(result.ratio)}x{mark} ({quartiles})")
    memory = "" if first.memory_ratio is None else f"{first.memory_ratio:.1f}x"
    time = format_three_digits(first.seconds * 1e3)
    return [case.work, case.shape, time, first.peer, *ratios, f"{first.roofline_fraction:.0%}", memory]


def _format_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"
