"""Writes the header, and links the library."""

import copy
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jinja2
import torch

from gcomp.export.native.function import C_TYPES
from gcomp.export.native.interface import create_interface
from gcomp.export.native.kernels import TARGETS, compile_kernel, find_host_target
from gcomp.export.native.tracing import trace_interface
from gcomp.export.native.translation import Translation
from gcomp.support.files import write_atomically

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
)


def to_native(
    model: torch.nn.Module,
    output_directory: str | os.PathLike[str],
    *,
    name: str = "model",
    target: str | None = None,
    compiler: str | None = None,
) -> None:
    """Write `lib<name>.so` and `<name>.h`, which compute what `model.eval()` does.

    `target` is `aarch64` or a level from `x86-64` to `x86-64-v4`, by default this machine's. `compiler` is
    the command of a C compiler for it, by default `$CC` or `cc`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected an instance of a model, got {model!r}")
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name should be a C identifier, got {name!r}")
    if (target := target or find_host_target()) not in TARGETS:
        raise ValueError(f"target should be one of {', '.join(TARGETS)}; got {target!r}")
    command = shlex.split(compiler or os.environ.get("CC") or "cc")
    if not (command and shutil.which(command[0])):
        raise FileNotFoundError(f"to_native needs a C compiler to link, and finds no {shlex.join(command)}")
    machine = subprocess.run([*command, "-dumpmachine"], capture_output=True, text=True).stdout.strip()
    if not (machine.startswith(architecture := TARGETS[target].architecture) and "linux" in machine):
        raise ValueError(
            f"{command[0]} compiles for {machine}, and target={target!r} needs {architecture} Linux; "
            f"pass compiler='{architecture}-linux-gnu-gcc'"
        )
    interface = create_interface(copy.deepcopy(model).to("cpu").eval().requires_grad_(False))
    function = Translation(trace_interface(interface), interface)
    context = {"name": name, "interface": interface, "function": function, "types": C_TYPES, "target": target}
    header = _TEMPLATES.get_template("header.jinja").render(context)
    files = {
        f"{name}.h": header.encode(),
        "library.c": _TEMPLATES.get_template("library.jinja")
        .render(context, feature=TARGETS[target].feature)
        .encode(),
        "constants.bin": bytes(function.constants),
        "exports.map": f"{{ global: {name}_compute; {name}_count_outputs; local: *; }};".encode(),
    }
    for kernel, symbol in function.kernels.items():
        files[f"{symbol}.o"] = compile_kernel(*kernel, symbol, target)
    options = ["-O3", "-fPIC", "-shared", "-fopenmp", "-fno-math-errno", "-ffp-contract=off", "-s"]
    options += ["-Wl,--version-script=exports.map,--no-undefined", f"-Wl,-soname,lib{name}.so"]
    sources = [file for file in files if file.endswith((".c", ".o"))]
    with tempfile.TemporaryDirectory() as directory:
        for file, content in files.items():
            Path(directory, file).write_bytes(content)
        arguments = [
            shutil.which(command[0]) or "",
            *command[1:],
            *options,
            *sources,
            "-lm",
            "-o",
            "library.so",
        ]
        if (process := subprocess.run(arguments, cwd=directory, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{command[0]} could not link the library:\n{process.stderr[-2000:]}")
        library = Path(directory, "library.so").read_bytes()
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    write_atomically(Path(output_directory, f"lib{name}.so"), library)
    write_atomically(Path(output_directory, f"{name}.h"), header.encode())
