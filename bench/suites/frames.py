"""The edge-frame examples, and networks on rows under SO2 and O2, beside the same models in plain torch."""

from collections.abc import Callable, Iterator
from itertools import product

import torch

import gcomp
from bench.inputs import EXAMPLES, create_system, list_compile_modes, randn
from bench.measure import Case, Settings, Work
from bench.reference_models import frames
from bench.suites.potentials import create_inference_step, create_training_step

# The spec, its reference model, the channel count and the atom count
_POTENTIALS = [
    ("esen.geq", frames.ESEN, 16, 21),
    ("esen.geq", frames.ESEN, 32, 216),
    ("equiformer.geq", frames.Equiformer, 16, 21),
    ("equiformer.geq", frames.Equiformer, 32, 216),
]
# The field count of each frequency, and the row count
_PLANAR_SHAPES = [(24, 1), (24, 256), (100, 2048)]
_FREQUENCY_COUNT = 3
_PLANAR_SPEC = """
group {group}
feature T = {fields} * (trivial + frequency(1) + frequency(2))
model Layer(x: T) {{ return linear(x) }}
model Network(x: T) {{
    repeat 2 {{ x = x |> linear(gated(T), bias=true) |> gate }}
    return linear(x)
}}
"""


def generate_cases(settings: Settings) -> Iterator[Case]:
    for group, shape, name in product(("SO2", "O2"), _PLANAR_SHAPES, ("Layer", "Network")):
        yield from _generate_planar_cases(settings, group, name, *shape)
    for spec, reference, channels, atom_count in _POTENTIALS:
        system = create_system(atom_count, 5.0, settings)
        constants = {"channels": channels, "cutoff": 5.0}
        ours = gcomp.load(EXAMPLES / spec, **constants).Potential()
        ours, peer = (m.to(settings.device, settings.dtype) for m in (ours, reference(ours, **constants)))
        species = torch.randint(4, (system.count,), device=settings.device)
        for work, step in (
            ("energy and forces", create_inference_step),
            ("training step", create_training_step),
        ):
            sides = step(ours, species, system), {"torch": step(peer, species, system)}
            yield Case(f"{spec}, {work}", f"{channels} channels, {system}", *sides, 1e-3, compare_memory=True)


def _generate_planar_cases(
    settings: Settings, group: str, name: str, fields: int, row_count: int
) -> Iterator[Case]:
    """The peers multiply each frequency apart or, as escnn does, by one expanded matrix."""
    model = getattr(gcomp.loads(_PLANAR_SPEC.format(group=group, fields=fields)), name)()
    weights = list(model.to(settings.device, settings.dtype).parameters())
    x = randn(settings, row_count, model.inputs["x"].width).requires_grad_()
    grad_output, widths = torch.randn_like(x), [fields] * _FREQUENCY_COUNT

    def multiply_by_frequency(x: torch.Tensor) -> torch.Tensor:
        parts = x.split([fields, *[2 * fields] * (_FREQUENCY_COUNT - 1)], 1)
        orders = [part.unflatten(1, (fields, -1)).mT for part in parts]
        for pair in zip(weights[:-1:2], weights[1::2]):
            gated = frames.apply_planar_linear(orders, [sum(widths), *widths[1:]], *pair, group == "SO2")
            orders = frames.apply_gate(gated)
        orders = frames.apply_planar_linear(orders, widths, weights[-1], is_complex=group == "SO2")
        return torch.cat([part.mT.flatten(1) for part in orders], 1)

    functions = list_compile_modes("torch", multiply_by_frequency, settings)
    leaves = dict.fromkeys(functions, weights)
    if name == "Layer":
        dense = torch.nn.Linear(x.shape[1], x.shape[1], bias=False).to(x)
        dense.weight.data.copy_(model(torch.eye(x.shape[1]).to(x)).T)
        functions["dense"], leaves["dense"] = dense, [dense.weight]

    def run_forward(function: Callable, leaves: list[torch.Tensor]) -> Work:
        return torch.no_grad()(lambda: [function(x)])

    def run_backward(function: Callable, leaves: list[torch.Tensor]) -> Work:
        return lambda: torch.autograd.grad(function(x), [x, *leaves], grad_output)[:1]

    for kind, step in (("forward", run_forward), ("with backward", run_backward)):
        peers = {peer: step(function, leaves[peer]) for peer, function in functions.items()}
        shape = f"{x.shape[1]} channels, {row_count} rows"
        yield Case(f"{group} {name.lower()}, {kind}", shape, step(model, weights), peers)
