"""Groups, representations and the coefficients that follow from them. Nothing here imports torch."""

from gcomp.symbolic.groups import FiniteGroup, GroupError, cyclic, dihedral, lattice_group, symmetric
from gcomp.symbolic.o3 import (
    Irrep,
    clebsch_gordan,
    exact_clebsch_gordan,
    exact_harmonics,
    parse_irreps,
    wigner_d,
)
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.products import coupling_basis, decompose, exact_array, filter_basis, linear_basis
from gcomp.symbolic.representations import (
    FiniteRepresentation,
    frequency,
    irreps,
    quotient,
    regular,
    trivial,
    vector,
)
from gcomp.symbolic.subgroups import subgroup
from gcomp.symbolic.types import FeatureType

__all__ = [
    "FeatureType",
    "FiniteGroup",
    "FiniteRepresentation",
    "GroupError",
    "Irrep",
    "PlanarIrrep",
    "clebsch_gordan",
    "coupling_basis",
    "cyclic",
    "decompose",
    "dihedral",
    "exact_array",
    "exact_clebsch_gordan",
    "exact_harmonics",
    "filter_basis",
    "frequency",
    "irreps",
    "lattice_group",
    "linear_basis",
    "parse_irreps",
    "quotient",
    "regular",
    "subgroup",
    "symmetric",
    "trivial",
    "vector",
    "wigner_d",
]
