"""Compile and start-up times. Each figure is from a fresh process.

The first training step is on a cold cache, less the time of the next step. For a model of edge vectors it is
timed twice: on the energy, and then on the forces too. Import and first call are on a warm cache, beyond
importing torch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from bench.tables import Table

EXAMPLES = Path(__file__).parents[1] / "examples"
SPECS = ("p4cnn", "resnet_p4m", "tetris", "nequip", "mace")
_LABELS = ("check", "build", "first step", "then on forces", "import and first call")


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_phase(name: str, phase: str) -> dict[str, float]:
    import torch

    import_seconds = time_call(lambda: import_module(name))
    from gcomp.runtime.samples import SampleSizes, draw_sample_inputs, select_differentiated_inputs

    package = import_module(name)
    start = time.perf_counter()
    model = getattr(package, package.__all__[0])()
    construction_seconds = time.perf_counter() - start
    arguments = draw_sample_inputs(model, SampleSizes(batch=2, side=8, nodes=20, edges=200))
    if phase == "warm":
        return {
            "import and first call": import_seconds
            + construction_seconds
            + time_call(lambda: model(*arguments))
        }

    def train_on_results() -> None:
        model(*arguments).square().sum().backward()

    def train_on_forces() -> None:
        vectors = [x.requires_grad_() for x in select_differentiated_inputs(model, arguments)]
        energy = model(*arguments).sum()
        (forces,) = torch.autograd.grad(energy, vectors, create_graph=True)
        (energy.square() + forces.square().sum()).backward()

    steps = {"first step": train_on_results} | (
        {"then on forces": train_on_forces} if "r" in model.inputs else {}
    )
    return {label: time_call(step) - time_call(step) for label, step in steps.items()}


def measure_spec(spec: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        path = os.pathsep.join([directory, str(EXAMPLES.parent)])
        environment = os.environ | {"GCOMP_CACHE_DIR": str(Path(directory, "cache")), "PYTHONPATH": path}

        def run(*arguments: object) -> bytes:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.run(command, env=environment, check=True, capture_output=True).stdout

        times = {"check": time_call(lambda: run("-m", "gcomp", "check", spec))}
        times["build"] = time_call(lambda: run("-m", "gcomp", "build", spec, "-o", directory))
        for phase in ("cold", "warm"):
            call = f"measure_phase({spec.stem!r}, {phase!r})"
            code = f"import json; from bench.compile_time import measure_phase; print(json.dumps({call}))"
            times |= json.loads(run("-c", code))
        return times


def main() -> None:
    import torch

    from bench import report

    parser = argparse.ArgumentParser("python -m bench.compile_time", description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, default=[EXAMPLES / f"{name}.geq" for name in SPECS])
    parser.add_argument("--write", action="store_true", help="put the table into docs/")
    options = parser.parse_args()
    caption = f"`python -m bench.compile_time`, in seconds. {report.describe_machine(torch.device('cpu'))}."
    table = Table("compile_time", caption, ["Spec", *(label.capitalize() for label in _LABELS)])
    for spec in options.specs:
        times = measure_spec(spec)
        table.add([f"`{spec.name}`", *(f"{times[label]:.1f}" if label in times else "" for label in _LABELS)])
    if options.write:
        table.write("performance.md")


if __name__ == "__main__":
    main()
