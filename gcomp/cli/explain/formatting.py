"""Formats groups, sharing patterns and coefficients, for both the text and the HTML output."""

from collections.abc import Iterator
from fractions import Fraction
from math import atan2, degrees, isqrt

import numpy as np

from gcomp.cli.explain.derivation import CouplingPath, Sharing
from gcomp.support.diagnostics import format_count
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.o3 import Irrep, compute_coupling_squares
from gcomp.symbolic.planar import is_polygon_group, list_planar_elements
from gcomp.symbolic.representations import irreps, regular, trivial, vector
from gcomp.symbolic.roots import find_signed_square

_DIVISION_ALGEBRAS = {1: "real", 2: "complex", 4: "quaternionic"}


def tabulate_elements(group: FiniteGroup) -> list[tuple[int, str, str]]:
    """Return the index, the matrix or permutation, and the description of each element."""
    matrices = group.matrices if group.rank else group.matrices.argmax(axis=1)
    return [(n, str(element.tolist()), describe_element(group, n)) for n, element in enumerate(matrices)]


def describe_element(group: FiniteGroup, index: int) -> str:
    if not index:
        return "identity"
    if is_polygon_group(group):
        turns, is_reflection = list_planar_elements(group)[index]
        return ", ".join(["mirror"] * is_reflection + [f"rotate {float(360 * turns):.4g}°"] * bool(turns))
    if not group.rank:
        return ""
    matrix = vector(group).matrices[index]
    is_reflection = np.linalg.det(matrix) < 0
    if is_reflection:
        matrix = matrix @ _get_reflection(group)
    if group.rank == 2:
        angle = round(degrees(atan2(matrix[1, 0], matrix[0, 0]))) % 360
    else:
        angle = round(degrees(np.arccos(np.clip((np.trace(matrix) + 2 - group.rank) / 2, -1, 1))))
    return ", ".join(["mirror"] * bool(is_reflection) + [f"rotate {angle}°"] * bool(angle))


def _get_reflection(group: FiniteGroup) -> np.ndarray:
    """Return the left-right reflection. A hexagonal frame's first axis is tilted by 30 degrees."""
    tilt = np.pi / 6 * group.is_oblique
    normal = np.eye(group.rank)[-1] * np.cos(tilt) + np.eye(group.rank)[0] * np.sin(tilt)
    return np.eye(group.rank) - 2 * np.outer(normal, normal)


def tabulate_irreps(group: FiniteGroup) -> list[tuple[str, int, str, str]]:
    """Return the name, the dimension, the type and the character of each irrep."""
    aliases = {create(group): f" = {create(group)}" for create in (regular, vector, trivial)}
    rows = []
    for index, irrep in enumerate(irreps(group)):
        name, algebra = f"irrep({index}){aliases.get(irrep, '')}", _DIVISION_ALGEBRAS[irrep.commutant_dim]
        rows.append((name, irrep.dim, algebra, " ".join(map(format_exact, irrep.character.tolist()))))
    return rows


def describe_sharing(sharing: Sharing) -> str:
    taps = f", {len(sharing.taps)} taps" * (len(sharing.taps) > 1)
    weights, positions = (
        format_count(sharing.weights, "weight"),
        format_count(sharing.position_count, "position"),
    )
    return f"{sharing.source} → {sharing.target}{taps}: {weights} for the {positions} between two fields"


def format_sharing_rows(sharing: Sharing) -> Iterator[str]:
    """For each component of the target: the weight at each tap, source component by source component."""
    terms: dict[tuple[int, int, int], str] = {}
    for tap, source, target, weight, coefficient in sharing.entries:
        factor = {1: "", -1: "-"}.get(coefficient, f"{format_exact(coefficient)}*")  # type: ignore[call-overload]
        terms[target, source, tap] = f"{terms.get((target, source, tap), '')}+{factor}w{weight}"
    texts = {position: text.replace("+-", "-").removeprefix("+") for position, text in terms.items()}
    width = max(map(len, texts.values()))
    for target in range(sharing.target.dim):
        filters = (
            " ".join(texts.get((target, source, tap), "0").rjust(width) for tap in range(len(sharing.taps)))
            for source in range(sharing.source.dim)
        )
        yield (" | " if len(sharing.taps) > 1 else " ").join(filters)


def tabulate_coefficients(path: CouplingPath) -> dict[str, list[str]]:
    """Map each nonzero coefficient to its `[x, y, out]` positions."""
    x, y = path.x.representation, path.y.representation
    values: dict[tuple[int, ...], str]
    if isinstance(x, Irrep) and isinstance(y, Irrep):
        squares = compute_coupling_squares(x.degree, y.degree, path.out.dim // 2)
        values = {position: _format_root(square) for position, square in squares.items()}
    else:
        nonzeros = map(tuple, np.argwhere(path.coupling).tolist())
        values = {position: format_exact(path.coupling[position]) for position in nonzeros}
    positions: dict[str, list[str]] = {}
    for position, value in values.items():
        positions.setdefault(value, []).append(str(list(position)).replace(" ", ""))
    return positions


def format_sparsity(path: CouplingPath) -> str:
    return f"{np.count_nonzero(path.coupling)} of {path.coupling.size}"


def format_exact(value: float) -> str:
    """Format `value` as the root of a fraction if it is one, and otherwise rounded."""
    square = find_signed_square(value)
    return f"≈{value:.6g}" if square is None else _format_root(square)


def _format_root(square: Fraction) -> str:
    sign, size = "-" * (square < 0), abs(square)
    root = Fraction(isqrt(size.numerator), isqrt(size.denominator))
    if root * root == size:
        return f"{sign}{root}"
    return f"{sign}√{size}" if size.denominator == 1 else f"{sign}√({size})"
