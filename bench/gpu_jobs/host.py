"""MACE medium and the trained SevenNet-0 under `gcomp.accelerate`, and with their hosts' own accelerators."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib import import_module

import torch
from torch import nn

import gcomp
from bench import hosts
from bench.gpu_jobs.catalog import is_gcomp
from bench.gpu_jobs.workloads import Check, Workload, concatenate_results
from bench.inputs import create_silicon
from bench.measure import Settings

_ACCELERATOR_NAMES = {"cuequivariance": "cueq", "openequivariance": "oeq"}


def create_workloads(name: str, mode: str, library: str, settings: Settings) -> Iterator[Check | Workload]:
    if name == "sevennet-0":
        host, create_prediction = hosts.load_sevennet_0(), hosts.create_sevennet_prediction
    else:
        host = hosts.create_mace([8, 14, 22], blocks=("RealAgnosticResidual",) * 2)
        create_prediction = hosts.create_mace_prediction
    host.to(settings.device)
    model = _accelerate_model(host, name, library, settings.device).to(settings.device)
    for module in (host, model):
        module.train(mode == "training")
    on_gpu = settings.device.type == "cuda"

    predict = create_prediction(host, [create_silicon(64 if on_gpu else 8)])
    tolerance = 1e-3 if library == "gcomp-tabulated" else 1e-4
    yield Check("forces", lambda: predict(model)[:2], lambda: predict(host)[:2], tolerance)
    step: Callable = predict
    if mode == "training":
        step = partial(_compute_gradients, predict)
        if is_gcomp(library):
            yield Check("gradients", *(concatenate_results(partial(step, m)) for m in (model, host)), 1e-3)
        else:  # The other accelerators change the parameters' shapes, so this only compiles their kernels.
            step(model)

    # e3nn needs 70 GiB for 20,000 atoms.
    atom_counts = (1000,) if mode == "training" else (100, 3000) if library == "e3nn" else (100, 3000, 20000)
    for atom_count in atom_counts if on_gpu else (8,):
        crystal = create_silicon(atom_count)
        step = create_prediction(host, [crystal])
        if mode == "training":
            step = partial(_compute_gradients, step)
        yield Workload(f"{len(crystal)} atoms", "silicon", partial(step, model))


def _accelerate_model(host: nn.Module, name: str, library: str, device: torch.device) -> nn.Module:
    if is_gcomp(library):
        return gcomp.accelerate(deepcopy(host), tabulate=library == "gcomp-tabulated")
    if library == "e3nn":
        return host
    if name == "sevennet-0":
        return hosts.load_sevennet_0(**{f"enable_{_ACCELERATOR_NAMES[library]}": True})
    converter = import_module(f"mace.cli.convert_e3nn_{_ACCELERATOR_NAMES[library]}")
    return converter.run(deepcopy(host), device=str(device), return_model=True)


def _compute_gradients(predict: hosts.Prediction, model: nn.Module) -> list[torch.Tensor]:
    energy, forces, *_ = predict(model)
    loss = (energy / len(forces)).square().sum() + forces.square().mean()
    parameters = [p for p in model.parameters() if p.requires_grad and p.numel()]
    return list(torch.autograd.grad(loss, parameters, materialize_grads=True))
