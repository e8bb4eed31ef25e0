"""Times a model on this device, for `gcomp bench`."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gcomp.runtime.graph import Graph
from gcomp.runtime.model import Model
from gcomp.runtime.samples import get_domain, select_differentiated_inputs
from gcomp.support.torch_internals import pytree

_MIN_CALLS = 3


def describe_arguments(model: Model, arguments: Sequence[Any]) -> str:
    def describe(x: Any) -> object:
        return f"{x.num_nodes:,} nodes and {x.num_edges:,} edges" if isinstance(x, Graph) else list(x.shape)

    return ", ".join(f"{name}: {describe(x)}" for name, x in zip(model.inputs, arguments))


def time_model(model: Model, arguments: Sequence[Any], seconds: float) -> Iterator[str]:
    """Yield timings of inference and a training step and, given edge features, of both with forces."""
    weights = list(model.parameters())

    def compute_results() -> list[torch.Tensor]:
        return pytree.tree_leaves(model(*arguments))

    def compute_forces(create_graph: bool) -> list[torch.Tensor]:
        results = compute_results()
        sums = [result.sum() for result in results if result.requires_grad]
        forces = torch.autograd.grad(sums, vectors, create_graph=create_graph, materialize_grads=True)
        return [*results, *forces]

    def backpropagate(results: Sequence[torch.Tensor]) -> None:
        losses = [x.square().sum() for x in results if x.requires_grad]
        torch.autograd.grad(losses, weights, allow_unused=True)

    model.eval()
    yield _time_call("inference", torch.no_grad()(compute_results), seconds)
    if not weights:
        return
    model.train()
    yield _time_call("training step", lambda: backpropagate(compute_results()), seconds)
    if any(get_domain(port) == "edges" and hasattr(port, "width") for port in model.inputs.values()):
        vectors = [x.requires_grad_() for x in select_differentiated_inputs(model, arguments)]
        yield _time_call("training step on forces", lambda: backpropagate(compute_forces(True)), seconds)
        model.eval()
        yield _time_call("inference with forces", lambda: compute_forces(False), seconds)


def _time_call(label: str, call: Callable[[], object], seconds: float) -> str:
    """The first call is reported separately, since it compiles whatever the cache lacks."""

    def time_once() -> float:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first, durations = time_once(), [time_once()]
    deadline = time.perf_counter() + seconds
    while len(durations) < _MIN_CALLS or time.perf_counter() < deadline:
        durations.append(time_once())
    median, best, worst = (1e3 * reduce(durations) for reduce in (statistics.median, min, max))
    spread = f"{best:.3g} to {worst:.3g} in {len(durations):,} calls"
    return f"  {label:24} {median:10.3f} ms  ({spread}; first call {first:.2f} s)"
