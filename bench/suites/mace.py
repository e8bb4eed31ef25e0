"""MACE medium under `gcomp.accelerate`, beside the host itself and Symmetrix-XL."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import ase
import numpy as np
import torch

import gcomp
from bench import hosts
from bench.accelerated import describe_size, generate_host_cases, is_installed
from bench.inputs import create_silicon
from bench.measure import Case, Settings, Work

_ELEMENTS = (1, 8, 14)


def _create_force_work(calculator: object, crystal: ase.Atoms) -> Work:
    """The positions change on each call, as in dynamics, so that no calculator can return a cached result."""
    atoms, call_count = crystal.copy(), 0
    atoms.calc = calculator

    def work() -> list[torch.Tensor]:
        nonlocal call_count
        call_count += 1
        atoms.positions = crystal.positions
        atoms.positions[0, 0] += 1e-9 * (call_count % 2)
        return [torch.from_numpy(atoms.get_forces()).float()]

    return work


@cache
def _create_symmetrix_work(path: Path, dtype: str) -> Work:
    from symmetrix import Symmetrix

    return _create_force_work(Symmetrix(str(path), dtype=dtype), create_silicon(216))


def _compute_symmetrix_forces(path: Path, dtype: str) -> np.ndarray:
    return _create_symmetrix_work(path, dtype)()[0].numpy()


def _run_in_subprocess(stack: ExitStack, call: Callable[[], np.ndarray]) -> Work:
    """Symmetrix-XL fixes its thread count at start-up, so each count gets its own process."""

    @cache
    def get_pool(threads: int) -> ProcessPoolExecutor:
        setting = ("OMP_NUM_THREADS", str(threads))
        return stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), os.putenv, setting))

    return lambda: [torch.from_numpy(get_pool(torch.get_num_threads()).submit(call).result())]


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("mace"):
        return
    with hosts.use_default_dtype(settings.dtype):
        host, crystal = hosts.create_mace(_ELEMENTS).to(settings.device), create_silicon(216)
    predict, shape = (
        hosts.create_mace_prediction(host, [crystal], stress=False),
        describe_size(crystal, float(host.r_max)),
    )
    yield from generate_host_cases("MACE medium, energy and forces", shape, "mace-torch", host, predict)
    if is_installed("symmetrix"):
        from mace.calculators import MACECalculator

        dtype = str(settings.dtype).removeprefix("torch.")
        model = gcomp.accelerate(copy.deepcopy(host), tabulate=True)
        works = {
            "given the edges": lambda: predict(model)[1:],
            "in MACE's calculator": _create_force_work(
                MACECalculator(models=model, default_dtype=dtype), crystal
            ),
        }
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            torch.save(host, path := Path(directory, "medium.model"))
            peer = {
                "Symmetrix-XL": _run_in_subprocess(stack, partial(_compute_symmetrix_forces, path, dtype))
            }
            for label, ours in works.items():
                yield Case(f"MACE medium, tabulated, {label}", shape, ours, peer, 1e-3)
