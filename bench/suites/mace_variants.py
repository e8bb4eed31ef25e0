"""The architectures of MACE's foundation models, accelerated and converted, beside the host."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import ase
import torch
from ase.neighborlist import neighbor_list

import gcomp
from bench import hosts
from bench.accelerated import describe_size, generate_host_cases, is_installed
from bench.inputs import create_silicon
from bench.measure import Case, Settings

# Random weights give small forces. Against float64, the host's float32 error is 1e-4, and gcomp's 1e-5.
_TOLERANCE = 1e-3
_NUMBERS = (1, 6, 14)
_DENSITY = {"blocks": ("RealAgnosticDensity", "RealAgnosticDensityResidual")}
_NONLINEAR = {"blocks": ("RealAgnosticResidualNonLinear",) * 2, "apply_cutoff": False}


def create_variant(options: dict[str, Any], has_lora: bool, numbers: tuple[int, ...] = _NUMBERS) -> Any:
    """With Agnesi's transform and ZBL, and by default the medium size. No weight is left at zero."""
    host = hosts.create_mace(numbers, distance_transform="Agnesi", pair_repulsion=True, **options)
    if has_lora:
        from mace.modules.lora import inject_lora

        inject_lora(host)
    for weight in host.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return host


def create_converted_work(host: Any, crystal: ase.Atoms, tabulate: bool = False) -> Any:
    """It sorts the edges in each call, as `accelerate` must."""
    potential, weight = gcomp.interop.convert_potential(host, tabulate=tabulate), next(host.parameters())
    receivers, senders, vectors = map(torch.tensor, neighbor_list("ijD", crystal, potential.cutoff))
    species = torch.tensor([potential.elements.index(symbol) for symbol in crystal.symbols])
    arguments = (
        species.to(weight.device),
        vectors.to(weight),
        torch.stack([senders, receivers]).to(weight.device),
    )

    @torch.no_grad()
    def work() -> list[torch.Tensor]:
        prediction = gcomp.atoms.predict(potential, *arguments)
        return [prediction.energy[None], prediction.forces]

    return work


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("mace"):
        return
    # With one element, a non-linear block could share its radial weights between an edge and its reverse.
    crystal = create_silicon(216)
    crystal.symbols[1::2] = "C"
    for name, options in (("density", _DENSITY), ("non-linear", _NONLINEAR)):
        for has_lora in (False, True):
            with hosts.use_default_dtype(settings.dtype):
                host = create_variant(options, has_lora).to(settings.device)
            work, shape = (
                f"MACE, {name} blocks{', LoRA' * has_lora}",
                describe_size(crystal, float(host.r_max)),
            )
            predict = hosts.create_mace_prediction(host, [crystal], stress=False)
            for case in generate_host_cases(work, shape, "mace-torch", host, predict):
                yield replace(case, tolerance=_TOLERANCE)
            converted = create_converted_work(copy.deepcopy(host), crystal)
            yield Case(
                f"{work}, converted", shape, converted, {"mace-torch": partial(predict, host)}, _TOLERANCE
            )
