"""`tensor_product`: every weighted Clebsch-Gordan path from two features into a type, for any group."""

from functools import cache
from itertools import product
from math import sqrt
from typing import Annotated, Literal

import numpy as np

from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.outputs import Unreached, suggest_reachable
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site, check_type_limits
from gcomp.layers.framework.values import Feature, SpecValue, describe_value
from gcomp.layers.linear import lower_linear
from gcomp.lowering import tensor_product as lowering
from gcomp.lowering.paths import Instruction, Normalization, Operands, normalize_paths
from gcomp.program.ir import Value
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic.couplings import count_couplings
from gcomp.symbolic.types import FeatureType, Representation

# Kernel size grows with the terms of all loops, and a finite group's derivation with the dense entries.
_MAX_TERMS, _MAX_ENTRIES = 100_000, 2**24


class _Weights:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> bool | Feature:
        if not isinstance(value, bool | Feature):
            expected = "`true`, `false` or a feature"
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}")
        return value


@layer("tensor_product", aliases=("TensorProduct", "FullyConnectedTensorProduct", "bilinear"))
def tensor_product(
    site: Site,
    a: Feature,
    b: Feature,
    T: FeatureType,
    weights: Annotated[bool | Feature, _Weights()] = True,
    mode: Literal["uvw", "uvu", "uvv", "uuw", "uuu", "uvuv", "uvu_lt_v", "u_lt_vw"] = "uvw",
    irrep_normalization: Literal["component", "norm", "none"] = "component",
    path_normalization: Literal["element", "path", "none"] = "element",
    unreached: Unreached = "error",
) -> Feature:
    inputs = (a, b, weights) if isinstance(weights, Feature) else (a, b)
    site.require_one_domain(*inputs)
    depth = weights.type.dim if isinstance(weights, Feature) else 0
    if isinstance(weights, Feature):
        site.require_invariant(weights.type, "weights", "make some first, with `norm` or `mlp`")
    operands = Operands(a.type, b.type, T)
    paths = _check_path_limits(site, operands, mode, bool(weights), is_shared=not depth)
    if unreached == "error":
        _require_reached(site, operands, paths, mode)
    count = sum(operands.count_path_weights(paths))
    weight = site.weight("weight", count * (depth or 1)) if count else None
    options = Normalization(irrep_normalization, path_normalization)
    is_fused = all(operands.channels(path).loop_count == 1 for path in paths)
    if depth and not is_fused:
        check_type_limits(site.group.invariants(count), site.spans["weights"])
    form = lowering.ProductOptions(shared_weights=not depth, depth=depth * is_fused)

    def lower(emit: Emitter) -> Value:
        first, mix = _lower_stages(operands, mode, bool(weights), options, form)
        if not weight:
            return emit.map(first, a, b)
        if not isinstance(weights, Feature):
            h = emit.map(first, *(a, b, weight)[: len(first.inputs)])
            return emit.map(mix, h, weight) if mix else h
        if is_fused:
            return emit.map(first, a, b, weights, weight)
        per_row = emit.map(lower_linear(weights.type, site.group.invariants(count)), weights, weight)
        return emit.map(first, a, b, per_row)

    return site.feature(T, a.domain, lower, *inputs)


@cache
def _list_paths(operands: Operands, mode: str, has_weight: bool) -> list[Instruction]:
    """An enum value cannot contain e3nn's `<`, so `mode` spells it `_lt_`."""
    return list(operands.iter_paths(mode.replace("_lt_", "<"), has_weight))


@cache
def _lower_stages(
    operands: Operands, mode: str, has_weight: bool, options: Normalization, form: lowering.ProductOptions
) -> lowering.Stages:
    paths = _list_paths(operands, mode, has_weight)
    scales = (scale / sqrt(form.depth or 1) for scale in normalize_paths(operands, paths, options))
    paths = [path._replace(path_weight=scale) for path, scale in zip(paths, scales)]
    return lowering.lower_tensor_product(operands, paths, form if paths else form._replace(depth=0))


def _check_path_limits(
    site: Site, operands: Operands, mode: str, has_weight: bool, is_shared: bool
) -> list[Instruction]:
    if mode.endswith("w") and not has_weight and any(fields > 1 for fields, _ in operands.out.summands):
        reason = f"without weights, the mode `{mode}` would make the channels of `{operands.out}` equal"
        raise site.error(reason, "write `mode=uuu`, `mode=uvu` or `mode=uvuv`", "weights")
    too_large = site.error(
        f"this `{site.layer}` has too many paths and channels to compile",
        "use fewer or smaller summands, or a mode that works channel by channel, such as `mode=uvu`",
    )
    entries = 0
    for x, y, out in product(*([rep for _, rep in type.summands] for type in operands)):
        entries += count_couplings(x, y, out) * (x.dim * y.dim * out.dim + _MAX_ENTRIES // _MAX_TERMS)
        if entries > _MAX_ENTRIES:
            raise too_large
    paths, terms = _list_paths(operands, mode, has_weight), 0
    for path in paths:
        assert path.coupling is not None
        terms += lowering.count_loops(operands, path, is_shared) * int(np.count_nonzero(path.coupling))
    if terms > _MAX_TERMS:
        raise too_large
    return paths


def _require_reached(site: Site, operands: Operands, paths: list[Instruction], mode: str) -> None:
    a, b, target = operands

    def is_reachable(rep: Representation) -> bool:
        return any(count_couplings(x, y, rep) for _, x in a.summands for _, y in b.summands)

    reached = {path.i_out for path in paths if operands.channels(path).weights}
    for summand in (summand for index, summand in enumerate(target.summands) if index not in reached):
        rep = summand.representation
        if is_reachable(rep):
            reason = f"the mode `{mode}` cannot connect the channels of `{a}` and `{b}` to `{summand}`"
            raise site.error(reason, "change its multiplicity, or write `mode=uvw`", "T")
        reason = f"the only equivariant product of `{a}` and `{b}` into `{rep}` is zero"
        raise site.error(reason, suggest_reachable(rep, is_reachable), "T")
