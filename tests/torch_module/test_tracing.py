"""Every layer under torch.compile, make_fx and torch.export."""

import copy
import io
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES
from tests.stored.fixtures import (
    SPECS,
    build_model,
    compute_loss,
    draw_arguments,
    flatten_all,
    is_real,
    map_floating,
    run_with_gradients,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# No two are equal, or torch would take them for one size.
FIRST = {"rows": 11, "nodes": 13, "edges": 37, "side": 6}
SECOND = {"rows": 5, "nodes": 9, "edges": 14, "side": 10}


def list_spec_params(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SPECS]


def assert_compiles(name, backend, sizes):
    """Returns the number of graphs after each call."""
    eager = build_model(name).train(name not in ("finite", "vision"))  # compiled dropout differs
    reference_model, counter, graphs = copy.deepcopy(eager), CompileCounterWithBackend(backend), []
    compiled = torch.compile(reference_model, fullgraph=True, dynamic=True, backend=counter)
    for size in sizes:
        values = draw_arguments(eager, **size)
        actual = run_with_gradients(compiled, reference_model.parameters(), values)
        for pair in zip(actual, run_with_gradients(eager, eager.parameters(), values)):
            assert_close(*pair, str(size))
        graphs.append(counter.frame_count)
    assert_close(flatten_all(reference_model.state_dict()), flatten_all(eager.state_dict()))
    return graphs


@pytest.mark.parametrize("name", list_spec_params("sets"))
def test_one_compiled_graph_serves_all_sizes(name):
    before, after = assert_compiles(name, "aot_eager", [FIRST, SECOND])
    assert before == after


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_takes_37_1_and_0_edges(backend):
    assert_compiles("tables", backend, [FIRST | {"edges": edges} for edges in (37, 1, 0)])


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_inductor_matches_eager_mode(name):
    assert_compiles(name, "inductor", [FIRST, SECOND])


@pytest.mark.parametrize("name", list_spec_params("points"))
def test_a_symbolic_trace_of_training_on_forces_serves_other_sizes(name):
    model = build_model(name)
    state, trained = model.state_dict(), [name for name, _ in model.named_parameters()]
    layout = pytree.tree_structure(draw_arguments(model))

    def step(state, leaves):
        state = state | {name: state[name].detach().requires_grad_() for name in trained}
        values = map_floating(lambda x: x.detach().requires_grad_(), pytree.tree_unflatten(leaves, layout))
        energy = compute_loss(torch.func.functional_call(model, state, values))
        forces = flatten_all(torch.autograd.grad(energy, list(filter(is_real, values)), create_graph=True))
        return forces, flatten_all(
            torch.autograd.grad(forces.square().sum(), [state[name] for name in trained])
        )

    first, second = (pytree.tree_leaves(draw_arguments(model, **sizes)) for sizes in (FIRST, SECOND))
    # Else a size that happens to equal a weight's is fixed with it.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        traced = make_fx(step, tracing_mode="symbolic")(dict(state), first)
    for pair in zip(traced(dict(state), second), step(dict(state), second)):
        assert_close(*pair)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", list_spec_params("convolutions", "attention"))
def test_an_exported_model_is_saved_and_loaded_and_serves_other_sizes(name, strict):
    model, file = build_model(name), io.BytesIO()
    first, second = (draw_arguments(model, **sizes | {"side": 4}) for sizes in (FIRST, SECOND))
    shapes = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(first):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, first, dynamic_shapes=shapes, strict=strict), file)
    restored = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(flatten_all(restored(*second)), flatten_all(model(*second)))


@pytest.mark.slow
def test_the_manuals_compiled_forces_have_the_gradients_of_eager_mode(monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    page, scope = (EXAMPLES.parent / "docs" / "pytorch.md").read_text("utf-8"), {}
    exec(re.search("```python\n(.*?)```", page, re.S)[1], scope)
    weights = scope["weights"]
    expected = torch.autograd.grad(
        scope["forces"](weights, *scope["batch"]).square().sum(), [*weights.values()]
    )
    assert_close(flatten_all([weight.grad for weight in weights.values()]), flatten_all(expected))
