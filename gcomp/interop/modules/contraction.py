"""Translates MACE's symmetric contraction.

The basis that MACE stores, redundant or reduced, spans polynomials of gcomp's basis, which is smaller and
sparser. So each call first converts the weights to that basis, once for each species.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, combinations_with_replacement, product
from typing import Any

import numpy as np
import torch

from gcomp.algebra.expression import StridedAccess, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.interop.adapter import UnsupportedError, require_class
from gcomp.interop.modules.compiled import SPECIES_ROWS
from gcomp.interop.modules.kernel import PicklableOp
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import NODES, WEIGHT_SETS, Feature, Translator
from gcomp.lowering.contraction import list_irreps, lower_contraction
from gcomp.nn.base import parse_feature_type
from gcomp.symbolic.polynomials import Monomial, Polynomial, derive_polynomial_basis
from gcomp.symbolic.types import FeatureType

# The host may have rounded its basis to float32.
_NOISE = 1e-6
CONTRACTION_TOLERANCE = 2 * _NOISE


def translate_contraction(
    translator: Translator, module: Any, x: Feature, is_agnostic: bool = False
) -> Feature:
    """With `is_agnostic`, the module has one set of weights for all species."""
    require_class(module, "mace.modules.symmetric_contraction.SymmetricContraction")
    source, target = parse_feature_type(module.irreps_in), parse_feature_type(module.irreps_out)
    bases, changes = [], []
    for contraction, irrep in zip(module.contractions, list_irreps(target), strict=True):
        require_class(contraction, "mace.modules.symmetric_contraction.Contraction")
        bases.append(derive_polynomial_basis(list_irreps(source), contraction.correlation, irrep))
        stored = [contraction.U_tensors(order) for order in range(contraction.correlation, 0, -1)]
        changes.append(_solve_change_of_basis(stored, bases[-1], source, irrep.dim))
    conversion = lower_weight_conversion(changes, source.summands[0].multiplicity)
    loader = partial(_load_weights, module, PicklableOp(conversion), is_agnostic)
    width = conversion.outputs[0].width
    if is_agnostic:
        weights, indices = translator.add_loaded_input(loader, width), []
    else:
        translator.attribute_count = len(module.contractions[0].weights_max)
        weights = translator.add_loaded_input(loader, WEIGHT_SETS, width)
        indices = [translator.get_index(SPECIES_ROWS, NODES, WEIGHT_SETS)]
    op = lower_contraction(source, target, bases, [1.0] * len(bases), indexed=not is_agnostic)
    value = translator.convert_layout(x, source)
    return Feature(translator.apply(op, value, weights, indices=indices), target)


def _load_weights(
    module: Any, kernel: PicklableOp, is_agnostic: bool, _: Any, species: Species
) -> torch.Tensor:
    # `[species, polynomial, channel]`, by summand and then from the highest order down
    parts = [weight for part in module.contractions for weight in (part.weights_max, *part.weights)]
    stored = torch.cat(parts if is_agnostic else [species.select_present(x, 0) for x in parts], 1).flatten(1)
    weights = kernel.op(stored, [stored.shape[0]])
    if is_agnostic:
        return weights.flatten()
    return species.attributes @ weights if species.present is None else weights


def _solve_change_of_basis(
    stored: Sequence[torch.Tensor], basis: Sequence[Polynomial], source: FeatureType, dim: int
) -> np.ndarray:
    """Column p holds the stored polynomial p in terms of `basis`."""
    components = [(n, c) for n, irrep in enumerate(list_irreps(source)) for c in range(irrep.dim)]
    orders = range(len(stored), 0, -1)
    monomials = (m for order in orders for m in combinations_with_replacement(components, order))
    rows: dict[Monomial, int] = {monomial: row for row, monomial in enumerate(monomials)}

    derived = np.zeros((len(rows), dim, len(basis)))
    for column, polynomial in enumerate(basis):
        for component, coefficients in enumerate(polynomial):
            for monomial, coefficient in coefficients.items():
                derived[rows[monomial], component, column] = coefficient
    parts = []
    for order, tensor in zip(orders, stored):
        values = tensor.detach().cpu().double().numpy().reshape(dim, len(components) ** order, -1)
        parts.append(np.zeros((len(rows), dim, values.shape[2])))
        monomial_rows = [rows[tuple(sorted(factors))] for factors in product(components, repeat=order)]
        np.add.at(parts[-1], monomial_rows, values.swapaxes(0, 1))

    derived_matrix = derived.reshape(len(rows) * dim, -1)
    stored_matrix = np.concatenate(parts, 2).reshape(len(rows) * dim, -1)
    change = np.linalg.lstsq(derived_matrix, stored_matrix, rcond=None)[0]
    change[np.abs(change) < _NOISE] = 0
    if np.abs(derived_matrix @ change - stored_matrix).max() > _NOISE * np.abs(stored_matrix).max():
        raise UnsupportedError("its basis holds polynomials that are not equivariant")
    return change


def lower_weight_conversion(changes: Sequence[np.ndarray], channel_count: int) -> RowwiseOp:
    """Apply the matrix of each summand to every channel of its weights."""
    *offsets, count = accumulate((change.shape[1] for change in changes), initial=0)
    values = [
        combine((c, read(StridedAccess(0, p * channel_count))) for p, c in enumerate(row, offset))
        for change, offset in zip(changes, offsets)
        for row in change.tolist()
    ]
    writes = ((StridedAccess(1, q * channel_count), value) for q, value in enumerate(values))
    loops = (make_loop(channel_count, [write]) for write in writes)
    operands = (OperandSpec(count * channel_count),), (OperandSpec(len(values) * channel_count),)
    return RowwiseOp("contraction_weights", *operands, tuple(loop for loop in loops if loop.writes))
