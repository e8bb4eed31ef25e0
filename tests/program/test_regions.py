"""Messages in edge frames run on a tile or a chunk of edges at a time, and are saved or recomputed."""

import pytest
import torch

from gcomp.algebra.derivative import derive_vjp
from gcomp.program.cost import estimate_row_flops
from gcomp.program.ir import ProgramCall, TensorType, Value
from gcomp.program.passes import lower_for_execution
from gcomp.program.passes.partition import partition_graph
from gcomp.program.passes.regions import outline_message_regions
from gcomp.program.regions import get_row_width
from gcomp.program.training import TrainingProgram
from gcomp.program.verifier import verify_program
from gcomp.runtime import regions
from tests.gpu.chip import assert_fits
from tests.oracles.compare import assert_close
from tests.specs import build_program, create_model, draw_normal, format_spec, load_package, load_unfused

HIDDEN, GATED = "34 * (0e + 1o + 2e)", "17 * (0e + 1o + 2e)"
PARAMETERS = f"x: nodes of {HIDDEN}, r: edges of 1o, g: graph"


def format_layer(x):
    pair = f"to_edge_frame(concat(sender({x}, g), receiver({x}, g)), r, mmax=2)"
    message = (
        f"gate(linear({pair}, gated(edge_type({GATED}, 2)))) * linear(mlp(bessel(norm(r), 3, 9.0), 5), 0e)"
    )
    return f"aggregate(from_edge_frame(linear({message}, edge_type({HIDDEN}, 2)), r, {HIDDEN}), g)"


RESULT = format_layer("x")
# Under SO3 the products are complex.
SO3_PARAMETERS, SO3_RESULT = PARAMETERS.replace("1o", "1e"), RESULT.replace("1o", "1e")
SO3_SPEC = format_spec("SO3", SO3_PARAMETERS, SO3_RESULT)


def draw_structure(edge_count, node_count=7):
    """The last node has no edge."""
    graph = torch.randint(node_count - 1, (2, edge_count))
    return draw_normal(node_count, 306), draw_normal(edge_count, 3), graph


def compute_results(model, x, r, graph, order):
    """Return the output and the gradients of a loss on it or, with `order` 2, on the forces."""
    tensors = [x.detach().requires_grad_(), r.detach().requires_grad_(), *model.parameters()]
    y = model(*tensors[:2], graph)
    loss = y.sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, tensors[1], create_graph=True)[0].square().sum()
    return y, *torch.autograd.grad(loss, tensors)


def assert_matches_reference(monkeypatch, edge_count, order, device="cpu", spec=SO3_SPEC):
    model, oracle = load_package(spec).M().double(), load_unfused(spec)().double()
    oracle.load_state_dict(model.state_dict())
    arguments = draw_structure(edge_count)
    actual = compute_results(model.to(device), *(x.to(device) for x in arguments), order)
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    for number, pair in enumerate(zip(actual, compute_results(oracle, *arguments, order), strict=True)):
        assert_close(*pair, f"result {number}")


def test_two_layers_and_their_gradients_store_nothing_wider_than_the_edge_vectors():
    fused = build_program(format_spec("O3", PARAMETERS, format_layer(RESULT)))
    forward = next(node.program for node in partition_graph(fused).nodes if isinstance(node, ProgramCall))
    inputs = [x for x in forward.inputs if isinstance(x.type, TensorType)]
    training, (y,) = TrainingProgram(forward, dict.fromkeys(inputs, 1), True), forward.outputs
    for program in (training.forward, training.derive_backward(inputs, {y: Value("dy", y.type)})[0]):
        verify_program(program := outline_message_regions(lower_for_execution(program)))
        assert sum(isinstance(node, ProgramCall) for node in program.nodes) == 2
        assert max(get_row_width(x, "edges") for x in program.producers) <= 3


def test_attention_computes_the_rotated_pair_again_after_its_softmax(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    pair = "to_edge_frame(concat(sender(x, g), receiver(x, g)), r, mmax=2)"
    value = f"from_edge_frame(linear({pair}, edge_type({HIDDEN}, 2)), r, {HIDDEN})"
    spec = format_spec("O3", PARAMETERS, f"aggregate({value} * softmax(linear({pair}, 0e), g), g)")
    program = outline_message_regions(build_program(spec))
    assert max(get_row_width(x, "edges") for x in program.producers) == 3
    assert_matches_reference(monkeypatch, 9, 1, spec=spec)


def test_a_point_convolution_is_no_region():
    result = "point_conv(x, harmonics(r, 2), mlp(bessel(norm(r), 8, 5.0), 300, 300), g)"
    program = build_program(format_spec("O3", PARAMETERS, result))
    assert outline_message_regions(program) is program


def test_a_complex_product_takes_three_real_ones():
    flops = [estimate_row_flops(node.operation, 0) for node in build_program(SO3_SPEC).kernels]
    # Order 1 is 136 x 34, and order 2, with 68 x 17, is too small. Order 0 has 51 gates more.
    assert max(flops) == 2 * (204 * (51 + 51) + 3 * 136 * 34 + 4 * 68 * 17)


@pytest.mark.parametrize(("limit", "thread_count"), [(2**30, 1), (0, 3)], ids=["saved", "recomputed"])
def test_tiles_keep_values_and_gradients(monkeypatch, limit, thread_count):
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", str(limit))
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert_matches_reference(monkeypatch, 331, 1)
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.slow
def test_tiles_keep_second_derivatives(monkeypatch):
    assert_matches_reference(monkeypatch, 101, 2)


@pytest.mark.parametrize("limit", [2**30, 0])
def test_chunks_keep_second_derivatives_of_two_layers(monkeypatch, limit):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", str(limit))
    assert_matches_reference(
        monkeypatch, 37, 2, spec=format_spec("SO3", SO3_PARAMETERS, format_layer(RESULT).replace("1o", "1e"))
    )


@pytest.mark.slow
def test_triton_runs_chunks(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", "0")
    monkeypatch.setattr(regions, "_MIN_CHUNK_ROW_COUNT", 3)
    assert_matches_reference(monkeypatch, 5, 1, "cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.slow
def test_the_kernels_of_a_region_compile_for_a_gpu():
    pytest.importorskip("triton")
    for op in (node.operation for node in build_program(SO3_SPEC).kernels):
        if any(word in op.name for word in ("edge", "sum_")):
            assert_fits(op)
            assert_fits(derive_vjp(op, tuple(range(len(op.inputs))), (0,))[0].operation)


def test_messages_are_saved_only_within_the_bound(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    model, arguments = create_model("SO3", SO3_PARAMETERS, SO3_RESULT), draw_structure(50)

    def list_saved_widths(limit):
        monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", str(limit))
        y = model(arguments[0], arguments[1].requires_grad_(), arguments[2])
        return sorted(x.shape[1] for x in y.grad_fn.saved_tensors if x.shape[:-1] == (50,))

    # Only the first linear map is deep enough: its result is the gated message.
    message_bytes = 50 * (153 + 51) * 8
    assert list_saved_widths(message_bytes) == [3, 153 + 51]
    assert list_saved_widths(message_bytes - 1) == [3]


@pytest.mark.slow
def test_one_compiled_graph_serves_sizes_on_both_sides_of_the_bound(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", str(20 * (153 + 51) * 8))
    model = create_model("SO3", SO3_PARAMETERS, SO3_RESULT)
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    for edge_count, stance in ((40, "default"), (10, "fail_on_recompile")):
        arguments = draw_structure(edge_count)
        with torch.compiler.set_stance(stance):
            actual = compute_results(compiled, *arguments, 1)
        for pair in zip(actual, compute_results(model, *arguments, 1)):
            assert_close(*pair)


def test_a_graph_without_edges(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    results = compute_results(create_model("SO3", SO3_PARAMETERS, SO3_RESULT), *draw_structure(0), 1)
    assert results[0].shape == (7, 306) and not any(x.any() for x in results)
