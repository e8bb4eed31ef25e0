"""Runs suites of CPU benchmarks and prints a table for each."""

import argparse
import pkgutil
import re
import shlex
from importlib import import_module
from pathlib import Path

from bench.process import restart_with_allocator_settings

_SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", default=_SUITES, help=f"any of {', '.join(_SUITES)}")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose 'work, shape' matches")
    parser.add_argument("--eager", action="store_true", help="do not also try the peers under torch.compile")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/")
    return parser.parse_args()


def _format_command(suite: str, options: argparse.Namespace) -> str:
    flags = ["--eager"] * options.eager + ["--only", options.only] * bool(options.only)
    return shlex.join(["python", "-m", "bench", suite, *flags])


def main() -> None:
    options = _parse_arguments()
    restart_with_allocator_settings()

    import torch

    from bench import report
    from bench.measure import Settings, measure_case, measure_ceilings
    from bench.tables import Table

    settings = Settings(torch.device("cpu"), getattr(torch, options.dtype), not options.eager)

    ceilings = {threads: measure_ceilings(settings, threads) for threads in options.threads}
    machine = (
        f"{report.describe_machine(settings.device)}; {options.dtype}. {report.describe_ceilings(ceilings)}"
    )
    for suite in options.suites:
        torch.manual_seed(0)
        caption = f"`{_format_command(suite, options)}`. {machine}"
        table = Table(suite, caption, report.list_columns(options.threads), key_count=2)
        for case in import_module(f"bench.suites.{suite}").generate_cases(settings):
            if re.search(options.only, f"{case.work}, {case.shape}"):
                torch.compiler.reset()  # it falls back to eager mode after a few shapes
                table.add(report.format_cells(case, measure_case(case, settings.device, ceilings)))
        if options.write:
            table.write("performance.md", is_partial=bool(options.only))


if __name__ == "__main__":
    main()
