"""What a job consists of."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from bench.measure import Work


class Check(NamedTuple):
    """A comparison with an oracle on a small input. `tolerance` is relative to the norm of each result."""

    name: str
    run: Work
    run_oracle: Work
    tolerance: float = 1e-4


class Workload(NamedTuple):
    """A call to time. Equal names are compared across libraries; `variant` names a library's setting."""

    name: str
    shape: str
    run: Work
    variant: str = ""


def concatenate_results(work: Work) -> Work:
    """For gradients of many parameters, some of which are too small for a relative error."""
    return lambda: [torch.cat([result.flatten() for result in work()])]


def capture_cuda_graph(work: Work) -> Work:
    """Captures `work` at the first call, and replays it at every call."""

    @cache
    def capture() -> tuple[torch.cuda.CUDAGraph, Sequence[torch.Tensor]]:
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [result.detach() for result in work()]
        return graph, results

    def replay() -> Sequence[torch.Tensor]:
        graph, results = capture()
        graph.replay()
        return results

    return replay
