"""Modules that treat all channels alike, so that torch's own functions apply to a packed tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from escnn.nn import GeometricTensor

from gcomp.interop.adapter import UnsupportedError
from gcomp.interop.adapters.escnn import packing
from gcomp.interop.adapters.escnn.base import FieldAdapter
from gcomp.runtime.extern_ops.grids import grid_to_rows, rows_to_grid


class _InPlaceAdapter(FieldAdapter):
    def __call__(self, input: Any) -> Any:
        """If `compute_rows` returns its argument, the result shares the input's tensor, as in the host."""
        storage, module = input.storage, self.module
        was_consumed, rows = storage.is_consumed, packing.read_rows(input, self.source)
        if (result := self.apply_function(rows, input.shape)) is not rows:
            return packing.wrap_rows(result, storage.shape, self.source, module.out_type)
        storage.data, storage.layout, storage.is_consumed = rows, self.source, was_consumed
        return packing.PackedTensor(storage, module.out_type)

    def apply_function(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        raise NotImplementedError


class RestrictionAdapter(_InPlaceAdapter):
    def apply_function(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return rows


class PointwiseAdapter(_InPlaceAdapter):
    variable_attributes = ("_inplace", "alpha", "_negative_slope")

    def apply_function(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        module = self.module
        match type(module).__name__:
            case "ReLU":
                return F.relu(rows, module._inplace)
            case "ELU":
                return F.elu(rows, module.alpha, module._inplace)
            case "LeakyReLU":
                return F.leaky_relu(rows, module._negative_slope, module._inplace)
        return module._function(rows)


class DropoutAdapter(_InPlaceAdapter):
    """The host draws the factors, so a seed gives the same ones."""

    variable_attributes = ("p", "inplace")

    def apply_function(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        module = self.module
        if not (module.training and module.p):
            return rows
        ones = GeometricTensor(rows.new_ones(shape), module.in_type)
        factors = self.source.pack(type(module).forward(module, ones).tensor)
        return rows.mul_(factors) if module.inplace else rows * factors


class SpatialAdapter(FieldAdapter):
    """Pooling, upsampling and masks: the host's code runs on a view with the channels last."""

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        if hasattr(module, "filter") and (module.filter != module.filter[:1]).any():
            raise UnsupportedError("its filter differs between channels")

    def __call__(self, input: Any) -> Any:
        module = self.module
        grid = rows_to_grid(packing.read_rows(input, self.source), packing.get_grid_shape(input))
        result = type(module).forward(module, GeometricTensor(grid, module.in_type))
        shape = packing.get_grid_shape(result)
        return packing.wrap_rows(grid_to_rows(result.tensor), shape, self.source, module.out_type)

    def list_check_sides(self) -> list[int]:
        module, dilation = self.module, getattr(self.module, "dilation", (1,))
        extent = max(getattr(module, "kernel_size", (1,))) * max(dilation) + 1
        return [getattr(module, "S", extent)] * self.rank
