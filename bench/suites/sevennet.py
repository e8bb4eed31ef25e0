"""SevenNet-0 under `gcomp.accelerate`, beside the host itself."""

from collections.abc import Iterator

from bench import hosts
from bench.accelerated import describe_size, generate_host_cases, is_installed
from bench.inputs import create_silicon
from bench.measure import Case, Settings


def generate_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed("sevenn"):
        return
    host, crystal = hosts.load_sevennet_0().to(settings.device, settings.dtype), create_silicon(216)
    predict, shape = hosts.create_sevennet_prediction(host, [crystal]), describe_size(crystal, host.cutoff)
    yield from generate_host_cases("SevenNet-0, energy, forces and stress", shape, "sevenn", host, predict)
