"""The device on which a command runs a model on sample inputs, and the errors of that run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gcomp.support.diagnostics import SpecError, format_count


@contextmanager
def use_device(name: str | None) -> Iterator[str]:
    """Seed torch and make the device `name` the default. Yields its description."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", *(f"cuda{n}" for i in range(torch.cuda.device_count()) for n in ("", f":{i}"))):
        raise SpecError("--device", f"there is no device `{name}` here", "write cpu or, with a GPU, cuda")
    torch.manual_seed(0)
    threads = format_count(torch.get_num_threads(), "thread")
    with torch.device(name):
        yield f"the CPU ({threads})" if name == "cpu" else torch.cuda.get_device_name(name)


@contextmanager
def report_sample_errors(model_name: str) -> Iterator[None]:
    """Convert the model's rejection of its sample inputs into a `SpecError`."""
    try:
        yield
    except ValueError as error:
        fix = "try another `--side`, or declare the size of each grid, as in `grid[32, 32]`"
        raise SpecError(model_name, f"cannot run it on the sample inputs: {error}", fix) from None
