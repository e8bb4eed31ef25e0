"""Representations of finite groups."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from gcomp.symbolic.groups import FiniteGroup, Generators, GroupError, Matrix, generate_group, make_read_only
from gcomp.symbolic.irreducible import derive_irrep_matrices
from gcomp.symbolic.planar import PlanarIrrep, compute_frequency_matrices, list_planar_elements
from gcomp.symbolic.subgroups import list_cosets, subgroup


class RepresentationSpec(NamedTuple):
    """A representation as a spec spells it, independent of the group, so it can be rebuilt in a subgroup."""

    kind: str
    argument: Any = None


@dataclass(frozen=True)
class FiniteRepresentation:
    """`matrices[g]` is orthogonal, and acts on a column of components. Equal matrices make equal types."""

    group: FiniteGroup
    name: str = field(compare=False)
    matrices: np.ndarray = field(compare=False, repr=False)
    spec: RepresentationSpec = field(default=RepresentationSpec(""), compare=False, repr=False)
    _content: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrices", make_read_only(self.matrices + 0.0))
        object.__setattr__(self, "_content", self.matrices.tobytes())

    @property
    def dim(self) -> int:
        return self.matrices.shape[1]

    @property
    def character(self) -> np.ndarray:
        self.group.require_listed()
        return np.einsum("gii->g", self.matrices)

    def get_matrix(self, element: Matrix) -> np.ndarray:
        """Return the representation matrix of the group element `element`."""
        if self.group.is_listed:
            return self.matrices[self.group.index_by_matrix[element]]
        return np.ones((1, 1)) if self.is_trivial else np.array(element, float)

    @property
    def is_trivial(self) -> bool:
        return self.dim == 1 and self.is_permutation

    @cached_property
    def is_permutation(self) -> bool:
        return bool(np.isin(self.matrices, (0, 1)).all())

    @cached_property
    def is_signed_permutation(self) -> bool:
        return bool(np.isin(self.matrices, (-1, 0, 1)).all())

    @property
    def commutant_dim(self) -> int:
        """The number of independent maps to itself: 1, 2 or 4 for a real, complex or quaternionic irrep."""
        return round((self.character**2).mean())

    def __str__(self) -> str:
        return self.name


@cache
def trivial(group: FiniteGroup) -> FiniteRepresentation:
    return FiniteRepresentation(
        group, "trivial", np.ones((len(group.elements), 1, 1)), RepresentationSpec("trivial")
    )


@cache
def regular(group: FiniteGroup) -> FiniteRepresentation:
    """The representation with one component for each element: g maps component h to g h."""
    matrices = build_permutation_matrices(group.products)
    return FiniteRepresentation(group, "regular", matrices, RepresentationSpec("regular"))


@cache
def quotient(group: FiniteGroup, part: FiniteGroup) -> FiniteRepresentation:
    """The representation with one component for each coset h H of the subgroup `part`: g maps it to g h H."""
    cosets = list_cosets(group, part)
    coset_indices = np.argsort(cosets.ravel()) // part.order
    name = "trivial" if len(cosets) == 1 else "regular" if part.order == 1 else f"quotient({part})"
    matrices = build_permutation_matrices(coset_indices[group.products[:, cosets[:, 0]]])
    return FiniteRepresentation(group, name, matrices, RepresentationSpec("quotient", part.definition))


def build_permutation_matrices(images: np.ndarray) -> np.ndarray:
    """Return the permutation matrices with which each g maps component c to `images[g, c]`."""
    return np.eye(images.shape[1])[images].swapaxes(1, 2)


@cache
def vector(group: FiniteGroup) -> FiniteRepresentation:
    """The defining representation."""
    name = get_vector_name(group)
    return FiniteRepresentation(group, name, group.orthogonal_matrices, RepresentationSpec("vector"))


@cache
def frequency(group: FiniteGroup, k: int) -> FiniteRepresentation:
    """The rotation by `k` times each element's angle. It has two components even where it is reducible."""
    matrices = compute_frequency_matrices(group, k)
    if k == 0 or (k == 1 and group.rank):
        return vector(group) if k else trivial(group)
    return FiniteRepresentation(group, f"frequency({k})", matrices, RepresentationSpec("frequency", k))


@cache
def pseudoscalar(group: FiniteGroup) -> FiniteRepresentation:
    """The sign that reflections negate."""
    if group.rank:
        signs = np.sign(np.linalg.det(group.matrices))
    else:
        signs = np.array([-1 if is_reflection else 1 for _, is_reflection in list_planar_elements(group)])
    name = "pseudoscalar" if (signs < 0).any() else "trivial"
    return FiniteRepresentation(group, name, signs.reshape(-1, 1, 1), RepresentationSpec("pseudoscalar"))


def get_vector_name(group: FiniteGroup) -> str:
    return "vector" if group.rank else "defining"


@cache
def irreps(group: FiniteGroup) -> tuple[FiniteRepresentation, ...]:
    """All real irreps, the trivial one first."""
    indexed = list(enumerate(derive_irrep_matrices(group)))[1:]
    nontrivial = (
        FiniteRepresentation(group, f"irrep({k})", m, RepresentationSpec("irrep", k)) for k, m in indexed
    )
    return (trivial(group), *nontrivial)


def create_representation(group: FiniteGroup, recipe: RepresentationSpec) -> FiniteRepresentation:
    if recipe.kind == "quotient":
        return quotient(group, subgroup(group, generate_group(Generators(*recipe.argument))))
    if recipe.kind == "irrep":
        index, count = recipe.argument, len(irreps(group))
        if not 0 <= index < count:
            raise GroupError(f"{group} has the irreps 0 to {count - 1}, and no irrep({index})")
        return irreps(group)[index]
    if recipe.kind == "frequency":
        return frequency(group, recipe.argument)
    constructors = {"trivial": trivial, "regular": regular, "vector": vector, "pseudoscalar": pseudoscalar}
    return constructors[recipe.kind](group)


def get_planar_spec(irrep: PlanarIrrep) -> RepresentationSpec:
    return (
        RepresentationSpec("frequency", irrep.frequency)
        if irrep.frequency
        else RepresentationSpec(str(irrep))
    )


def create_planar_irrep(group: str, recipe: RepresentationSpec) -> PlanarIrrep:
    if recipe.kind not in ("trivial", "pseudoscalar", "frequency"):
        raise GroupError(f"{group} has no type `{recipe.kind}`")
    return PlanarIrrep(
        group, recipe.argument or 0, -1 if (group, recipe.kind) == ("O2", "pseudoscalar") else 1
    )


def as_finite(representation: object) -> FiniteRepresentation:
    assert isinstance(representation, FiniteRepresentation)
    return representation
