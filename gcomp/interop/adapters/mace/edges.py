"""Translates MACE's functions of an edge's length and its two elements: the radial embedding and ZBL."""

from collections.abc import Callable
from functools import partial
from math import pi
from typing import Any, NamedTuple

import torch

from gcomp.algebra.expression import Expr, StridedAccess, add_all, apply, if_at_most, read
from gcomp.algebra.rowwise import OperandSpec, make_loop
from gcomp.interop import devices
from gcomp.interop.adapter import get_class_path, require_class
from gcomp.interop.modules import radial
from gcomp.interop.modules.compiled import RECEIVERS, SENDERS, CompiledProgram
from gcomp.interop.modules.knots import EdgeClasses
from gcomp.interop.modules.radial_mlp import lower_pair_sum
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import EDGES, NODES, Feature, Translator
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.runtime.graph import Graph
from gcomp.support.torch_internals import assert_async

# The argument that is 1 for each edge, or 0 for one that a converted potential must ignore
EDGE_MASK = "edge_mask"
_BASES = ("mace.modules.radial.BesselBasis", "mace.modules.radial.GaussianBasis")
# The logarithm of this and its derivatives are finite in float32.
_MIN_SQUARED_RATIO = 1e-12
# ZBL's screening function has these decay rates. The others are in Angstrom, and in eV Angstrom.
_DECAY_RATES, _BOHR_RADIUS, _COULOMB_CONSTANT = (3.2, 0.9423, 0.4028, 0.2016), 0.529, 14.3996


class EdgeFeatures(NamedTuple):
    """`envelope` is None if `basis` includes it."""

    harmonics: Feature
    basis: Value
    envelope: Value | None
    mask: Value | None = None


def _transform_agnesi(length: Expr, radius_sum: Expr, a: Expr, p: Expr, q: Expr) -> Expr:
    """`1 / (1 + a u^q / (1 + u^(q - p)))`, extended evenly, since a table may have knots below zero."""
    ratio = 2 * length / radius_sum
    square = ratio * ratio
    logarithm = 0.5 * apply("log", if_at_most(square, _MIN_SQUARED_RATIO, _MIN_SQUARED_RATIO, square))
    return apply("reciprocal", 1 + a * apply("exp", q * logarithm) * apply("sigmoid", (p - q) * logarithm))


def _transform_softly(length: Expr, radius_sum: Expr, alpha: Expr) -> Expr:
    low, high = 3 / 4 * radius_sum, 4 / 3 * radius_sum
    return low + (length - low) * apply("sigmoid", alpha / (high - low) * (2 * length - low - high))


# By class path: a function of the length, the sum of the covalent radii, and these attributes
_TRANSFORMS: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    "mace.modules.radial.AgnesiTransform": (_transform_agnesi, ("a", "p", "q")),
    "mace.modules.radial.SoftTransform": (_transform_softly, ("alpha",)),
}


def describe_untranslated_embedding(module: Any) -> str | None:
    # torch gives the Chebyshev basis no gradient, so a translation would change the forces.
    parts = [(module.bessel_fn, _BASES), (getattr(module, "distance_transform", None), _TRANSFORMS)]
    unknown = (x for x, paths in parts if x is not None and get_class_path(type(x)) not in paths)
    return next((f"its {type(part).__name__} has no translation" for part in unknown), None)


def _load_radii(model: Any, transform: Any, dtype: torch.dtype, species: Species) -> torch.Tensor:
    return transform.covalent_radii[model.atomic_numbers[species.attributes.argmax(1, True)]].to(dtype)


def _translate_transform(translator: Translator, model: Any, length: Value) -> Value:
    if (transform := getattr(model.radial_embedding, "distance_transform", None)) is None:
        return length
    function, names = _TRANSFORMS[get_class_path(type(transform))]
    radii = translator.add_loaded_input(partial(_load_radii, model, transform), NODES, 1)
    indices = translator.get_index(SENDERS), translator.get_index(RECEIVERS)
    radius_sum = translator.apply(lower_pair_sum(1), radii, radii, indices=indices, name="radius_sum")
    parameters = (translator.add_weight(transform, name) for name in names)
    return translator.map_columns("transform", function, length, radius_sum, *parameters)


def translate_embedding(translator: Translator, model: Any, length: Value) -> tuple[Value, Value | None]:
    """Return the basis, and the envelope unless the basis includes it."""
    require_class(module := model.radial_embedding, "mace.modules.blocks.RadialEmbeddingBlock")
    require_class(module.cutoff_fn, "mace.modules.radial.PolynomialCutoff")
    function, cutoff, power = module.bessel_fn, float(module.cutoff_fn.r_max), int(module.cutoff_fn.p)
    is_bessel = hasattr(function, "bessel_weights")

    def compute_basis(length: Expr, weight: Expr) -> Expr:
        if is_bessel:
            return float(function.prefactor) * radial.compute_bessel(length, weight / pi)
        return apply("exp", function.coeff * ((length - weight) * (length - weight)))

    weights = translator.add_weight(function, "bessel_weights" if is_bessel else "gaussian_weights")
    basis = translator.map_columns(
        "basis", compute_basis, _translate_transform(translator, model, length), weights
    )
    ratio = translator.map_columns("ratio", lambda x: x / cutoff, length)
    compute_envelope = partial(radial.compute_polynomial_envelope, power=power)
    envelope = translator.map_columns("envelope", compute_envelope, ratio)
    if getattr(module, "apply_cutoff", True):
        return translator.scale_feature(Feature(basis), envelope).value, None
    return basis, envelope


def read_edge_features(translator: Translator, block: Any, has_envelope: bool) -> tuple[Value, Value | None]:
    """As `translate_embedding`, from the host's tensors."""
    basis = translator.read_entry("edge_feats", EDGES, block.edge_feats_irreps.dim).value
    return basis, translator.read_entry("cutoff", EDGES, 1).value if has_envelope else None


def classify_edges(graph: Graph, species: Species, is_ordered: bool) -> EdgeClasses | str:
    """By the pair of elements. A distance transform is symmetric in those, and takes the largest attribute.
    The embeddings of a non-linear block are neither, so they make the pair ordered."""
    attributes, count = species.attributes, species.attributes.shape[1]
    elements = attributes.argmax(1)
    senders, receivers = elements[graph.senders.index], elements[graph.receivers.index]
    if not is_ordered:
        low, high = torch.minimum(senders, receivers), torch.maximum(senders, receivers)
        return EdgeClasses(high * (high + 1) // 2 + low, count * (count + 1) // 2)
    if attributes.requires_grad or (species.present is None and devices.is_host_readable(attributes)):
        return "node_attrs were not one-hot, or required a gradient"
    if species.present is None:
        is_one_hot = (attributes == encode_one_hot(elements, count, attributes.dtype)).all()
        assert_async(is_one_hot, "gcomp: a table requires one-hot node_attrs; use tabulate=False")
    return EdgeClasses(senders * count + receivers, count * count)


def encode_one_hot(indices: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    return (indices[:, None] == torch.arange(count, device=indices.device)).to(dtype)


def has_translated_repulsion(model: Any) -> bool:
    module = getattr(model, "pair_repulsion_fn", None)
    return get_class_path(type(module)) == "mace.modules.radial.ZBLBasis"


def compile_repulsion(module: Any) -> CompiledProgram:
    """From `lengths`, `EDGE_MASK` and `atoms`, the result of `describe_atoms`, to each node's `energy`."""
    length, mask = (read(StridedAccess(operand, 0, 0)) for operand in range(2))
    charges, screenings, radii = ([read(StridedAccess(end, n, 0)) for end in (2, 3)] for n in range(3))
    scaled = length * add_all(screenings)
    terms = zip(module.c.tolist(), _DECAY_RATES, strict=True)
    screening = add_all(factor * apply("exp", -rate * scaled) for factor, rate in terms)
    envelope = radial.compute_polynomial_envelope(length / add_all(radii), int(module.p))
    energy = 0.5 * _COULOMB_CONSTANT * charges[0] * charges[1] / length * screening * envelope * mask
    specs = 1, 1, OperandSpec(3, 0), OperandSpec(3, 1)
    op = create_op("zbl", specs, OperandSpec(1, 1), [make_loop(1, [(StridedAccess(4, 0, 0), energy)])])
    translator = Translator()
    operands = [translator.read_entry(name, EDGES, 1).value for name in ("lengths", EDGE_MASK)]
    operands += 2 * [translator.read_entry("atoms", NODES, 3).value]
    indices = translator.get_index(SENDERS), translator.get_index(RECEIVERS)
    return CompiledProgram(
        translator, "ZBL", {"energy": Feature(translator.apply(op, *operands, indices=indices))}
    )


def describe_atoms(module: Any, numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return each atom's charge, its term of the inverse screening length, and its covalent radius."""
    charges = numbers.to(dtype)
    screenings = charges**module.a_exp / (_BOHR_RADIUS * module.a_prefactor)
    return torch.stack([charges, screenings, module.covalent_radii[numbers].to(dtype)], 1)
