"""What the adapters of escnn's modules share: the checks of a call, and the self-check."""

from collections.abc import Callable
from typing import Any

import torch
from escnn.nn import GeometricTensor

from gcomp.interop.adapter import Adapter, Random
from gcomp.interop.adapters.escnn import packing
from gcomp.interop.operands import Operand
from gcomp.support.torch_internals import get_buffers


class FieldAdapter(Adapter):
    # The host rounds its constants to float32.
    tolerance = 1e-5
    # Whether the kernels save more than packing an input costs
    packs_input = False
    # Whether the host has one set of weights for all fields of a size, and not of a representation
    groups_by_size = False

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.source, self.target = (
            packing.FieldLayout(type, self.groups_by_size) for type in (module.in_type, module.out_type)
        )
        self.rank = module.in_type.gspace.dimensionality

    def list_operands(self, input: Any) -> list[Operand]:
        if not isinstance(input, GeometricTensor):
            return [Operand("input", None, ())]
        sides = () if packing.get_layout(input) else tuple(f"side {axis}" for axis in range(self.rank))
        return [Operand("input", packing.get_data(input), ("batch", self.source.width, *sides))]

    def find_fallback_reason(self, input: Any) -> str | None:
        if input.type != self.module.in_type or input.coords is not None:
            return "input had another field type, or coordinates"
        is_accepted = self.packs_input or packing.get_layout(input)
        return None if is_accepted else "input had the host's layout"

    def __call__(self, input: Any) -> Any:
        rows = self.compute_rows(packing.read_rows(input, self.source))
        return packing.wrap_rows(rows, packing.get_grid_shape(input), self.target, self.module.out_type)

    def compute_rows(self, rows: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def list_check_sides(self) -> list[int]:
        return [3, 4, 2][: self.rank]

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        """Both calls draw the same random numbers, and update copies of the buffers, which are compared."""
        x = random(3, self.source.width, *self.list_check_sides())
        rows, shape = self.source.pack(x).clone(), (len(x), *x.shape[2:])
        owners = [get_buffers(module) for module in self.module.modules()]
        states = [
            (buffers, name, buffer)
            for buffers in owners
            for name, buffer in buffers.items()
            if is_running_statistic(name) and buffer is not None
        ]
        for buffers, name, buffer in states:
            buffers[name] = buffer.clone()
        with torch.random.fork_rng([x.device] * x.is_cuda):
            results = [call(packing.wrap_rows(rows, shape, self.source, self.module.in_type)).tensor]
        for buffers, name, buffer in states:
            results.append(buffers[name].to(x))
            buffers[name] = buffer
        return results


def is_running_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))
