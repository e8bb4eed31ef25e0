"""One row of the survey: two modules that compute the same, and their arguments at any size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from e3nn import o3
from torch import nn

import gcomp
from gcomp.runtime.samples import SampleSizes, draw_sample_inputs

TINY = SampleSizes(batch=2, side=8, nodes=20, edges=200)


class Draw(Random):
    """Draws realistic shapes: half of the widths are multiples of 8."""

    def width(self, low: int, high: int) -> int:
        width = self.randint(low, high)
        return max(8, round(width / 8) * 8) if low >= 8 and self.random() < 0.5 else width

    def irreps(self, max_channels: int = 64, channels: int = 0) -> o3.Irreps:
        """One summand of each degree up to 1, 2 or 3, with the parity of the harmonics."""
        degrees = range(self.randint(2, 4))
        widths = [channels or self.width(8, max(8, max_channels // (1 + n // 2))) for n in degrees]
        return o3.Irreps([(width, (n, (-1) ** n)) for n, width in zip(degrees, widths)])

    def size(self) -> SampleSizes:
        nodes = self.randint(200, 400)
        return SampleSizes(self.randint(4, 12), self.randint(24, 48), nodes, nodes * self.randint(20, 40))


@dataclass
class Subject:
    shape: str
    ours: nn.Module
    peer: nn.Module
    arguments: Callable[[SampleSizes], list[Any]]
    size: SampleSizes
    # A whole model needs no gradients of its inputs.
    is_model: bool = False
    has_inference: bool = True
    # The spec and the options that give `gcomp bench` the same model
    command: Sequence[str] = ()


Maker = Callable[[Draw], Subject]


class Function(nn.Module):
    """A peer that takes the arguments, and then weights in the shapes of those of `model`."""

    def __init__(self, function: Callable[..., torch.Tensor], model: nn.Module) -> None:
        super().__init__()
        self.function, self.weights = function, [nn.Parameter(w.detach().clone()) for w in model.parameters()]
        self.registered = nn.ParameterList(self.weights)

    def forward(self, *arguments: Any) -> torch.Tensor:
        return self.function(*arguments, *self.weights)


class OnEdgeIndex(nn.Module):
    """A peer whose last argument is an edge index, where gcomp's is a graph."""

    def __init__(self, reference: nn.Module, takes_batch: bool = False) -> None:
        super().__init__()
        self.reference, self.takes_batch = reference, takes_batch

    def forward(self, *arguments: Any) -> torch.Tensor:
        *features, graph = arguments
        batch = (graph.batch.index, graph.num_graphs) if self.takes_batch else ()
        return self.reference(*features, (graph.senders.index, graph.receivers.index), *batch)


def create_sampler(model: nn.Module) -> Callable[[SampleSizes], list[Any]]:
    return lambda size: draw_sample_inputs(model, size, torch.get_default_dtype())


def create_layer_subject(
    draw: Draw, group: str, ports: str, call: str, peer: Callable, **options: Any
) -> Subject:
    """A model of one layer, through `gcomp.load`."""
    ours = gcomp.loads(f"group {group}\nmodel Layer({ports}) {{ return {call} }}").Layer()
    reference = peer if isinstance(peer, nn.Module) else Function(peer, ours)
    port = next(iter(ours.inputs.values())).text.split(" of ")[-1]
    shape = f"`{call}` of `{port}`" + ("" if group == "O3" else f", {group}")
    return Subject(
        shape.replace(" * ", "*").replace(" + ", "+"),
        ours,
        reference,
        create_sampler(ours),
        draw.size(),
        **options,
    )
