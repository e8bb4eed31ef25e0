"""escnn's convolutions, transposed convolutions and `Linear`. Each becomes a program with one kernel for each
pair of segments. No filter is expanded."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, make_loop
from gcomp.interop import devices
from gcomp.interop.adapter import NoGainError
from gcomp.interop.adapters.escnn import packing
from gcomp.interop.adapters.escnn.base import FieldAdapter
from gcomp.interop.adapters.escnn.filters import Window, find_convolution
from gcomp.interop.adapters.escnn.weights import HostWeights, list_segments
from gcomp.interop.modules.kernel import PicklableProgram
from gcomp.layers.framework.fields import lower_assembly
from gcomp.lowering.convolution import transpose_convolution
from gcomp.lowering.operations import create_op
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Program, SizeType, TensorType, Value
from gcomp.runtime.extern_ops import grids
from gcomp.support.torch_internals import get_version_and_requires_grad, is_plain_eager
from gcomp.symbolic.stencils import IntTuple

# A convolution, and the columns that it reads and writes
_Block = tuple[Convolution, slice, slice]

# Below this many entries, the host's one matrix product takes less time than a call of the kernels.
_MIN_MATRIX_ENTRIES = 2**15


class _StoredFilter(NamedTuple):
    """`kernel_filters` is None on a GPU, where `state` does not cover the values of `filter`."""

    filter: torch.Tensor
    state: list[Any]
    is_in_span: bool
    kernel_filters: list[torch.Tensor] | None


class ConvolutionAdapter(FieldAdapter):
    packs_input = True
    variable_attributes = ("filter", "matrix", "expanded_bias", "bias_expansion")
    # The buffer that holds the filter in evaluation mode
    filter_attribute = "filter"
    # A cache. It is replaced whole, and never changed in place.
    _stored: _StoredFilter | None = None

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.is_transposed, self.groups = hasattr(module, "output_padding"), getattr(module, "groups", 1)
        self.boundary = getattr(module, "padding_mode", "zeros")
        options = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        *geometry, self.output_padding = (self._expand_per_axis(*option) for option in options.items())
        self.window = window = Window(*geometry)
        if self.boundary != "zeros":
            self.window = window._replace(padding=(0,) * self.rank)
        self.margin, self.weights = (
            window.padding,
            HostWeights(module, self.source, self.target, self.is_transposed),
        )
        blocks, self._conversions, self._group_names = list[_Block](), [], dict[str, None]()
        for source, target in product(list_segments(self.source), list_segments(self.target)):
            pairs, basis = self.weights.embed_bases(source, target)
            if pairs:
                fields = source.get_fields(module.in_type), target.get_fields(module.out_type)
                conv, matrix, group_name = find_convolution(module, self.window, *fields, basis)
                conv = replace(
                    transpose_convolution(conv) if self.is_transposed else conv, groups=self.groups
                )
                blocks.append((conv, source.columns, target.columns))
                self._conversions.append((pairs, packing.Constant(matrix)))
                self._group_names[group_name] = None
        row_length = module.basisexpansion._input_size * module.basisexpansion.S
        self._entry_count = row_length * module.basisexpansion._output_size
        self._probe = packing.Constant(np.random.default_rng(0).uniform(1, 2, row_length))
        self._program = PicklableProgram(
            _build_program(blocks, self.source.width, self.target.width, module.bias is not None)
        )

    def _expand_per_axis(self, name: str, default: int) -> IntTuple:
        value = getattr(self.module, name, default)
        return tuple(value) if isinstance(value, tuple | list) else (value,) * max(self.rank, 1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stored": None}

    def format_details(self) -> str:
        return f"block diagonal under {' and '.join(self._group_names)}"

    def list_check_sides(self) -> list[int]:
        size, stride, _, dilation = self.window
        min_side = max(*self.margin, *stride) + 1
        return [dilation[n] * (size[n] - 1) + min_side + n for n in range(self.rank)]

    def find_fallback_reason(self, input: Any) -> str | None:
        module = self.module
        if (reason := super().find_fallback_reason(input)) or module.training:
            return reason
        filter = getattr(module, self.filter_attribute)
        has_same_form = filter.dtype == module.weights.dtype and filter.numel() == self._entry_count
        if not has_same_form or (module.expanded_bias is None) != (module.bias is None):
            return "its stored filter or bias did not match its weights"
        if filter.requires_grad and torch.is_grad_enabled() and not is_plain_eager():
            return "its stored filter required a gradient in a trace or a transform"
        return None if self._is_in_span(filter) else "its stored filter was not in the span of its basis"

    def _is_in_span(self, filter: torch.Tensor) -> bool:
        """In evaluation mode the filter is a buffer, which the user may edit. A write through `.data` keeps
        its version, so on a CPU each row is compared by its product with a fixed vector."""
        last, stored = self._stored, filter.detach()
        if not is_plain_eager():
            return last is None or last.is_in_span
        state: list[Any] = [
            0 if filter.is_inference() else get_version_and_requires_grad(filter)[0],
            filter.dtype,
        ]
        if devices.is_host_readable(filter):
            matrix = (stored.transpose(0, 1) if self.is_transposed else stored).flatten(1)
            state.append((matrix @ self._probe.cast_like(matrix)).numpy().tobytes())
        if last is None or last.filter is not filter or last.state != state:
            with torch.inference_mode(False), torch.no_grad():
                weights = self.weights.read_filter(stored)
                expanded = self.module.basisexpansion(torch.cat([x.flatten() for x in weights]))
                expanded = expanded.transpose(0, 1) if self.is_transposed else expanded
                error = (expanded.reshape(stored.shape) - stored).abs().max()
                filters = self.convert_weights(weights) if devices.is_host_readable(filter) else None
            last = self._stored = _StoredFilter(
                filter, state, bool(error <= self.tolerance * stored.abs().max()), filters
            )
        return last.is_in_span

    def convert_weights(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            self.weights.convert([weights[n] for n in pairs], matrix) for pairs, matrix in self._conversions
        ]

    def convert_filter(self, filter: torch.Tensor) -> list[torch.Tensor]:
        """`find_fallback_reason` has just compared `filter` with the cached one."""
        if is_plain_eager() and (last := self._stored) and last.filter is filter and last.kernel_filters:
            return last.kernel_filters
        return self.convert_weights(self.weights.read_filter(filter))

    def __call__(self, input: Any) -> Any:
        module, rows, shape = (
            self.module,
            packing.read_rows(input, self.source),
            packing.get_grid_shape(input),
        )
        if self.boundary != "zeros":
            rows = grids.pad(rows, shape, self.margin, self.boundary)
            shape = shape[0], *(side + 2 * pad for side, pad in zip(shape[1:], self.margin))
        if module.training:
            bias = None if module.bias is None else module.bias_expansion @ module.bias
            y = self.convolve(rows, shape, self.convert_weights(self.weights.split(module.weights)), bias)
        elif (filter := getattr(module, self.filter_attribute)).requires_grad and torch.is_grad_enabled():
            y = _StoredFilterConvolution.apply(self, shape, rows, filter, module.expanded_bias)
        else:
            y = self.convolve(rows, shape, self.convert_filter(filter), module.expanded_bias)
        return packing.wrap_rows(y, self.compute_target_shape(shape), self.target, module.out_type)

    def compute_target_shape(self, shape: IntTuple) -> IntTuple:
        sides = []
        for side, extra, size, stride, pad, step in zip(shape[1:], self.output_padding, *self.window):
            span = step * (size - 1) - 2 * pad
            sides.append(
                (side - 1) * stride + span + extra + 1
                if self.is_transposed
                else (side - span - 1) // stride + 1
            )
        if any(side < 1 for side in sides):
            raise ValueError(f"input has the sides {list(shape[1:])}, too short for the kernel")
        return shape[0], *sides

    def convolve(
        self, rows: torch.Tensor, shape: IntTuple, filters: list[torch.Tensor], bias: torch.Tensor | None
    ) -> torch.Tensor:
        biases = [] if bias is None else [self.target.select_channels(bias, 0)]
        target_shape = self.compute_target_shape(shape)
        # Rows without a grid are the pixels of one line.
        grid_sizes = [*shape, *target_shape[1:]] if self.rank else [1, *shape, *shape]
        return self._program.run(rows, *filters, *biases, [rows.shape[0], prod(target_shape), *grid_sizes])


class LinearAdapter(ConvolutionAdapter):
    filter_attribute = "matrix"

    def __init__(self, module: Any, tabulate: bool) -> None:
        if (entry_count := module.in_type.size * module.out_type.size) < _MIN_MATRIX_ENTRIES:
            raise NoGainError(
                f"its matrix has {entry_count} entries; kernels pay from {_MIN_MATRIX_ENTRIES} on"
            )
        super().__init__(module, tabulate)


class _StoredFilterConvolution(torch.autograd.Function):
    """The kernels read only some entries of a filter. Users can reach a stored filter, and so its gradient,
    which must therefore be the dense one."""

    @staticmethod
    def forward(ctx: Any, adapter: ConvolutionAdapter, shape: IntTuple, *tensors: Any) -> torch.Tensor:
        (rows, filter, bias), ctx.adapter, ctx.shape = tensors, adapter, shape
        ctx.save_for_backward(rows, filter)
        return adapter.convolve(rows, shape, adapter.convert_filter(filter), bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        adapter, (rows, filter), axes = ctx.adapter, ctx.saved_tensors, (1,) * (not ctx.adapter.rank)
        x = adapter.source.unpack(rows, ctx.shape + axes)
        grad_y = adapter.target.unpack(grad_output, adapter.compute_target_shape(ctx.shape) + axes)
        geometry = *adapter.window[1:], adapter.is_transposed, adapter.output_padding, adapter.groups
        grad_x, grad_filter, grad_bias = torch.ops.aten.convolution_backward(
            grad_y,
            x,
            filter.view(filter.shape + axes),
            grad_y.shape[1:2],
            *geometry,
            ctx.needs_input_grad[2:],
        )
        grad_rows = None if grad_x is None else adapter.source.pack(grad_x)
        return None, None, grad_rows, grad_filter.reshape(filter.shape), grad_bias


def _build_program(blocks: list[_Block], source_width: int, target_width: int, has_bias: bool) -> Program:
    """Its inputs are the rows, each block's filter and the bias. Its sizes are the row counts of the source
    and the target, and then a convolution's."""
    builder, parts = ProgramBuilder(), list[Value]()
    names = "source_pixels", "target_pixels", *blocks[0][0].size_names
    _, _, *sizes = [builder.add_input(name, SizeType(name)) for name in names]
    x = builder.add_input("x", TensorType((names[0], source_width)))
    sources = {(0, source_width): x}
    for conv, columns, _ in blocks:
        if (bounds := (columns.start, columns.stop)) not in sources:
            copy = make_loop(
                conv.source.width, [(StridedAccess(1, 0), read(StridedAccess(0, columns.start)))]
            )
            sources[bounds] = builder.apply(
                create_op("summand", [source_width], conv.source.width, [copy]), x
            )
        filter = builder.add_input("filter", TensorType(conv.shapes([1] * len(sizes))[1]))
        types = [TensorType((names[1], conv.target.width))]
        parts += builder.add_kernel(conv, (sources[bounds], filter), sizes=sizes, types=types)
    y = parts[0]
    if parts[1:] or y.shape[1] != target_width:
        y = builder.apply(lower_assembly("assemble", [block[2] for block in blocks], target_width), *parts)
    if has_bias:
        addition = make_loop(
            target_width, [(StridedAccess(2, 0), read(StridedAccess(0, 0)) + read(StridedAccess(1, 0)))]
        )
        op = create_op("bias", (target_width, OperandSpec(target_width, "shared")), target_width, [addition])
        y = builder.apply(op, y, builder.add_input("bias", TensorType((target_width,))))
    return builder.build("escnn_conv", [y])
