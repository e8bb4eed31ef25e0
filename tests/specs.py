"""Builds specs that tests give as text, and measures their equivariance."""

import tempfile
from pathlib import Path

import torch

import gcomp
from gcomp import compiler
from gcomp.checker.spec import check_spec
from gcomp.program.passes import lower_for_inference, run_passes
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.specialization import resolve_flags
from gcomp.program.passes.tabulation import tabulate_radial_networks
from gcomp.runtime.driver import Driver
from gcomp.runtime.ops import define
from gcomp.runtime.python_function import compile_function
from gcomp.support.diagnostics import Source
from gcomp.syntax.parser import parse_spec
from tests.oracles.compare import assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"


def check_model(text, **constants):
    source = Source("spec.geq", text)
    return check_spec(source, parse_spec(source), constants)


def build_program(text):
    """As it runs in inference."""
    return lower_for_inference(compiler.build_programs(check_model(text))[0])


def list_operations(text):
    return [node.operation for node in build_program(text).kernels]


def load_package(text, **constants):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "spec.geq")
        path.write_text(text, encoding="utf-8")
        return gcomp.load(path, **constants)


def format_spec(group, parameters, result):
    return f"group {group}\nmodel M({parameters}) {{\n    return {result}\n}}\n"


def create_model(group, parameters, result):
    """In float64, with no weight left at a special value."""
    return randomize_weights(load_package(format_spec(group, parameters, result)).M().double())


@torch.no_grad()
def randomize_weights(module):
    for weight in module.parameters():
        if (weight == weight.flatten()[0]).all():
            weight.add_(0.3 * torch.randn_like(weight))
    return module


def draw_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def list_elements(group):
    """A rotation, and for O2 and O3 a reflection."""
    size = int(group[-1])
    rotation = torch.linalg.matrix_exp((skew := draw_normal(size, size)) - skew.T)
    return [rotation, -rotation if size == 3 else rotation.flip(0)] if group[0] == "O" else [rotation]


def assert_equivariant(module, *arguments, under=None):
    (port,) = module.outputs
    result = module(*arguments)
    assert result.abs().max() > 0
    if under is None:
        under = port.elements if port.generators else list_elements(port.group)
    for element in under:
        moved = [p.act(element, argument) for p, argument in zip(module.inputs.values(), arguments)]
        assert_close(module(*moved), port.act(element, result), f"under {element}")


def load_unfused(text, name="M"):
    """Return a model class that runs each operation of the spec apart, as an autograd node of its own."""
    model_class = getattr(load_package(f"{text}\n# unfused"), name)

    def compile_body(body, flags):
        body = eliminate_dead_code(resolve_flags(body, flags))
        return compile_function(body, lambda node: define(node.operation).run)

    # A table is part of a spec's meaning.
    program = next(model for model in check_model(text).models if model.name == name).build_program()
    model_class._driver = Driver(run_passes(program, [tabulate_radial_networks, eliminate_dead_code]))
    model_class._driver._compile_body = compile_body
    return model_class
