"""Finds a radial network, so that it can be evaluated at a few hundred knots instead of on every edge."""

from gcomp.layers.framework.operands import SHARED
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.support import limits
from gcomp.support.traversal import postorder

# These are zero from their cutoff on.
_BASES = {"bessel", "envelope"}
# Each row's result is a smooth function of that row alone.
_SMOOTH = {
    *("mlp", "linear", "concat", "select", "gaussian", "+", "-", "*", "/", "**"),
    *("silu", "gelu", "tanh", "sigmoid", "softplus", "exp", "log", "sqrt", "sin", "cos", "erf"),
}
_ZERO_PRESERVING = {"*", "/", "**", "concat", "sqrt", "sin", "erf", "tanh", "silu", "gelu"}
# A row of these depends on the species alone, if its inputs do.
_SPECIES_TABLES, _GATHERS = {"embed", "lookup"}, {"sender", "receiver"}


def find_radial_length(site: Site, radial: Feature) -> tuple[Feature, float]:
    """Return the length of which `radial` is a function, besides the species, and the cutoff past which that
    is constant."""
    features = list(postorder([radial], _list_row_inputs))
    fix = "make it from `bessel` or `envelope` of one `norm`, as in `mlp(bessel(norm(r), 8, 5.0), 64)`"
    lengths = [x for x in features if x.site.layer == "norm"]
    for feature in reversed(features):
        if feature not in lengths and not _is_smooth(feature):
            cause = "an argument of the model" if feature.site.layer == "input" else f"`{feature.site.layer}`"
            reason = f"a table needs a smooth function of length and species, but `radial` takes in {cause}"
            raise site.error(reason, fix, "radial")
    if len(lengths) != 1 or lengths[0].domain.kind != "edges":
        raise site.error("a table needs `radial` to depend on the result of one `norm`", fix, "radial")
    if pole := _find_pole(features):
        reason = f"a table starts at the length zero, where the `{pole.site.layer}` in `radial` is infinite"
        raise site.error(reason, "add a constant to the length first, or remove `tabulate=true`", "radial")
    if not _is_constant_past_cutoff(features):
        reason = "a table needs `radial` to be constant from a cutoff on, but it varies at every length"
        raise site.error(reason, "multiply it by `envelope(d, cutoff)`", "radial")
    return lengths[0], max(x.site.arguments["cutoff"] for x in features if _has_cutoff(x))


def _list_row_inputs(feature: Feature) -> list[Feature]:
    return [] if feature.site.layer == "norm" else [x for x in feature.inputs if x.domain != SHARED]


def _has_cutoff(feature: Feature) -> bool:
    return feature.site.layer in _BASES and feature.inputs[0].site.layer == "norm"


def _is_smooth(feature: Feature) -> bool:
    site = feature.site
    if site.layer in _SPECIES_TABLES:
        return site.arguments["index"].count <= limits.SORTED_INDEX
    return site.layer in _SMOOTH | _BASES | _GATHERS and site.arguments.get("activation", "silu") in _SMOOTH


def _find_pole(features: list[Feature]) -> Feature | None:
    """Return a logarithm or a reciprocal of a feature that vanishes with the length."""
    vanishing = set[Feature]()
    for feature in features:
        layer, arguments = feature.site.layer, feature.site.arguments
        vanishes = [x in vanishing for x in feature.inputs]
        is_divisor = layer == "/" and "constant" not in arguments
        is_singular = layer == "log" or is_divisor or (layer == "**" and arguments.get("constant", 0) < 0)
        if is_singular and vanishes[-1]:
            return feature
        is_sum = layer in ("+", "-") and vanishes == [True, True]
        if (
            layer == "norm"
            or is_sum
            or (layer in _ZERO_PRESERVING and any(vanishes) and "base" not in arguments)
        ):
            vanishing.add(feature)
    return None


def _is_constant_past_cutoff(features: list[Feature]) -> bool:
    """`features` are in postorder, and the last is the subject."""
    zero, constant = set[Feature](), set[Feature]()
    for feature in features:
        layer, inputs = feature.site.layer, _list_row_inputs(feature)
        is_quotient = layer == "/" and "numerator" not in feature.site.arguments
        factors = feature.inputs if layer == "*" else feature.inputs[:1] if is_quotient else ()
        if _has_cutoff(feature) or not zero.isdisjoint(factors):
            zero.add(feature)
        if feature in zero or layer in _SPECIES_TABLES or (inputs and constant.issuperset(inputs)):
            constant.add(feature)
    return features[-1] in constant
