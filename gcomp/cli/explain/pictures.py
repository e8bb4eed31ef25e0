"""Patterns, filters, paths and coefficients as shapes, which the page draws in SVG."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from gcomp.cli.explain.derivation import CouplingPath, Sharing
from gcomp.cli.explain.formatting import describe_element
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import FiniteRepresentation
from gcomp.symbolic.steerable import SteerableBasis

# In pixels: the side of a cell, the gap between filters, and the height of a line of text.
_CELL, _GAP, _LINE = 14, 6, 16
# The largest number of cells in a picture, and of basis filters shown for a pattern
_MAX_CELLS, _MAX_FILTERS = 1500, 24
_EMPTY = "#8882"
# An F, which fits a hexagon too.
_LETTER = {(-2, 0), (-2, 1), (-2, 2), (-1, 0), (0, 0), (0, 1), (1, 0), (2, 0)}


@dataclass
class Picture:
    """`fills` and `strokes` hold the pieces of an SVG path for each colour. A label is centred."""

    caption: str = ""
    width: float = 0
    height: float = 0
    fills: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    strokes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    labels: list[tuple[float, float, str]] = field(default_factory=list)

    def add_cell(self, x: float, y: float, colour: str) -> None:
        self.fills[colour].append(f"M{x:g} {y:g}h{_CELL - 1}v{_CELL - 1}h{1 - _CELL}z")
        self.width, self.height = max(self.width, x + _CELL), max(self.height, y + _CELL)


def _get_distinct_colour(index: int) -> str:
    """Steps of the golden angle keep any few colours apart."""
    return f"hsl({index * 137.5 % 360:g} 70% {(55, 72, 40)[index % 3]}%)"


def _get_signed_colour(value: float, largest: float) -> str:
    if not value:
        return _EMPTY
    return f"hsl({15 if value > 0 else 215} 80% {90 - 45 * abs(value) / largest:.0f}%)"


def _lay_out_taps(taps: Sequence[Sequence[int]], is_oblique: bool) -> np.ndarray:
    """Each tap's (x, y) in cells. The slices of a volume lie side by side."""
    points = np.array([(0, 0, *tap)[-3:] for tap in taps])
    depth, row, column = (np.unique(axis, return_inverse=True)[1] for axis in points.T)
    x = column + row / 2 * is_oblique + depth * (column.max() + 1.2)
    return np.stack([x - x.min(), row], axis=1)


def _draw_filter_grid(sharing: Sharing, colours: dict[tuple[int, int, int], str], caption: str) -> Picture:
    """A row of filters for each component of the target, and a column for each of the source."""
    is_oblique = isinstance(sharing.source, FiniteRepresentation) and sharing.source.group.is_oblique
    cells = _CELL * _lay_out_taps(sharing.taps, is_oblique)
    pitch = cells.max(axis=0) + _CELL + _GAP * (len(cells) > 1)
    side = max(1, int((_MAX_CELLS / len(cells)) ** 0.5))
    columns = min(sharing.source.dim, side)
    rows = min(sharing.target.dim, max(1, _MAX_CELLS // (len(cells) * columns)))
    if rows * columns < sharing.target.dim * sharing.source.dim:
        caption += f" (the first {rows} rows and {columns} columns)"
    picture = Picture(caption)
    for row, column, tap in product(range(rows), range(columns), range(len(cells))):
        x, y = cells[tap] + pitch * (column, row)
        picture.add_cell(x, y, colours.get((row, column, tap), _EMPTY))
    return picture


def draw_sharing(sharing: Sharing) -> Iterator[Picture]:
    """Yield one grid with a colour for each weight if that is unambiguous, else one grid per weight."""
    if sharing.basis:
        yield from _draw_steerable_basis(sharing, sharing.basis)
        return
    entries = [((entry.target, entry.source, entry.tap), entry) for entry in sharing.entries]
    if len(dict(entries)) == len(entries) and all(entry.coefficient == 1 for entry in sharing.entries):
        colours = {position: _get_distinct_colour(entry.weight) for position, entry in entries}
        yield _draw_filter_grid(sharing, colours, "Cells of one colour share a weight")
        return
    for weight in range(_count_drawn_filters(sharing)):
        values = {position: entry.coefficient for position, entry in entries if entry.weight == weight}
        yield _draw_signed_filter(sharing, values, f"w{weight}")


def _count_drawn_filters(sharing: Sharing) -> int:
    return min(sharing.weights, _MAX_FILTERS, max(1, 4 * _MAX_CELLS // sharing.position_count))


def _draw_signed_filter(sharing: Sharing, values: dict[tuple[int, int, int], float], caption: str) -> Picture:
    largest = max(map(abs, values.values()))
    colours = {position: _get_signed_colour(value, largest) for position, value in values.items()}
    return _draw_filter_grid(sharing, colours, caption)


def _draw_steerable_basis(sharing: Sharing, basis: SteerableBasis) -> Iterator[Picture]:
    """Yield the basis filters. If they are many, yield each harmonic and an even sample of them."""
    captions = [f"ring {h.radius:g}, frequency {h.frequency}" for h in basis.harmonics for _ in h.values]
    profiles, count = basis.profiles, _count_drawn_filters(sharing)
    for caption, values in zip(captions, profiles) if count < sharing.weights else ():
        picture = Picture(caption)
        for value, (x, y) in zip(values, _CELL * _lay_out_taps(sharing.taps, False)):
            picture.add_cell(x, y, _get_signed_colour(value, np.abs(values).max()))
        yield picture
    for weight in ((2 * n + 1) * sharing.weights // (2 * count) for n in range(count)):
        filter = np.zeros((sharing.target.dim, sharing.source.dim, len(sharing.taps)))
        for profile, source, target, coefficient in basis.pattern[weight]:
            filter[target, source] += coefficient * profiles[profile]
        caption = f"w{weight}: {captions[basis.pattern[weight][0].tap]}"
        yield _draw_signed_filter(sharing, dict(np.ndenumerate(filter)), caption)


def draw_transformed_filters(group: FiniteGroup) -> Iterator[Picture]:
    """Yield the image of an asymmetric filter under each element."""
    radius = 2 if group.rank == 2 else 1
    box = product(range(-radius, radius + 1), repeat=group.rank)
    taps = [tap for tap in box if not group.is_oblique or abs(sum(tap)) <= radius]
    letter = [_get_distinct_colour(0) if tap in _LETTER else _EMPTY for tap in taps]
    colours = letter if radius == 2 else list(map(_get_distinct_colour, range(len(taps))))
    for index, matrix in enumerate(group.matrices):
        picture = Picture(f"{index}: {describe_element(group, index)}")
        for colour, (x, y) in zip(colours, _CELL * _lay_out_taps(taps @ matrix.T, group.is_oblique)):
            picture.add_cell(x, y, colour)
        yield picture


def draw_coupling(path: CouplingPath) -> Picture:
    """One matrix for each component of the result, with the first factor down and the second across."""
    rows, columns, count = path.coupling.shape
    picture, largest = Picture(path.signature), np.abs(path.coupling).max()
    count = min(count, max(1, _MAX_CELLS // (rows * columns)))
    for k, i, j in np.ndindex(count, rows, columns):
        x = _CELL * j + k * (_CELL * columns + _GAP)
        picture.add_cell(x, _CELL * i, _get_signed_colour(path.coupling[i, j, k], largest))
    return picture


def draw_paths(paths: Sequence[CouplingPath]) -> Picture:
    """Each path is a line from a summand of the first factor, through one of the second, to a result."""
    stops = [(str(path.x), str(path.y), str(path.out)) for path in paths]
    columns = [Counter(names) for names in zip(*stops)]
    pitch, half = 220, 45
    picture = Picture(width=2 * pitch + 2 * half, height=_LINE * (3 * max(map(len, columns)) + 2))
    heights = []
    for n, (title, names) in enumerate(zip(("first", "second", "into"), columns)):
        step = (picture.height - 2 * _LINE) / len(names)
        heights.append({name: round(2 * _LINE + step * (k + 0.5)) for k, name in enumerate(names)})
        picture.labels += [(half + n * pitch, y, name) for name, y in {title: _LINE, **heights[n]}.items()]
    for route in dict.fromkeys(stops):
        colour = list(columns[2]).index(route[2])
        # Lines of different colours run side by side.
        ys = [height[name] + 3 * colour - 1.5 * (len(columns[2]) - 1) for height, name in zip(heights, route)]
        for n in (0, 1):
            left, right = 2 * half + n * pitch, (n + 1) * pitch
            middle = (left + right) // 2
            curve = f"M{left} {ys[n]:g}C{middle} {ys[n]:g} {middle} {ys[n + 1]:g} {right} {ys[n + 1]:g}"
            picture.strokes[_get_distinct_colour(colour)].append(curve)
    return picture
