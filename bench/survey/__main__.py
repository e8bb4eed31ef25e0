"""Times every layer, example and module beside its peer, on shapes that a seed draws."""

import argparse
import re
import secrets
import shlex
from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from typer.testing import CliRunner

from bench import report
from bench.measure import Ceilings, Result, Settings, TimeBudget, measure_case, measure_ceilings
from bench.process import restart_with_allocator_settings
from bench.survey.cases import MAKERS, create_case, draw_subject
from bench.survey.subjects import TINY, Maker, Subject
from bench.tables import Table, format_three_digits
from gcomp.cli.main import app

_CPU = torch.device("cpu")
_BUDGET = TimeBudget(sample=0.012, rounds=0.3)


class _Setting(NamedTuple):
    trains: bool
    dtype: torch.dtype = torch.float32
    threads: int = 1
    is_tiny: bool = False


_SETTINGS = {
    "Inference": _Setting(False),
    "Training": _Setting(True),
    "Training, 2 threads": _Setting(True, threads=2),
    "Inference, float64, 2 threads": _Setting(False, torch.float64, 2),
    "Training, float64": _Setting(True, torch.float64),
    "Tiny inference": _Setting(False, is_tiny=True),
    "Tiny training": _Setting(True, is_tiny=True),
}
# These columns also show their fraction of the roofline.
_MAIN = ("Inference", "Training")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="by default a fresh one")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    parser.add_argument("--settings", default="", metavar="REGEX", help="columns whose title matches")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/")
    return parser.parse_args()


def _format_ratio(ratio: float) -> str:
    text = f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1.5 else f"{ratio:.2f}"
    return f"**{text}**" if ratio < 0.95 else text


def _format_size(subject: Subject) -> str:
    """Format the batch and grid dimensions of the largest argument."""
    largest = max((x for x in subject.arguments(subject.size) if torch.is_tensor(x)), key=len)
    return "x".join(map(str, [len(largest), *largest.shape[2:]]))


def _run_bench_command(subject: Subject) -> float:
    """Return the inference time that `gcomp bench` reports."""
    sizes = [f"--{name}={value}" for name, value in subject.size._asdict().items()]
    torch.set_num_threads(1)
    run = CliRunner().invoke(
        app, ["bench", *subject.command, *sizes, "--seconds=0.05"], catch_exceptions=False
    )
    name = type(subject.ours).__name__
    return float(re.search(rf"^{name}\(.*\n +inference +([\d.]+) ms", run.stdout, re.M)[1]) / 1e3


def _measure_row(
    name: str, make: Maker, seed: int, settings: Mapping[str, _Setting], ceilings: Mapping[int, Ceilings]
) -> list[str]:
    get_subject = cache(partial(draw_subject, name, make, seed))
    first, results = get_subject(torch.float32), dict[str, Result]()
    for title, (trains, dtype, threads, is_tiny) in settings.items():
        subject = get_subject(dtype)
        if trains or subject.has_inference:
            case = create_case(subject, TINY if is_tiny else subject.size, dtype, trains)
            flops, traffic = ceilings[threads]
            (results[title],) = measure_case(
                case, _CPU, {threads: Ceilings(flops * 4 / dtype.itemsize, traffic)}, _BUDGET
            )
    cells = {
        title: _format_ratio(result.ratio) + f" ({result.roofline_fraction:.0%})" * (title in _MAIN)
        for title, result in results.items()
    }
    time = command = ""
    if inference := results.get("Inference"):
        time = format_three_digits(inference.seconds * 1e3)
        command = _format_ratio(inference.peer_seconds / _run_bench_command(first)) if first.command else ""
    return [
        f"`{name}`",
        first.shape,
        _format_size(first),
        time,
        *(cells.get(title, "") for title in settings),
        command,
    ]


def main() -> None:
    options = _parse_arguments()
    restart_with_allocator_settings()
    settings = {title: setting for title, setting in _SETTINGS.items() if re.search(options.settings, title)}
    ceilings = {
        threads: measure_ceilings(Settings(_CPU, torch.float32, False), threads) for threads in (1, 2)
    }
    flags = ["--seed", str(options.seed), *["--only", options.only] * bool(options.only)]
    machine = f"{report.describe_machine(_CPU)}. {report.describe_ceilings(ceilings)}"
    caption = f"`python -m bench.survey {shlex.join(flags)}`. {machine}"
    table = Table("survey", caption, ["Subject", "Shape", "Size", "ms", *settings, "`gcomp bench`"])
    for name, make in MAKERS.items():
        if re.search(options.only, name):
            table.add(_measure_row(name, make, options.seed, settings, ceilings))
    if options.write:
        table.write("survey.md", is_partial=bool(options.only))


if __name__ == "__main__":
    main()
