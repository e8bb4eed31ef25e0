"""Merges the loops of a row-wise operation, so that common values are loaded, computed and stored once."""

from collections import Counter
from collections.abc import Callable, Sequence

from gcomp.algebra.expression import MemoryAccess
from gcomp.algebra.rowwise import VectorLoop, make_loop, varies_by_lane

# A common write saves a load and a store, a common read only a load.
_READ_AFFINITY, _WRITE_AFFINITY = 1, 2


def merge_loops(loops: Sequence[VectorLoop], fits: Callable[[VectorLoop], bool]) -> list[VectorLoop]:
    """Merge loops of equal lane count greedily, by highest affinity, while the merged loop `fits`."""
    # Lane-invariant reads are ignored: they are cheap, and almost every loop has them.
    accesses = [
        dict.fromkeys(filter(varies_by_lane, loop.reads), _READ_AFFINITY)
        | {write.destination: _WRITE_AFFINITY for write in loop.writes}
        for loop in loops
    ]
    users: dict[MemoryAccess, list[int]] = {}
    for index, loop_accesses in enumerate(accesses):
        for access in loop_accesses:
            users.setdefault(access, []).append(index)

    remaining, groups = dict(enumerate(loops)), []
    while remaining:
        group = remaining.pop(index := next(iter(remaining)))
        affinity = Counter({n: 0 for n, loop in remaining.items() if loop.lanes == group.lanes})
        seen: set[MemoryAccess] = set()
        while affinity:
            for access in accesses[index].keys() - seen:
                affinity.update({n: accesses[index][access] for n in users[access] if n in affinity})
            seen.update(accesses[index])
            index = max(affinity, key=affinity.__getitem__)
            if not fits(merged := make_loop(group.lanes, group.writes + remaining[index].writes)):
                break
            group = merged
            del remaining[index], affinity[index]
        groups.append(group)
    return groups
