import re

from gcomp.symbolic.groups import LATTICE_GROUPS, FiniteGroup, cyclic, dihedral, lattice_group, symmetric

_OTHERS = [
    cyclic(5),
    dihedral(5),
    dihedral(8),
    symmetric(5),
    FiniteGroup.from_permutations("A5", [[1, 2, 3, 4, 0], [1, 2, 0, 3, 4]]),
    FiniteGroup.from_permutations("Q8", [[1, 2, 3, 0, 5, 6, 7, 4], [4, 7, 6, 5, 2, 1, 0, 3]]),
    FiniteGroup.from_matrices(
        "p23", [[[1, 0, 0], [0, -1, 0], [0, 0, -1]], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]]
    ),
]
GROUPS = {re.sub("[()]", "", group.name): group for group in [*map(lattice_group, LATTICE_GROUPS), *_OTHERS]}
