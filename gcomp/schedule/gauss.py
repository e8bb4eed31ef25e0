"""Gauss's complex multiplication: three matrix products instead of four, for blocks of the form

[x, y] @ [[A, B], [-B, A]] = [(x + y) A - y (A + B), (x + y) A + x (B - A)]
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np

from gcomp.algebra.convolution import BasisVector, Orbit
from gcomp.schedule.spectral import MIN_FACTOR, BlockDiagonalForm, BlockKey, Modes, Product, Terms

# For each of the three products, the coefficients of a pair of patch modes, of target modes, and of (A, B).
_PATCH = ((1, 1), (0, 1), (1, 0))
_TARGET = ((1, 1), (-1, 0), (0, 1))
_BLOCKS = ((1, 0), (1, 1), (-1, 1))


def split_complex_products(form: BlockDiagonalForm) -> BlockDiagonalForm:
    """Split each complex product of `form` into three real ones. The modes are then no longer a basis."""
    for index in list(form.products):
        if signs := _find_imaginary_signs(form, index):
            form = _split_product(form, index, signs)
    return form


def _find_imaginary_signs(form: BlockDiagonalForm, index: int) -> list[int]:
    """Return the sign of the imaginary part of each pair of patch slots, or [] for a real product."""
    rows, depth, width = form.products[index]
    counts = (sum(mode.product == index for mode in orbit.modes) for orbit in form.orbits)
    if rows > 1 or width % 2 or any(count % 2 for count in counts):
        return []

    def is_complex(slot: int, target_slot: int, sign: int) -> bool:
        a, b, c, d = (form.blocks[BlockKey(index, slot + i, target_slot + o)] for i in (0, 1) for o in (0, 1))
        return not _combine_terms((1, -sign), (a, d)) and not _combine_terms((1, sign), (b, c))

    candidates = [
        [sign for sign in (1, -1) if all(is_complex(slot, o, sign) for o in range(0, width, 2))]
        for slot in range(0, depth, 2)
    ]
    return [signs[0] for signs in candidates] if all(candidates) else []


def _split_product(form: BlockDiagonalForm, index: int, signs: list[int]) -> BlockDiagonalForm:
    _, depth, width = form.products[index]
    new_indices = range(max(form.products) + 1, max(form.products) + 4)

    def combine_modes(modes: Modes, coefficients: Iterable[tuple[int, int]], signs: list[int]) -> Modes:
        selected = [mode for mode in modes if mode.product == index]
        result = [mode for mode in modes if mode.product != index]
        pairs = zip(selected[::2], selected[1::2])
        for (real, imaginary), (new, (x, y)) in product(pairs, zip(new_indices, coefficients)):
            vector = x * np.array(real.vector) + y * signs[real.slot // 2] * np.array(imaginary.vector)
            result.append(BasisVector(new, 0, real.slot // 2, tuple(vector.tolist())))
        return tuple(result)

    blocks = {key: terms for key, terms in form.blocks.items() if key.product != index}
    for (new, coefficients), i, o in product(zip(new_indices, _BLOCKS), range(depth // 2), range(width // 2)):
        pair = (form.blocks[BlockKey(index, 2 * i, 2 * o + n)] for n in (0, 1))
        blocks[BlockKey(new, i, o)] = _combine_terms(coefficients, pair)
    products = {n: shape for n, shape in form.products.items() if n != index}
    return BlockDiagonalForm(
        tuple(Orbit(members, combine_modes(modes, _PATCH, signs)) for members, modes in form.orbits),
        combine_modes(form.target_modes, _TARGET, [1] * width),
        products | dict.fromkeys(new_indices, Product(1, depth // 2, width // 2)),
        lambda: blocks,
    )


def _combine_terms(coefficients: Iterable[int], blocks: Iterable[Terms]) -> Terms:
    """Return the linear combination of `blocks`. Factors that cancel are removed."""
    factors: defaultdict[int, float] = defaultdict(float)
    for coefficient, terms in zip(coefficients, blocks):
        for weight, factor in terms:
            factors[weight] += coefficient * factor
    return tuple((weight, factor) for weight, factor in factors.items() if abs(factor) > MIN_FACTOR)
