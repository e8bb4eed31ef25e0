"""The verifier, the stored form and the derivatives of programs that are built by hand."""

import json
from dataclasses import replace

import pytest
import torch

from gcomp.algebra.expression import apply
from gcomp.layers.framework.fields import elementwise
from gcomp.lowering.indexed import lower_gather, lower_scatter
from gcomp.program.builder import ProgramBuilder
from gcomp.program.derivative import derive_jvp
from gcomp.program.ir import IndexType, SizeType, TensorType
from gcomp.program.passes import run_passes
from gcomp.program.passes.buffers import assign_buffers
from gcomp.program.printer import print_program
from gcomp.program.storage import compute_program_digest, decode_program, encode_program
from gcomp.program.training import TrainingProgram
from gcomp.program.verifier import InvalidProgramError, verify_program
from gcomp.runtime.index import prepare_index
from gcomp.runtime.ops import define
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import draw_normal

INDEX = torch.tensor([2, 0, 2, 1, 2])
TANH = elementwise("tanh", 3, lambda x: apply("tanh", x))
MULTIPLY = elementwise("multiply", 3, lambda x, y: x * y, 2)


def start_program():
    builder = ProgramBuilder()
    for name in ("edges", "nodes"):
        builder.add_input(name, SizeType(name))
    x, index = (
        builder.add_input("x", TensorType(("nodes", 3))),
        builder.add_input("i", IndexType("edges", "nodes")),
    )
    gathered = builder.apply(lower_gather(3), x, indices=[index])
    messages = builder.apply(MULTIPLY, builder.apply(TANH, gathered), builder.stop_gradient(gathered))
    return builder, builder.add(builder.apply(lower_scatter(3), messages, indices=[index]), x)


def compute_expected(x):
    return x.index_add(0, INDEX, x[INDEX].tanh() * x[INDEX].detach())


def run_program(program, x, *others):
    return define(program)(x, *prepare_index(INDEX, 3, "index"), *others, [5, 3])


@pytest.fixture
def program():
    builder, output = start_program()
    return builder.build("example", [output])


def test_a_program_and_its_derivatives_match_torch(program, backend, device):
    def run(x):
        return define(program)(x, *prepare_index(INDEX.to(device), 3, "index"), [5, 3])

    assert_matches(run, compute_expected, [draw_normal(3, 3)], 1 if backend == "triton" else 3, device)


def test_a_tangent_program_matches_torch():
    (builder, output), x, tangent = start_program(), draw_normal(3, 3), draw_normal(3, 3)
    tangents = {builder.inputs[2]: builder.add_input("tangent", builder.inputs[2].type)}
    derive_jvp(builder, list(builder.nodes), tangents)
    actual = run_program(builder.build("tangent", [tangents[output]]), x, tangent)
    assert_close(actual, torch.func.jvp(compute_expected, (x,), (tangent,))[1])


def test_only_the_arguments_of_nonlinear_kernels_are_saved(program):
    x, index = program.inputs[2:]
    assert set(TrainingProgram(program, {x: 1}).saved) == {index, program.nodes[0].outputs[0]}


def test_the_stored_form_keeps_the_text_and_the_digest(program):
    loaded = decode_program(json.loads(json.dumps(encode_program(program))))
    assert print_program(loaded) == print_program(program)
    assert compute_program_digest(loaded) == compute_program_digest(program)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda nodes: nodes[1:], "used before its definition"),
        (lambda nodes: nodes[:1] + nodes, "defined twice"),
        (lambda nodes: (replace(nodes[0], operation=lower_gather(4)), *nodes[1:]), "expects .'nodes', 4."),
        (lambda nodes: (replace(nodes[0], sizes=nodes[0].sizes[::-1]), *nodes[1:]), "expects .'edges', 3."),
        (lambda nodes: (replace(nodes[0], indices=()), *nodes[1:]), "expects the counts"),
        (
            lambda nodes: (*nodes[:-1], replace(nodes[-1], arguments=nodes[0].outputs * 2)),
            "expects the types",
        ),
    ],
)
def test_the_verifier_names_the_pass_that_broke_a_program(program, damage, message):
    def damage_program(program):
        return replace(program, nodes=damage(program.nodes))

    verify_program(program)
    with pytest.raises(InvalidProgramError, match=f"damage_program.*{message}"):
        run_passes(program, [damage_program])


def test_a_call_is_refused_if_a_wrong_type_would_let_a_kernel_overrun(program):
    first = replace(program.nodes[0], sizes=program.nodes[0].sizes[::-1])
    with pytest.raises(ValueError, match="contradict each other"):
        run_program(replace(program, nodes=(first, *program.nodes[1:])), draw_normal(3, 3))


def test_a_chain_of_kernels_needs_two_buffers():
    builder = ProgramBuilder()
    builder.add_input("rows", SizeType("rows"))
    values = [builder.add_input("x", TensorType(("rows", 3)))]
    for _ in range(6):
        values.append(builder.apply(TANH, values[-1]))
    buffers, shapes = assign_buffers(builder.build("chain", values[-1:]))
    assert shapes == [("rows", 3)] * 2 and [buffers[value] for value in values[1:-1]] == [0, 1, 0, 1, 0]


def test_an_output_and_its_tangent_share_no_memory_with_an_input():
    add, tangent = define(elementwise("add", 3, lambda x, y: x + y, 2)), torch.ones(2, 3)
    with torch.autograd.forward_ad.dual_level():
        add(torch.autograd.forward_ad.make_dual(torch.ones(2, 3), tangent), torch.ones(2, 3), [2]).mul_(2)
    assert torch.equal(tangent, torch.ones(2, 3))
