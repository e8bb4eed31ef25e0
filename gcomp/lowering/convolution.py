"""Lifting, group and steerable convolution: one lowering for every finite group and pair of types."""

from collections import Counter
from dataclasses import replace
from functools import cache
from math import prod

from gcomp.algebra.convolution import BasisVector, Channels, Convolution, Factorization, Orbit, PatternEntry
from gcomp.symbolic.fourier import derive_fourier_basis, find_patch_orbits
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import FiniteRepresentation, as_finite, regular
from gcomp.symbolic.sharing import SharingPattern, count_invariants, derive_sharing_pattern
from gcomp.symbolic.stencils import IntTuple, Stencil, create_box_stencil, create_tap_representation
from gcomp.symbolic.types import Representation, Summand


def lower_convolution(
    group: FiniteGroup,
    source: Summand,
    target: Summand,
    kernel: IntTuple | Stencil,
    stride: IntTuple,
    padding: IntTuple,
    dilation: IntTuple,
) -> Convolution:
    """Return the convolution with all equivariant filters from `source` to `target`.

    `padding` is the leading padding. The caller checks that it, `stride` and `dilation` preserve the
    symmetry.
    """
    source_rep, target_rep = as_finite(source.representation), as_finite(target.representation)
    stencil = _resolve_stencil(group, kernel, target_rep)
    taps = create_tap_representation(group, stencil)
    pattern = derive_sharing_pattern(taps, source_rep, target_rep)
    if stencil.rotates_with_group:
        # The first component of a regular output has the declared filter, and the others its rotations.
        pattern = tuple(entries for entries in pattern if entries[0].tap < stencil.declared_count)
    offsets = (tuple(n * step - pad for n, step, pad in zip(tap, dilation, padding)) for tap in stencil.taps)
    return Convolution(
        name="conv",
        taps=tuple(offsets),
        stride=stride,
        divisor=(1,) * len(stride),
        source=Channels(source_rep.dim, source.multiplicity),
        target=Channels(target_rep.dim, target.multiplicity),
        weights=len(pattern),
        entries=list_pattern_entries(pattern),
        factorization=_factorize(taps, source_rep, target_rep),
        # Negation commutes with the group, so the adjoint's taps move as these do.
        adjoint_factorization=_factorize(taps, target_rep, source_rep),
    )


def list_pattern_entries(pattern: SharingPattern) -> tuple[PatternEntry, ...]:
    return tuple(
        PatternEntry(entry.tap, entry.source, entry.target, weight, entry.coefficient)
        for weight, entries in enumerate(pattern)
        for entry in entries
    )


def transpose_convolution(forward: Convolution) -> Convolution:
    """Return the transposed convolution, which scatters each source pixel through the same filter."""
    taps = tuple(tuple(-offset for offset in tap) for tap in forward.taps)
    return replace(forward, name="conv_transpose", taps=taps, stride=forward.divisor, divisor=forward.stride)


def compute_filter_variance(convolution: Convolution) -> float:
    """The mean variance of the output, away from the border, if inputs and weights have variance one."""
    squares = sum(entry.coefficient**2 for entry in convolution.entries) / prod(convolution.divisor)
    return convolution.source.fields / convolution.groups * squares / convolution.target.components


def count_filters(
    group: FiniteGroup, source: Representation, target: Representation, kernel: IntTuple | Stencil
) -> int:
    """The number of weights for each pair of fields."""
    stencil = _resolve_stencil(group, kernel, target)
    if stencil.rotates_with_group:
        return stencil.declared_count * source.dim
    return count_invariants(create_tap_representation(group, stencil), as_finite(source), as_finite(target))


def _resolve_stencil(group: FiniteGroup, kernel: IntTuple | Stencil, target: Representation) -> Stencil:
    stencil = kernel if isinstance(kernel, Stencil) else create_box_stencil(group, kernel)
    if stencil.rotates_with_group and target != regular(group):
        raise ValueError(f"{group} does not preserve this kernel, so it needs regular outputs, not {target}")
    return stencil


@cache
def _factorize(
    taps: FiniteRepresentation, source: FiniteRepresentation, target: FiniteRepresentation
) -> Factorization:
    """By Schur's lemma, a filter connects only basis vectors of the same irrep."""
    counts: Counter[int] = Counter()
    actions = find_patch_orbits(taps, source)
    orbits = tuple(Orbit(members, list_basis_vectors(action, counts)) for members, action in actions)
    return Factorization(orbits, list_basis_vectors(target, Counter()))


def list_basis_vectors(action: FiniteRepresentation, counts: Counter[int]) -> tuple[BasisVector, ...]:
    """Return the Fourier basis of `action`. Each irrep copy takes the next column in `counts`."""
    vectors: list[BasisVector] = []
    for irrep, rows in derive_fourier_basis(action):
        vectors += (BasisVector(irrep, n, counts[irrep], tuple(row)) for n, row in enumerate(rows.tolist()))
        counts[irrep] += 1
    return tuple(vectors)
