"""Computes the kernels' weights from the host's, or from the filter that it stores in evaluation mode."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import qr

from gcomp.interop.adapters.escnn.filters import Fields
from gcomp.interop.adapters.escnn.packing import Constant, FieldLayout, Run

# A sampled filter that is this close to the span of the others adds nothing to it.
_RANK_TOLERANCE = 1e-5


class Segment(NamedTuple):
    """Consecutive runs with equal field counts. Together they are fields of one representation."""

    runs: list[Run]

    @property
    def columns(self) -> slice:
        return slice(self.runs[0].offset, self.runs[-1].offset + self.runs[-1].width)

    def get_fields(self, type: Any) -> Fields:
        return Fields(len(self.runs[0].fields), [type.representations[run.fields[0]] for run in self.runs])


def list_segments(layout: FieldLayout) -> list[Segment]:
    return [Segment(list(runs)) for _, runs in groupby(layout.runs, lambda run: len(run.fields))]


class HostWeights:
    """The host has a `[target field, source field, weight]` array for each pair of representations. With
    groups, it has only the first group's source fields or, if it is transposed, target fields."""

    def __init__(self, module: Any, source: FieldLayout, target: FieldLayout, is_transposed: bool) -> None:
        expansion, self._is_transposed = module.basisexpansion, is_transposed
        self._groups, self._pairs = getattr(module, "groups", 1), list(expansion._representations_pairs)
        bases = (getattr(expansion, f"block_expansion_{expansion._escape_pair(x)}") for x in self._pairs)
        self._bases = {pair: x.sampled_basis.detach().cpu().numpy() for pair, x in zip(self._pairs, bases)}
        self._shapes = [
            (expansion._out_count[b], expansion._in_count[a], len(self._bases[a, b])) for a, b in self._pairs
        ]
        self._readouts = list(
            self._derive_readouts(module, *({run.name: run for run in x.runs} for x in (source, target)))
        )

    def _derive_readouts(
        self, module: Any, sources: dict[str, Run], targets: dict[str, Run]
    ) -> Iterator[tuple[Constant, Constant]]:
        """For each pair, yield the positions of the filter's entries that determine it, and the matrix from
        those to the weights."""
        expansion = module.basisexpansion
        for (a, b), (target_count, source_count, count) in zip(self._pairs, self._shapes):
            basis = self._bases[a, b].reshape(count, -1).astype(np.float64)
            triangle, pivots = qr(basis, mode="r", pivoting=True)
            pivots = pivots[: (np.abs(triangle.diagonal()) > _RANK_TOLERANCE * abs(triangle[0, 0])).sum()]
            rows, columns, taps = np.unravel_index(pivots, self._bases[a, b].shape[1:])
            rows = (
                rows
                + np.array(module.out_type.fields_start, np.int64)[
                    targets[b].fields[:target_count], None, None
                ]
            )
            columns = (
                columns
                + np.array(module.in_type.fields_start, np.int64)[sources[a].fields[:source_count], None]
            )
            is_swapped = self._is_transposed
            channels = (
                columns * expansion._output_size + rows
                if is_swapped
                else rows * expansion._input_size + columns
            )
            yield Constant(channels * expansion.S + taps), Constant(np.linalg.pinv(basis[:, pivots]))

    def embed_bases(self, source: Segment, target: Segment) -> tuple[list[int], np.ndarray]:
        """Return the indices of the pairs between two segments, and their filters between the segments."""
        starts = [list(accumulate((run.size for run in x.runs), initial=0)) for x in (source, target)]
        indices, bases = [], []
        for (a, i), (b, j) in product(zip(source.runs, starts[0]), zip(target.runs, starts[1])):
            if (pair := (a.name, b.name)) in self._bases:
                indices.append(self._pairs.index(pair))
                widths = (0, 0), (j, starts[1][-1] - j - b.size), (i, starts[0][-1] - i - a.size), (0, 0)
                bases.append(np.pad(self._bases[pair].astype(np.float64), widths))
        return indices, np.concatenate(bases or [np.zeros(0)])

    def split(self, weights: torch.Tensor) -> list[torch.Tensor]:
        parts = weights.split([a * b * c for a, b, c in self._shapes]) if self._shapes[1:] else [weights]
        return [part.view(shape) for part, shape in zip(parts, self._shapes)]

    def read_filter(self, filter: torch.Tensor) -> list[torch.Tensor]:
        """Return what `split` does for weights that the host expands to `filter`, if there are any."""
        entries = filter.flatten()
        return [
            entries[index.cast_like(filter)] @ matrix.cast_like(filter) for index, matrix in self._readouts
        ]

    def convert(self, parts: Sequence[torch.Tensor], matrix: Constant) -> torch.Tensor:
        """Return the `[weight, source field of a group, target field]` filter of a kernel."""
        x = torch.cat(list(parts), 2) if parts[1:] else parts[0]
        x = (
            x.unflatten(1, (self._groups, -1)).permute(2, 1, 0, 3).flatten(1, 2)
            if self._is_transposed
            else x.transpose(0, 1)
        )
        return (matrix.cast_like(x) @ x.flatten(0, 1).T).unflatten(1, x.shape[:2])
