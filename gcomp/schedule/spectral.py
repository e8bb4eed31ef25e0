"""A convolution in three steps: transform the patch, multiply matrices, apply the inverse transform.

All targets tile these steps. The dense form is the case in which the transforms are identities.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gcomp.algebra.convolution import BasisVector, Convolution, Factorization, Orbit, PatternEntry
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.arithmetic import emit_weighted_sum

Matrix = tuple[tuple[float, ...], ...]
Modes = tuple[BasisVector, ...]
Terms = tuple[tuple[int, float], ...]

# A smaller factor of a block is the rounding error of a sum that cancels.
MIN_FACTOR = 1e-12


class Product(NamedTuple):
    """For each pixel, `[rows, depth * source fields] @ [depth * source fields, width * target fields]`."""

    rows: int
    depth: int
    width: int


class BlockKey(NamedTuple):
    """Identifies one `[source fields, target fields]` block of a product's matrix."""

    product: int
    patch_slot: int
    target_slot: int


@dataclass(frozen=True)
class BlockDiagonalForm:
    """A factorization without the modes whose product has no patch mode or no target mode."""

    orbits: tuple[Orbit, ...]
    target_modes: Modes
    products: dict[int, Product]
    compute_blocks: Callable[[], dict[BlockKey, Terms]]

    @cached_property
    def blocks(self) -> dict[BlockKey, Terms]:
        """The terms (weight, factor) of each block. Lazy, because cost models do not need them."""
        return self.compute_blocks()

    @property
    def multiplications(self) -> int:
        """The multiplication count for each pixel and pair of fields."""
        return sum(rows * depth * width for rows, depth, width in self.products.values())


def build_dense_factorization(conv: Convolution) -> Factorization:
    def list_unit_modes(count: int, start: int) -> Modes:
        return tuple(BasisVector(0, 0, n, tuple(row)) for n, row in enumerate(np.eye(count).tolist(), start))

    count = conv.source.components
    orbits = tuple(
        Orbit(tuple((tap, component) for component in range(count)), list_unit_modes(count, tap * count))
        for tap in range(len(conv.taps))
    )
    return Factorization(orbits, list_unit_modes(conv.target.components, 0))


def build_dense_form(conv: Convolution) -> BlockDiagonalForm:
    """Return the dense form with only its nonzero blocks, read directly from the entries."""

    def compute_blocks() -> dict[BlockKey, Terms]:
        blocks: dict[BlockKey, Terms] = {}
        for tap, source, target, weight, coefficient in conv.tap_entries:
            key = BlockKey(0, tap * conv.source.components + source, target)
            blocks[key] = (*blocks.get(key, ()), (weight, coefficient))
        return blocks

    product = Product(1, len(conv.taps) * conv.source.components, conv.target.components)
    return BlockDiagonalForm(*build_dense_factorization(conv), {0: product}, compute_blocks)


def build_block_diagonal_form(conv: Convolution, factorization: Factorization) -> BlockDiagonalForm:
    return _build_form(conv, factorization, lambda: conv.tap_entries)


def build_profile_form(conv: Convolution) -> BlockDiagonalForm:
    """Return the form whose patch consists of the projections on `conv.profiles`."""
    assert conv.profiles
    return _build_form(conv, conv.profiles.factorization, lambda: conv.entries)


def _build_form(
    conv: Convolution, factorization: Factorization, get_entries: Callable[[], Iterable[PatternEntry]]
) -> BlockDiagonalForm:
    patch_counts = Counter(mode.product for orbit in factorization.orbits for mode in orbit.modes)
    target_modes = tuple(mode for mode in factorization.target_modes if mode.product in patch_counts)
    products = {}
    for index, target_count in sorted(Counter(mode.product for mode in target_modes).items()):
        rows = 1 + max(mode.row for mode in target_modes if mode.product == index)
        products[index] = Product(rows, patch_counts[index] // rows, target_count // rows)
    orbits = tuple(
        Orbit(members, used_modes)
        for members, modes in factorization.orbits
        if (used_modes := tuple(mode for mode in modes if mode.product in products))
    )
    return BlockDiagonalForm(
        orbits, target_modes, products, lambda: _compute_blocks(conv, get_entries(), orbits, target_modes)
    )


def _compute_blocks(
    conv: Convolution, pattern_entries: Iterable[PatternEntry], orbits: Iterable[Orbit], target_modes: Modes
) -> dict[BlockKey, Terms]:
    """Express the pattern in the dual bases of the first row of each product."""
    entries = defaultdict(list)
    for entry in pattern_entries:
        entries[entry.tap, entry.source].append(entry)
    right_modes, right_duals = _compute_first_row_duals(target_modes, conv.target.components)
    blocks = {}
    for members, modes in orbits:
        weights = sorted({entry.weight for member in members for entry in entries[member]})
        columns = {weight: column for column, weight in enumerate(weights)}
        pattern = np.zeros((len(members), conv.target.components, len(weights)))
        for index, member in enumerate(members):
            for entry in entries[member]:
                pattern[index, entry.target, columns[entry.weight]] += entry.coefficient
        left_modes, left_duals = _compute_first_row_duals(modes, len(members))
        factors = (right_duals @ np.tensordot(left_duals, pattern, 1)).tolist()
        for key, i, o in list_matmuls(left_modes, right_modes):
            blocks[key] = tuple(term for term in zip(weights, factors[i][o]) if abs(term[1]) > MIN_FACTOR)
    return blocks


def _compute_first_row_duals(modes: Modes, length: int) -> tuple[Modes, np.ndarray]:
    first = tuple(mode for mode in modes if mode.row == 0)
    vectors = np.array([mode.vector for mode in first]).reshape(len(first), length)
    return first, vectors / (vectors**2).sum(axis=1, keepdims=True)


def list_matmuls(patch_modes: Modes, target_modes: Modes) -> list[tuple[BlockKey, int, int]]:
    """Return the block, the patch mode's index and the target mode's index of each coupled pair."""
    return [
        (BlockKey(left.product, left.slot, right.slot), patch_index, target_index)
        for patch_index, left in enumerate(patch_modes)
        for target_index, right in enumerate(target_modes)
        if left.product == right.product and left.row == right.row
    ]


def group_orbits(orbits: Iterable[Orbit]) -> dict[Modes, list[Orbit]]:
    """Group the orbits by their modes, with the slots of each product renumbered from 0 within the orbit."""
    groups: dict[Modes, list[Orbit]] = {}
    for orbit in orbits:
        slots = sorted({(mode.product, mode.slot) for mode in orbit.modes})
        ranks = {key: n for _, keys in groupby(slots, itemgetter(0)) for n, key in enumerate(keys)}
        local_modes = tuple(mode._replace(slot=ranks[mode.product, mode.slot]) for mode in orbit.modes)
        groups.setdefault(local_modes, []).append(orbit)
    return groups


def apply_transform(modes: Sequence[BasisVector], values: Sequence[Value]) -> list[Value]:
    """Return the inner product of each mode with `values`."""
    return apply_matrix(tuple(mode.vector for mode in modes), values)


def apply_inverse_transform(modes: Sequence[BasisVector], amplitudes: Sequence[Value]) -> list[Value]:
    """Return the components of the sum of `modes`, weighted by `amplitudes`."""
    return apply_matrix(tuple(zip(*(mode.vector for mode in modes))), amplitudes)


def iterate_amplitudes(
    builder: KernelBuilder, modes: Modes, inputs: list[Value]
) -> Iterator[tuple[int, Value]]:
    """Yield (mode index, amplitude) as in `apply_transform`, ordered for low register pressure: both outputs
    of a butterfly are computed together, and a mode is yielded as soon as its terms are available."""
    pairs, rows = find_butterflies(tuple(mode.vector for mode in modes))
    values, pending = dict(enumerate(inputs)), dict(enumerate(rows))

    def compute(index: int) -> None:
        if index not in values:
            first, second, _ = pairs[index - len(inputs)]
            compute(first)
            compute(second)
            for sibling, (a, b, ratio) in enumerate(pairs, len(inputs)):
                if (a, b) == (first, second):
                    values[sibling] = builder.define(emit_weighted_sum([(ratio, values[b])], values[a]))

    for row in rows:
        for index, _ in row:
            compute(index)
        for mode in [mode for mode, terms in pending.items() if all(n in values for n, _ in terms)]:
            yield mode, emit_weighted_sum((factor, values[n]) for n, factor in pending.pop(mode))


def apply_matrix(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    pairs, rows = find_butterflies(matrix)
    values = list(values)
    for first, second, ratio in pairs:
        values.append(emit_weighted_sum([(ratio, values[second])], values[first]))
    return [emit_weighted_sum((factor, values[n]) for n, factor in row) for row in rows]


@cache
def find_butterflies(matrix: Matrix) -> tuple[list[tuple[int, int, float]], list[Terms]]:
    """Find a short program for `matrix @ x` by repeatedly extracting the most common pair of terms.

    Return (pairs, rows). Each pair (a, b, ratio) appends `x[a] + ratio * x[b]` to x, and each row is a sum
    over the extended x. For a group's Fourier matrix this yields a fast transform, given only the matrix.
    """
    rows = [{n: factor for n, factor in enumerate(row) if factor != 0} for row in matrix]
    pairs: list[tuple[int, int, float]] = []
    while True:
        counts = Counter((a, b, row[b] / row[a]) for row in rows for a, b in combinations(row, 2))
        max_count = max(counts.values(), default=0)
        if max_count < 2:
            return pairs, [tuple(row.items()) for row in rows]
        for a, b, ratio in (pair for pair, count in counts.items() if count == max_count):
            users = [row for row in rows if a in row and b in row and row[b] / row[a] == ratio]
            if len(users) == max_count:
                for row in users:
                    row[len(matrix[0]) + len(pairs)] = row.pop(a)
                    del row[b]
                pairs.append((a, b, ratio))
