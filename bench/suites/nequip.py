"""NequIP and Allegro with random weights, beside the hosts in eager mode and compiled ahead of time."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from ase import Atoms
from ase.build import bulk

import gcomp
from bench import nequip_host
from bench.accelerated import describe_size, is_installed
from bench.inputs import create_silicon
from bench.measure import Case, Settings, Work
from gcomp.atoms.ase import structures

_CUTOFF = 5.0
_ALLEGRO = {
    "degree 2": {"l_max": 2, "num_tensor_features": 32},
    "degree 1": {"l_max": 1, "num_tensor_features": 32},
    "degree 3": {
        "l_max": 3,
        "num_tensor_features": 24,
        "num_scalar_features": 96,
        "allegro_mlp_hidden_layers_width": 128,
    },
    "degree 2, 3 layers, splines": {
        "embedding": "Spline",
        "l_max": 2,
        "num_layers": 3,
        "num_tensor_features": 64,
        "num_scalar_features": 128,
        "allegro_mlp_hidden_layers_width": 128,
    },
}


def _create_silicon_carbide() -> Atoms:
    crystal = bulk("SiC", "zincblende", 4.36, cubic=True).repeat(3)
    crystal.rattle(0.05, seed=1)
    return crystal


def _prepare_accelerated(host: Any, crystal: Atoms, tabulate: bool = False) -> Work:
    model = gcomp.accelerate(copy.deepcopy(host), tabulate=tabulate)
    return partial(nequip_host.predict, model, nequip_host.create_data(host, crystal))


def _prepare_converted(host: Any, crystal: Atoms) -> Work:
    potential = gcomp.interop.convert_potential(host).eval()
    inputs = structures([crystal], potential.elements, potential.cutoff)
    return torch.no_grad()(lambda: gcomp.atoms.predict(potential, *inputs)[:3])


def _prepare_compiled(host: Any, crystal: Atoms) -> Work:
    data = nequip_host.create_data(host, crystal)
    with tempfile.TemporaryDirectory() as directory:
        model = nequip_host.compile_ahead_of_time(copy.deepcopy(host), data, f"{directory}/model.nequip.pt2")
    return partial(nequip_host.predict, model, data)


def _defer(prepare: Callable[..., Work], *arguments: Any) -> Work:
    """So that a case which `--only` excludes compiles nothing."""
    get_work = cache(partial(prepare, *arguments))
    return lambda: get_work()()


def _generate_model_cases(name: str, host: Any, crystal: Atoms, settings: Settings) -> Iterator[Case]:
    peers = {"nequip": partial(nequip_host.predict, host, nequip_host.create_data(host, crystal))}
    peers |= (
        {"nequip, AOTInductor": _defer(_prepare_compiled, host, crystal)} if settings.compile_peers else {}
    )
    variants = {"accelerate": _prepare_accelerated, "convert_potential": _prepare_converted}
    variants |= {"tabulated": partial(_prepare_accelerated, tabulate=True)} if "NequIP" in name else {}
    for label, prepare in variants.items():
        shape = f"{crystal.get_chemical_formula(empirical=True)}, {describe_size(crystal, _CUTOFF)}"
        yield Case(f"{name}, {label}", shape, _defer(prepare, host, crystal), peers)


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("allegro"):
        return
    common, silicon = {"type_names": ["C", "Si"], "r_max": _CUTOFF}, create_silicon(216)
    for preset in ("S", "M", "L"):
        host = nequip_host.create_nequip(settings.dtype, preset=preset, **common)
        yield from _generate_model_cases(f"NequIP-{preset}", host, silicon, settings)
    for label, options in _ALLEGRO.items():
        host = nequip_host.create_allegro(settings.dtype, **options, **common)
        for crystal in (silicon, _create_silicon_carbide()) if label == "degree 2" else (silicon,):
            yield from _generate_model_cases(f"Allegro, {label}", host, crystal, settings)
