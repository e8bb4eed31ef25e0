from typer import Exit, echo

from gcomp import compiler
from gcomp.cli.options import Device, Settings, Side, SpecPath, check_spec_file


def run_command(spec: SpecPath, settings: Settings = None, device: Device = None, side: Side = 8) -> None:
    """Measure equivariance, and compare the kernels with the reference. Exits 1 if either fails."""
    checked, has_failed = check_spec_file(spec, settings), False
    from gcomp.cli.samples import report_sample_errors, use_device
    from gcomp.cli.verification import verify_model

    package = compiler.import_spec_package(checked)
    with use_device(device) as device_name:
        for model in checked.models:
            echo(f"{model.name} on {device_name}. Errors are relative to the largest entry.")
            with report_sample_errors(model.name):
                for result in verify_model(model, getattr(package, model.name)(), side):
                    echo(str(result))
                    has_failed |= result.has_failed
    raise Exit(int(has_failed))
