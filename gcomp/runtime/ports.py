"""The types of a model's arguments and results: their widths, their slices and how the group acts on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch

from gcomp.algebra.sampling import SizeConstraint, SizeExpression
from gcomp.runtime.lattice import create_hexagon_mask, rotate_grid, shift_grid, transform_hexagon
from gcomp.symbolic.groups import Generators, Matrix, build_permutation_matrix, generate_group
from gcomp.symbolic.o3 import Irrep, parse_irreps, wigner_d
from gcomp.symbolic.planar import PLANAR_GROUPS, build_planar_matrix
from gcomp.symbolic.representations import (
    RepresentationSpec,
    create_planar_irrep,
    create_representation,
    frequency,
)


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """`text` is the type as a spec writes it. This class itself describes a graph."""

    name: str
    text: str

    def act(self, element: Any, value: Any) -> Any:
        """The value after a group element has acted. Graphs and indices are invariant."""
        return value

    def __repr__(self) -> str:
        return f"<{self.text}>"


@dataclass(frozen=True, repr=False)
class IndexSpec(TensorSpec):
    count: int


@dataclass(frozen=True, repr=False)
class FeatureSpec(TensorSpec):
    """Each summand is a multiplicity, a representation's name and its dimension.

    A grid has `windows` for each axis, and if its size is declared, the `shapes` that it may have.
    Under a finite group, `generators` are those of the spec's group and of the subgroup that still acts here.
    Except under O3 and SO3, each summand has one of `representations`. `exact_elements` are those that keep
    the grids of a steerable model, or those of a finite subgroup of SO2 or O2.
    """

    group: str
    summands: tuple[tuple[int, str, int], ...]
    width: int
    windows: tuple[tuple[SizeConstraint, ...], ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    generators: tuple[Generators, ...] = ()
    representations: tuple[RepresentationSpec, ...] = ()
    hexagonal: bool = False
    exact_elements: tuple[Any, ...] = ()

    @property
    def slices(self) -> tuple[slice, ...]:
        """The channels of each summand, which are laid out as `[multiplicity, component]`."""
        ends = accumulate((fields * dim for fields, _, dim in self.summands), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(ends))

    @property
    def elements(self) -> list[Any]:
        """The elements that act exactly here: indices in the spec's group, or a continuous one's matrices."""
        if self.exact_elements:
            return list(self.exact_elements)
        if not self.generators:
            raise ValueError(f"{self.group} has no list of elements")
        group, subgroup = map(generate_group, self.generators)
        return sorted(group.index_by_matrix[matrix] for matrix in subgroup.elements)

    def act(
        self,
        element: Any,
        value: torch.Tensor,
        shift: Sequence[int] | None = None,
        boundary: Literal["zeros", "circular"] = "zeros",
    ) -> torch.Tensor:
        """`element` is an index for a finite group, a permutation for one with no lattice, or an orthogonal
        matrix for a continuous one. For SO2 and O2 it may be an angle in radians.

        A grid is rotated about its centre, and then moved by `shift`. A rotation that does not map pixels to
        pixels interpolates."""
        if not self.windows and value.dim() != 2 and value.shape[-1:] == (self.width,):
            return self.act(element, value.reshape(-1, self.width), shift).reshape(value.shape)
        if (
            value.dim() != 2 + len(self.windows)
            or value.shape[1] != self.width
            or (self.hexagonal and not is_odd_square(value.shape[2:]))
        ):
            raise ValueError(f"a tensor of shape {list(value.shape)} is no `{self.text}` of {self.group}")
        if shift is not None and len(shift) != len(self.windows):
            raise ValueError(f"a shift of `{self.text}` has {len(self.windows)} entries, got {list(shift)}")
        if self.generators:
            subgroup, matrix = generate_group(self.generators[-1]), self._get_element_matrix(element)
            matrices = [create_representation(subgroup, s).get_matrix(matrix) for s in self.representations]
            is_steered = self.windows and not subgroup.rank
            rotation = frequency(subgroup, 1).get_matrix(matrix) if is_steered else np.array(matrix)
        elif self.group in PLANAR_GROUPS:
            rotation = _validate_orthogonal(element, self.group)
            matrices = [create_planar_irrep(self.group, s).get_matrix(rotation) for s in self.representations]
        else:
            rotation = _validate_orthogonal(element, self.group)
            matrices = [wigner_d(_parse_irrep(name), rotation) for _, name, _ in self.summands]
        if self.windows:
            value = self._transform_pixels(rotation, value, shift, boundary)
        parts = []
        for action, columns, (multiplicity, _, dim) in zip(matrices, self.slices, self.summands):
            fields = value[:, columns].unflatten(1, (multiplicity, dim))
            parts.append(torch.einsum("ij,bfj...->bfi...", value.new_tensor(action), fields).flatten(1, 2))
        return torch.cat(parts, dim=1)

    def _get_element_matrix(self, element: Any) -> Matrix:
        if len(self.generators) == 1:
            return self._match_planar_element(element)
        group, subgroup = map(generate_group, self.generators)
        array, points = np.asarray(element), len(group.elements[0])
        if not group.rank and array.shape == (points,):
            matrix = build_permutation_matrix(array.tolist())
        elif not group.is_listed:
            raise ValueError(f"an element of {group} is a permutation of {points} points, got {element}")
        elif array.ndim or array.item() not in range(group.order):
            raise ValueError(f"the elements of {group} are numbered 0 to {group.order - 1}, got {element}")
        else:
            matrix = group.elements[int(array)]
        if subgroup.is_listed and matrix not in subgroup.index_by_matrix:
            raise ValueError(
                f"only {subgroup} acts on this `{self.text}`, and the element {element} is not in it"
            )
        return matrix

    def _match_planar_element(self, element: Any) -> Matrix:
        """Return the element of a finite subgroup of SO2 or O2 that equals the angle or matrix `element`."""
        subgroup, rotation = generate_group(self.generators[0]), _validate_orthogonal(element, "O2")
        for matrix, planar in zip(subgroup.elements, frequency(subgroup, 1).matrices):
            if np.allclose(planar, rotation, rtol=0, atol=1e-6):
                return matrix
        raise ValueError(f"only {subgroup} acts on this `{self.text}`, and {element} is not in it")

    def _transform_pixels(
        self, matrix: np.ndarray, grid: torch.Tensor, shift: Sequence[int] | None, boundary: str
    ) -> torch.Tensor:
        if boundary not in (allowed := ("zeros",) if self.hexagonal else ("zeros", "circular")):
            raise ValueError(f"the boundary should be {' or '.join(allowed)}, got {boundary!r}")
        grid = transform_hexagon(matrix, grid) if self.hexagonal else rotate_grid(matrix, grid)
        if shift is None:
            return grid
        grid = shift_grid(grid, shift, boundary == "circular")
        if not self.hexagonal:
            return grid
        return grid.masked_fill(~create_hexagon_mask(grid.shape[-1], grid.device), 0)


def is_odd_square(sides: Sequence[int]) -> bool:
    return sides[0] == sides[1] and sides[0] % 2 == 1


def decode_port(data: dict[str, Any]) -> TensorSpec:
    if "summands" not in data:
        return IndexSpec(**data) if "count" in data else TensorSpec(**data)
    fields = {key: _convert_to_tuples(value) for key, value in data.items()}
    fields["windows"] = tuple(
        tuple(SizeConstraint(layer, SizeExpression(*side), *rest) for layer, side, *rest in axis)
        for axis in fields["windows"]
    )
    fields["generators"] = tuple(Generators(*group) for group in fields["generators"])
    fields["representations"] = tuple(RepresentationSpec(*spec) for spec in fields["representations"])
    return FeatureSpec(**fields)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value


def _parse_irrep(name: str) -> Irrep:
    irrep = parse_irreps(name).summands[0].representation
    assert isinstance(irrep, Irrep)
    return irrep


def _validate_orthogonal(element: Any, group: str) -> np.ndarray:
    matrix = torch.as_tensor(element, dtype=torch.float64).numpy(force=True)
    size = int(group[-1])
    if size == 2 and not matrix.ndim:
        matrix = build_planar_matrix(matrix.item())
    if matrix.shape != (size, size) or not np.allclose(matrix @ matrix.T, np.eye(size), atol=1e-4):
        raise ValueError(
            f"an element of {group} is an orthogonal {size}x{size} matrix, got {matrix.tolist()}"
        )
    if group.startswith("S") and np.linalg.det(matrix) < 0:
        raise ValueError(f"an element of {group} is a rotation, but this matrix mirrors")
    return matrix
