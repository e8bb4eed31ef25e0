from typing import Annotated

from typer import Option, echo

from gcomp import compiler
from gcomp.cli.options import Device, Dtype, Settings, Side, SpecPath, check_spec_file


def run_command(
    spec: SpecPath,
    settings: Settings = None,
    device: Device = None,
    dtype: Dtype = "float32",
    batch: Annotated[int, Option(min=1, help="Grids, rows or graphs.")] = 32,
    side: Side = 32,
    nodes: Annotated[int, Option(min=1)] = 200,
    edges: Annotated[int, Option(min=1)] = 8000,
    seconds: Annotated[float, Option(min=0, help="How long to repeat each kind of call.")] = 1.0,
) -> None:
    """Time inference and training on random inputs."""
    package = compiler.import_spec_package(check_spec_file(spec, settings))
    import torch

    from gcomp.cli import samples, timing
    from gcomp.runtime.samples import SampleSizes, draw_sample_inputs

    sizes, torch_dtype = SampleSizes(batch, side, nodes, edges), getattr(torch, dtype)
    for name in package.__all__:
        with samples.use_device(device) as device_name:
            model = getattr(package, name)().to(torch_dtype)
            arguments = draw_sample_inputs(model, sizes, torch_dtype)
        echo(f"{name}({timing.describe_arguments(model, arguments)}) in {dtype} on {device_name}")
        # Outside `use_device`, since a default device slows every torch call.
        with samples.report_sample_errors(name):
            for line in timing.time_model(model, arguments, seconds):
                echo(line)
