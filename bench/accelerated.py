"""Helpers for the `gcomp.accelerate` suites. `tests/peers/run` creates an environment for each host."""

import copy
import sys
from functools import partial
from importlib.util import find_spec

import ase
import torch
from ase.neighborlist import neighbor_list

import gcomp
from bench import hosts
from bench.measure import Case


def is_installed(package: str) -> bool:
    if not (found := find_spec(package) is not None):
        print(f"No cases beside {package}, which is not installed", file=sys.stderr)
    return found


def describe_size(crystal: ase.Atoms, cutoff: float) -> str:
    return f"{len(crystal)} atoms, {len(neighbor_list('i', crystal, cutoff))} edges"


def generate_host_cases(work: str, shape: str, name: str, host: torch.nn.Module, predict: hosts.Prediction):
    for label, tabulate in (("exact", False), ("tabulated", True)):
        ours = partial(predict, gcomp.accelerate(copy.deepcopy(host), tabulate=tabulate))
        yield Case(f"{work}, {label}", shape, ours, {name: partial(predict, host)}, compare_memory=True)
