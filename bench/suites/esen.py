"""eSEN under `gcomp.accelerate`, beside each of fairchem's settings for a CPU."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import gcomp
from bench.accelerated import describe_size, is_installed
from bench.esen_hosts import create_esen, create_esen_prediction
from bench.inputs import create_silicon, list_compile_modes
from bench.measure import Case, Settings

_SHAPES = {
    "UMA-S": ({}, 216),
    "degree 4, 96 channels": ({"lmax": 4, "sphere_channels": 96, "hidden_channels": 96, "num_layers": 2}, 96),
}


def _run_past_the_bound(work: Callable[[], Any]) -> Any:
    with mock.patch.dict(os.environ, GCOMP_WORKSPACE_BYTES="0"):
        return work()


def _create_model(settings: Settings, **options: Any) -> Any:
    """Prepared as by fairchem's predictor."""
    from fairchem.core.units.mlip_unit.api.inference import InferenceSettings

    model = create_esen(**options).to(settings.device, settings.dtype)
    model.backbone.prepare_for_inference(None, InferenceSettings(activation_checkpointing=False))
    return model.to(settings.dtype).requires_grad_(False)


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("fairchem"):
        return
    for name, (options, atom_count) in _SHAPES.items():
        host, crystal = _create_model(settings, **options), create_silicon(atom_count)
        predict = create_esen_prediction(host, [crystal])
        fast_host = _create_model(settings, **options, execution_mode="umas_fast_pytorch")
        models = {"fairchem": host} | list_compile_modes("fairchem, fast", fast_host, settings)
        peers = {label: partial(predict, model) for label, model in models.items()}
        ours = partial(predict, gcomp.accelerate(_create_model(settings, **options)))
        shape = f"{name}, {describe_size(crystal, host.backbone.cutoff)}"
        for label, work in (("", ours), (", past the bound", partial(_run_past_the_bound, ours))):
            yield Case(f"eSEN, energy and forces{label}", shape, work, peers, compare_memory=True)
