"""`norm_activation`, `dropout` and `drop_path`, which multiply each field by an invariant."""

from functools import cache
from math import sqrt
from typing import Any

import numpy as np

from gcomp.algebra.expression import Expr, StridedAccess, apply, read
from gcomp.algebra.rowwise import OperandSpec, make_loop
from gcomp.layers.framework.arguments import Probability
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import count_fields, lower_fieldwise
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, GraphInput
from gcomp.layers.geometry import norm
from gcomp.layers.global_pool import get_instance_domain
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value


@layer("dropout", aliases=("FieldDropout", "PointwiseDropout"))
def dropout(site: Site, x: Feature, p: Probability = 0.5) -> Feature:
    def lower(emit: Emitter) -> Value:
        scale = lower_fieldwise("dropout", x.type, emit.get_layout(x), lambda value, _, mask: mask * value)
        is_training = emit.query("is_training", emit.model)
        type = emit.get_type(x.domain, count_fields(x.type))
        arguments = emit.reference, emit.get_row_count(x.domain), type.shape[1], p
        options: dict[str, Any] = {"outputs": {"factors": type}, "kind": "effect", "guard": is_training}
        factors = emit.add_extern("draw_dropout_factors", *arguments, **options)
        return emit.select(is_training, emit.map(scale, x, *factors), emit.get_value(x))

    return site.feature(x.type, x.domain, lower, x, any_layout=True) if p else x


@layer("drop_path", aliases=("DropPath", "stochastic_depth", "StochasticDepth"))
def drop_path(site: Site, x: Feature, p: Probability, graph: GraphInput | None = None) -> Feature:
    samples = (
        get_instance_domain(site, x, graph, "p, g")
        if graph or x.domain.kind in ("nodes", "edges")
        else x.domain
    )

    def lower(emit: Emitter) -> Value:
        indices, is_training = (
            [emit.prepare_batch(graph, x.domain)] if graph else [],
            emit.query("is_training", emit.model),
        )
        arguments = emit.reference, emit.get_leading_shape(samples), p
        outputs = {"factors": emit.get_type(samples, 1)}
        factors = emit.add_extern(
            "draw_sample_factors", *arguments, outputs=outputs, kind="effect", guard=is_training
        )
        value = read(StridedAccess(0, 0)) * read(StridedAccess(1, 0, 0))
        inputs = x.type.dim, OperandSpec(1, 0 if graph else "row")
        scale = create_op(
            "drop_path", inputs, x.type.dim, [make_loop(x.type.dim, [(StridedAccess(2, 0), value)])]
        )
        return emit.select(is_training, emit.map(scale, x, *factors, indices=indices), emit.get_value(x))

    return site.feature(x.type, x.domain, lower, x, any_layout=True) if p else x


@layer("norm_activation", aliases=("NormActivation", "NormNonLinearity", "norm_relu"))
def norm_activation(site: Site, x: Feature) -> Feature:
    lengths, bias = norm(site, x), site.weight("bias", count_fields(x.type), deviation=0)

    def activate(value: Expr, dim: int, length: Expr, shift: Expr) -> Expr:
        return _compute_gain(dim) * apply("sigmoid", length / sqrt(dim) + shift) * value

    def lower(emit: Emitter) -> Value:
        operation = lower_fieldwise("norm_activation", x.type, emit.get_layout(x), activate, weight_count=1)
        return emit.map(operation, x, lengths, bias)

    return site.feature(x.type, x.domain, lower, x, lengths)


@cache
def _compute_gain(dim: int) -> float:
    """One over the root mean square of silu(u), where u is the root mean square of `dim` standard normals.

    In log u the density is smooth and vanishes at both ends, so a plain sum is exact to rounding.
    """
    logs = np.arange(-1280, 160) / (32 * sqrt(dim))
    u = np.exp(logs)
    density = np.exp(dim * (logs - np.expm1(2 * logs) / 2))
    # Rounded, so that the kernels do not depend on the last bit of this machine's exp.
    return round(1 / sqrt(np.average((u / (1 + np.exp(-u))) ** 2, weights=density)), 13)
