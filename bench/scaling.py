"""Time and peak memory at a usual size and at ten times it."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import gcomp
from bench import report
from bench.inputs import EXAMPLES, create_system
from bench.measure import Settings, Work, measure_median_seconds, measure_peak_bytes
from bench.process import restart_with_allocator_settings
from bench.suites.potentials import create_inference_step, create_training_step
from bench.tables import Table, format_three_digits

_SETTINGS = Settings(torch.device("cpu"), torch.float32, compile_peers=False)
# A description of the size, the size as a number, and the work
_Workload = tuple[str, int, Work]


def _create_atom_workload(
    step: Callable[..., Work], model: nn.Module, cutoff: float, count: int
) -> _Workload:
    system = create_system(count, cutoff, _SETTINGS)
    species = torch.randint(2, (system.count,))
    return f"{system.count} atoms", system.edge_index.shape[1], step(model, species, system)


def _create_grid_workload(model: nn.Module, is_training: bool, shape: tuple[int, ...]) -> _Workload:
    x = torch.randn(shape)

    def work() -> list[torch.Tensor]:
        with torch.set_grad_enabled(is_training):
            result = model.train(is_training)(x)
        return (
            torch.autograd.grad(result.square().sum(), list(model.parameters())) if is_training else [result]
        )

    return "x".join(map(str, shape)), x.numel(), work


def _list_workloads() -> Iterator[tuple[str, Callable[..., _Workload], object, object]]:
    """Yield each workload's name, its factory, its usual size and its large size."""
    for spec, name, cutoff in (("nequip.geq", "NequIP", 5.0), ("mace.geq", "MACE", 6.0)):
        model = getattr(gcomp.load(EXAMPLES / spec), name)()
        for work, step in (
            ("energy and forces", create_inference_step),
            ("training step", create_training_step),
        ):
            yield f"{spec}, {work}", partial(_create_atom_workload, step, model, cutoff), 216, 2160
    for spec, name, usual, large in (
        ("p4cnn.geq", "P4CNN", (64, 1, 28, 28), (640, 1, 28, 28)),
        ("unet.geq", "UNet", (4, 1, 64, 64), (4, 1, 160, 256)),
        ("voxels.geq", "Pieces", (4, 1, 16, 16, 16), (4, 1, 32, 32, 40)),
    ):
        model = getattr(gcomp.load(EXAMPLES / spec), name)()
        for work, is_training in (("inference", False), ("training step", True)):
            yield f"{spec}, {work}", partial(_create_grid_workload, model, is_training), usual, large


def _measure_workload(workload: _Workload) -> tuple[str, int, float, int]:
    text, size, work = workload
    return (
        text,
        size,
        measure_median_seconds(work, _SETTINGS.device),
        measure_peak_bytes(work, _SETTINGS.device),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scaling", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table into docs/")
    options = parser.parse_args()
    restart_with_allocator_settings()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    caption = f"`python -m bench.scaling`. {report.describe_machine(_SETTINGS.device)}; float32, one thread."
    table = Table("scaling", caption, ["Work", "Usual", "ms", "Peak, MB", "Large", "Size", "Time", "Memory"])
    for work, create, *sizes in _list_workloads():
        (usual, *small), (large, *big) = (_measure_workload(create(size)) for size in sizes)
        growths = (f"{after / before:.1f}x" for before, after in zip(small, big))
        table.add(
            [
                work,
                usual,
                format_three_digits(small[1] * 1e3),
                format_three_digits(small[2] / 1e6),
                large,
                *growths,
            ]
        )
    if options.write:
        table.write("survey.md")


if __name__ == "__main__":
    main()
