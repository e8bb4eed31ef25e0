"""Four group convolutions of side 3 with ReLUs between, beside torch's on the expanded filters."""

from collections.abc import Iterator

from torch import nn

import gcomp
from bench.grids import generate_grid_cases
from bench.measure import Case, Settings
from bench.reference_models.lattice import ExpandedConv, compute_regular_indices
from gcomp.symbolic.groups import lattice_group

_DEPTH = 4
# Group, fields, batch, side.
_SHAPES = [
    ("p4m", 16, 8, 32),
    ("p4m", 32, 8, 32),
    ("p4m", 64, 8, 16),
    ("p4m", 23, 5, 27),
    ("p4", 32, 8, 32),
    ("p432", 8, 1, 16),
    ("p432", 16, 1, 12),
    ("pm3m", 8, 1, 12),
]

_SPEC = """
group {group}
feature T = {fields} * regular
model Stack(x: grid of T) {{
    repeat {repeats} {{ x = x |> conv(T, kernel=3, padding=1, bias=false) |> relu }}
    return conv(x, T, kernel=3, padding=1, bias=false)
}}
"""


def create_stacks(group_name: str, field_count: int) -> tuple[nn.Module, nn.Module]:
    """gcomp's model and the reference model, with independent weights."""
    model = gcomp.loads(_SPEC.format(group=group_name, fields=field_count, repeats=_DEPTH - 1)).Stack()
    indices = compute_regular_indices(lattice_group(group_name).elements, 3)
    convs = [ExpandedConv(indices, field_count, field_count, bias=False, padding=1) for _ in range(_DEPTH)]
    return model, nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU(True))][:-1])


def generate_cases(settings: Settings) -> Iterator[Case]:
    for name, fields, batch, side in _SHAPES:
        group = lattice_group(name)
        (ours, reference), sides = create_stacks(name, fields), [side] * group.rank
        shape = f"{fields} fields, {'x'.join(map(str, [batch, *sides]))}"
        yield from generate_grid_cases(
            f"{name} stack", shape, ours, reference, (batch, fields * group.order, *sides), settings
        )
