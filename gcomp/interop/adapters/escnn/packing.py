"""The layout of the kernels, and a `GeometricTensor` that keeps it until someone reads its `tensor`.

A packed tensor has a row for each pixel. A row has a block for each distinct representation, in `ir_mul`.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from escnn.nn import GeometricTensor

from gcomp.interop.intermediates import IntermediateTensor
from gcomp.support.torch_internals import is_plain_eager
from gcomp.symbolic.stencils import IntTuple


class Constant:
    """An array that is copied once to each device, since an upload in every call would synchronise."""

    def __init__(self, array: np.ndarray) -> None:
        self._tensor, self._copies = torch.from_numpy(np.array(array, order="C")), dict[Any, torch.Tensor]()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_copies": {}}

    def cast_like(self, reference: torch.Tensor) -> torch.Tensor:
        """Indices keep their dtype."""
        key = reference.device, reference.dtype if self._tensor.is_floating_point() else torch.int64
        if not is_plain_eager():
            return self._copies[key] if key in self._copies else self._tensor.to(*key)
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies = self._copies | {key: self._tensor.to(*key)}
        return self._copies[key]


def _transpose(x: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy of `x.mT`. On a CPU, a shuffle with the channels last is torch's only
    vectorised transpose, and is several times faster than a strided copy."""
    batch_size, row_count, column_count = x.shape
    if not (x.is_cpu and is_plain_eager() and x.numel()):
        return x.mT.clone(memory_format=torch.contiguous_format)
    pixels = x.contiguous().view(batch_size, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, row_count).permute(0, 2, 3, 1).view(batch_size, column_count, row_count)


class Run(NamedTuple):
    """All `fields` of a type that have the representation `name`. Their block starts at column `offset`."""

    name: str
    size: int
    fields: list[int]
    offset: int

    @property
    def width(self) -> int:
        return self.size * len(self.fields)


class FieldLayout:
    """`channels[column]` is the host's channel, and `field_columns[field]` lists the field's columns.

    With `by_size`, all representations of one size share a run.
    """

    def __init__(self, type: Any, by_size: bool = False) -> None:
        fields, self.runs, self.width = defaultdict(list), list[Run](), 0
        for index, representation in enumerate(type.representations):
            fields["" if by_size else representation.name, representation.size].append(index)
        for (name, size), indices in fields.items():
            self.runs.append(Run(name, size, indices, self.width))
            self.width += self.runs[-1].width
        starts = np.array(type.fields_start, np.int64)
        blocks = [starts[run.fields] + np.arange(run.size)[:, None] for run in self.runs]
        self.channels = np.concatenate(blocks, axis=None)
        self.columns = np.argsort(self.channels)
        self.field_columns = [part.tolist() for part in np.split(self.columns, starts[1:])]
        self.key, self._is_identity = self.channels.tobytes(), bool((np.diff(self.channels) == 1).all())
        self._channels, self._columns = Constant(self.channels), Constant(self.columns)

    def select_channels(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """Reorder the host's channels on `axis` as the columns of a row."""
        return x if self._is_identity else x.index_select(axis, self._channels.cast_like(x))

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        planes = self.select_channels(x, 1).reshape(x.shape[0], self.width, prod(x.shape[2:]))
        return _transpose(planes).flatten(0, 1)

    def unpack(self, rows: torch.Tensor, shape: IntTuple) -> torch.Tensor:
        x = _transpose(rows.reshape(shape[0], prod(shape[1:]), self.width)).unflatten(2, shape[1:] or (1,))
        x = x if self._is_identity else x.index_select(1, self._columns.cast_like(x))
        return x if shape[1:] else x.squeeze(2)

    def repack(self, rows: torch.Tensor, current: "FieldLayout") -> torch.Tensor:
        if current.key == self.key:
            return rows
        return rows.index_select(1, self.select_channels(current._columns.cast_like(rows), 0))

    def split(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Return the columns of each run."""
        return list(rows.split([run.width for run in self.runs], 1)) if self.runs[1:] else [rows]


class _ConsumedTensor(IntermediateTensor):
    message = (
        "an accelerated module took this GeometricTensor before its `tensor` was read, so that tensor has no "
        "gradient of its own: read `.tensor` before passing it on, or call gcomp.interop.restore(model)"
    )


@dataclass
class Storage:
    """Shared by the `PackedTensor`s that share a tensor in the host. Without a `layout`, `data` is that
    tensor. `shape` has the batch size and the sides."""

    data: torch.Tensor
    shape: IntTuple
    layout: FieldLayout | None
    is_consumed: bool = False

    def unpack(self) -> torch.Tensor:
        """The result replaces the rows, so that later modules see the user's edits and hooks."""
        if (layout := self.layout) is not None:
            with torch.inference_mode(self.data.is_inference()), torch.enable_grad():
                x = layout.unpack(self.data, self.shape)
                is_partial = self.is_consumed and x.requires_grad and is_plain_eager()
                self.data, self.layout = x.as_subclass(_ConsumedTensor) if is_partial else x, None
        return self.data


class PackedTensor(GeometricTensor):
    def __init__(self, storage: Storage, type: Any) -> None:
        self.storage, self.type, self.coords = storage, type, None

    @property
    def tensor(self) -> torch.Tensor:
        return self.storage.unpack()

    @tensor.setter
    def tensor(self, value: torch.Tensor) -> None:
        self.storage = Storage(value, (), None)

    @property
    def shape(self) -> torch.Size:
        data, shape, layout = self.storage.data, self.storage.shape, self.storage.layout
        return torch.Size([shape[0], layout.width, *shape[1:]]) if layout else data.shape

    def size(self) -> torch.Size:
        return self.shape

    def __add__(self, other: Any) -> Any:
        if not (layout := self._find_common_layout(other)):
            return super().__add__(other)
        rows = read_rows(self, layout) + read_rows(other, layout)
        return wrap_rows(rows, self.storage.shape, layout, self.type)

    def __iadd__(self, other: Any) -> Any:
        if not (layout := self._find_common_layout(other)):
            return super().__iadd__(other)
        self.storage.data.add_(read_rows(other, layout))
        return self

    def _find_common_layout(self, other: Any) -> FieldLayout | None:
        matches = (
            isinstance(other, GeometricTensor) and self.is_compatible(other) and self.shape == other.shape
        )
        return self.storage.layout if matches else None


def get_layout(x: GeometricTensor) -> FieldLayout | None:
    """Return None unless `x` is packed."""
    return x.storage.layout if isinstance(x, PackedTensor) else None


def get_data(x: GeometricTensor) -> torch.Tensor:
    """Return the rows of a packed tensor, or else the host's tensor."""
    data = x.storage.data if isinstance(x, PackedTensor) else x.tensor
    return data.as_subclass(torch.Tensor) if isinstance(data, _ConsumedTensor) else data


def get_grid_shape(x: GeometricTensor) -> IntTuple:
    batch_size, _, *sides = x.shape
    return batch_size, *sides


def read_rows(x: GeometricTensor, layout: FieldLayout) -> torch.Tensor:
    if (current := get_layout(x)) is None:
        return layout.pack(get_data(x))
    x.storage.is_consumed = True
    return layout.repack(x.storage.data, current)


def wrap_rows(rows: torch.Tensor, shape: IntTuple, layout: FieldLayout, type: Any) -> GeometricTensor:
    """Under `torch.compile` the result has the host's layout, and the compiler fuses the copies."""
    if torch.compiler.is_dynamo_compiling():
        return GeometricTensor(layout.unpack(rows, shape), type)
    return PackedTensor(Storage(rows, shape, layout), type)
