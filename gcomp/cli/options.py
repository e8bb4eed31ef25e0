"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from gcomp import compiler
from gcomp.checker.spec import Spec

SpecPath = Annotated[Path, Argument(metavar="SPEC", help="A .geq file.", readable=False)]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override a constant. May be repeated.")
]
Dtype = Annotated[Literal["float32", "float64", "bfloat16", "float16"], Option(help="The kernels' dtype.")]
Tf32 = Annotated[bool, Option("--tf32", help="For runs that set matmul.fp32_precision to tf32.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default, the GPU if there is one.")]
Side = Annotated[int, Option(min=1, help="The minimum side of a grid whose size is not declared.")]


def check_spec_file(path: Path, settings: list[str] | None) -> Spec:
    """Check the spec at `path` with the `--set` overrides, and print its warnings."""
    spec = compiler.check(path, compiler.read_settings(settings or (), str(path)))
    for warning in spec.warnings:
        echo(str(warning), err=True)
    return spec
