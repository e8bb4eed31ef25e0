"""Chooses the knots of a potential's tables, in each call, for the current weights and edge lengths.

Knot n lies at the length `n / density`. Networks are sampled in float64, since the rounding errors of
float32 would dominate the error estimate. Networks of the species have knots for each class of edges.
"""

from collections import Counter
from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import torch

from gcomp.interop import devices
from gcomp.lowering.radial import MAX_TABLE_ROWS, STENCIL
from gcomp.program.passes import tabulation
from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.runtime.table_check import estimate_squared_error
from gcomp.support.torch_internals import assert_async, has_saved_tensor_hooks, is_plain_eager

TOLERANCE = 2 * torch.finfo(torch.float32).eps
# The number of knots below the cutoff. More than needed would magnify the rounding errors of derivatives.
MIN_KNOTS, MAX_KNOTS = 128, 4096
_MAX_GROWTH, _GROWTH_MARGIN = 1.5, 1.05
_MIN_EDGES_PER_KNOT = 2
# A GPU keeps up to every nth knot of the finest grid. The grid of a network without an envelope extends to
# this multiple of the cutoff.
_MAX_STRIDE, _RANGE_FACTOR = 16, 1.25
_TOO_FEW_EDGES = "there were too few edges for a table to be faster"
_TOO_MANY_CLASSES = f"the pairs of species would need more than {MAX_TABLE_ROWS} rows of knots"

# From the inputs that describe the knots to the outputs of the sampling program of `split_tables`
Sampler = Callable[[dict[str, Any]], list[torch.Tensor]]


class EdgeClasses(NamedTuple):
    """The networks are the same functions of the length on all edges with one value of `index`, which is
    below `class_count`. A class may be empty."""

    index: torch.Tensor  # type: ignore[assignment]
    class_count: int


class TableBuilder:
    """The networks are smooth on both sides of the length `joint`. With `has_envelope`, they are constant
    from `cutoff` on."""

    def __init__(self, cutoff: float, joint: float, has_envelope: bool) -> None:
        self.cutoff, self.joint = cutoff, joint
        self.constant_length = cutoff if has_envelope else None
        # The search for a knot count starts at the last result.
        self.knot_count, self.max_error = MIN_KNOTS, 0.0
        self.table_count, self.device_table_count = 0, 0
        self.exact_counts: Counter[str] = Counter()

    def __str__(self) -> str:
        counts = list(self.exact_counts.items())
        details = [f"{count} calls were exact, since {reason}" for reason, count in counts]
        if self.device_table_count:
            details.insert(0, f"{self.device_table_count} tables whose knots the GPU selected")
        if self.table_count:
            summary = f"{self.table_count} tables, on up to {self.knot_count} knots"
            details.insert(0, f"{summary}, with errors up to {self.max_error:.1e}")
        return "; ".join(details or ["no table so far"])

    def build_tables(
        self, lengths: torch.Tensor, sample: Sampler, classify: Callable[[], EdgeClasses | str] | None = None
    ) -> dict[str, Any]:
        """Return the inputs that `split_tables` adds to a program, or none if the call must be exact.
        Networks of the species require `classify`, which may return a reason to be exact instead."""
        lengths = lengths.detach().flatten()
        lengths = lengths.clamp(max=self.constant_length) if self.constant_length else lengths
        is_traced = not is_plain_eager() and not (lengths.is_cuda and devices.is_capturing())
        if is_traced:
            result: Any = "they were traced or transformed"
        elif isinstance(classes := classify() if classify else None, str):
            result = classes
        elif devices.is_host_readable(lengths):
            result = self._search_knot_count(lengths, sample, classes)
        else:
            result = self._select_knots_on_device(lengths, sample, classes)
        if isinstance(result, str):
            self.exact_counts[result] += 1
        return {} if isinstance(result, str) else result

    def _search_knot_count(
        self, lengths: torch.Tensor, sample: Sampler, classes: EdgeClasses | None
    ) -> dict[str, Any] | str:
        if has_saved_tensor_hooks():
            # The search depends on earlier calls, so a recomputation could choose other knots.
            return "checkpointing or offloading was active"
        count, reason = self.knot_count, _TOO_FEW_EDGES
        while count <= MAX_KNOTS and len(lengths) >= _MIN_EDGES_PER_KNOT * STENCIL:
            joint_knot = ceil(count * self.joint / self.cutoff)
            density = joint_knot / self.joint
            first = self._find_first_knots(lengths, density, joint_knot)
            low, counts = _find_knot_ranges(first, classes)
            row_count = float(counts.sum())
            if not len(lengths) >= _MIN_EDGES_PER_KNOT * row_count:  # or a length is not finite
                break
            if row_count > MAX_TABLE_ROWS:
                return _TOO_MANY_CLASSES
            # From a knot's number to its row
            shifts, knot_classes = counts.cumsum(0) - counts - low, torch.repeat_interleave(counts.long())
            knots = torch.arange(row_count, dtype=torch.float64, device=lengths.device) - shifts[knot_classes]
            values, squares = _sample_knots(sample, knots / density, knot_classes, classes)
            error = float(_estimate_error(squares, knots, knot_classes, joint_knot))
            if error <= TOLERANCE:
                self.knot_count, self.max_error = count, max(self.max_error, error)
                self.table_count += len(values)
                first_rows = first + (shifts[classes.index] if classes else shifts)
                return _name_inputs(values, first, first_rows, lengths.new_full((1,), density))
            # The error falls with the sixth power of the knot count, once the knots resolve the network.
            count = ceil(count * min(_MAX_GROWTH, _GROWTH_MARGIN * (error / TOLERANCE) ** (1 / STENCIL)))
            reason = "no table small enough to be faster was accurate enough"
        return reason

    def _select_knots_on_device(
        self, lengths: torch.Tensor, sample: Sampler, classes: EdgeClasses | None
    ) -> dict[str, Any] | str:
        """Sample the finest grid, and keep every `stride`th knot, without reading a value.

        A sixth difference with that stride is a sum of `stride ** 6` differences of the finest grid, which
        bounds the error of the coarser table.
        """
        joint_knot = _MAX_STRIDE * ceil(MAX_KNOTS / _MAX_STRIDE * self.joint / self.cutoff)
        density, margin = joint_knot / self.joint, STENCIL * _MAX_STRIDE
        max_length = self.constant_length or _RANGE_FACTOR * self.cutoff
        last_knot, class_count = round(max_length * density), classes.class_count if classes else 1
        if (row_count := last_knot + 2 * margin) * class_count > MAX_TABLE_ROWS:
            return _TOO_MANY_CLASSES
        if len(lengths) < _MIN_EDGES_PER_KNOT * last_knot * class_count:
            return _TOO_FEW_EDGES
        steps = torch.arange(row_count * class_count, device=lengths.device)
        knot_classes, rows = steps // row_count, steps % row_count
        knots = (rows - margin).double()
        values, squares = _sample_knots(sample, knots / density, knot_classes, classes)
        low, high = torch.aminmax(lengths)
        is_unused = (knots < low * density - margin) | (knots > high * density + margin - STENCIL)
        error = _estimate_error(
            squares.masked_fill(is_unused[:-STENCIL, None], 0), knots, knot_classes, joint_knot
        )
        # NaN passes, since it reaches the results as it does in the host.
        message = f"gcomp: no table of {MAX_KNOTS} knots is accurate for these weights and edges"
        assert_async(~((error > TOLERANCE) | (high > max_length)), f"{message}; use tabulate=False")
        exponent = (torch.log2(TOLERANCE / error) / STENCIL).nan_to_num().floor()
        stride = torch.exp2(exponent).clamp(1, _MAX_STRIDE).round().to(lengths.dtype).view(1)
        first = self._find_first_knots(lengths, density / stride, joint_knot / stride)
        first_rows = (first + margin / stride).nan_to_num().clamp(0, row_count - STENCIL)
        first_rows = first_rows + classes.index * row_count if classes else first_rows
        kept_rows = (rows * stride.long()).clamp(max=row_count - 1) + knot_classes * row_count
        self.device_table_count += len(values)
        tables = [x.index_select(0, kept_rows) for x in values]
        return _name_inputs(tables, first, first_rows, density / stride)

    def _find_first_knots(self, lengths: torch.Tensor, density: Any, joint_knot: Any) -> torch.Tensor:
        """Center each edge's stencil on its length, unless it would then cross the joint."""
        first = (lengths * density).floor() - (STENCIL // 2 - 1)
        below, above = first.clamp(max=joint_knot - (STENCIL - 1)), first.clamp(min=joint_knot)
        return torch.where(lengths <= self.joint, below, above)


def _find_knot_ranges(first: torch.Tensor, classes: EdgeClasses | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each class's first knot and its number of knots. With one more knot at each end, a window of the
    error estimate covers each stencil."""
    if classes is None:
        low, high = torch.aminmax(first, dim=0, keepdim=True)
    else:  # An empty class gets no knots.
        starts = (first.new_full((classes.class_count,), x) for x in (STENCIL + 2, 0))
        low, high = (
            start.scatter_reduce(0, classes.index, first, name, include_self=False)
            for start, name in zip(starts, ("amin", "amax"))
        )
    return low - 1, high - low + (STENCIL + 2)


def _sample_knots(
    sample: Sampler, lengths: torch.Tensor, knot_classes: torch.Tensor, classes: EdgeClasses | None
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return each network's values at `lengths`, and their stacked results of `lower_error_estimate`."""
    steps, knot_edges = torch.arange(len(lengths) - STENCIL + 1, device=lengths.device), None
    windows = PreparedIndex(steps[:-1], steps[:-1], steps)
    if classes:
        edges = torch.arange(len(classes.index), device=lengths.device)
        last_edges = edges.new_zeros(classes.class_count).scatter_reduce(0, classes.index, edges, "amax")
        knot_edges = prepare_index(last_edges[knot_classes], len(edges), "the knots")
    outputs = sample(tabulation.name_sampler_inputs(lengths[:, None], windows, knot_edges))
    return outputs[::2], torch.stack(outputs[1::2]).detach()


def _estimate_error(
    squares: torch.Tensor, knots: torch.Tensor, knot_classes: torch.Tensor, joint_knot: int
) -> torch.Tensor:
    is_smooth = (knots[STENCIL:] <= joint_knot) | (knots[:-STENCIL] >= joint_knot)
    is_smooth &= knot_classes[STENCIL:] == knot_classes[:-STENCIL]
    squared_errors, mean_squares = estimate_squared_error(squares, is_smooth)
    return (squared_errors / mean_squares.clamp(min=torch.finfo(squares.dtype).tiny)).amax().sqrt()


def _name_inputs(
    values: list[torch.Tensor], first: torch.Tensor, first_rows: torch.Tensor, density: torch.Tensor
) -> dict[str, Any]:
    stencils = prepare_index(first_rows.long(), len(values[0]) - STENCIL + 1, "the knots")
    tables = [x.to(first.dtype) for x in values]
    return tabulation.name_table_inputs(tables, first[:, None], stencils, density)
