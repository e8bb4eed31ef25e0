"""The operands of pointwise layers: features, numbers, and parameters, which all rows share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from gcomp.algebra.expression import Expr, StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Rows, SpecValue, describe_value, is_number
from gcomp.lowering.operations import create_op
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic.types import FeatureType

# The domain of a `parameter`, and of a function of parameters alone. Its tensors have no row axis.
SHARED = Rows("shared", "")


class _FeatureOrNumber:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> SpecValue:
        if isinstance(value, Feature) or is_number(value):
            return value
        raise SpecError(span, f"{subject} should be a feature or a number, not {describe_value(value)}")


class _Number:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> SpecValue:
        if is_number(value):
            return value
        raise SpecError(span, f"{subject} should be a number, not {describe_value(value)}")


Operand = Annotated[Any, _FeatureOrNumber()]
Number = Annotated[float, _Number()]


def require_symmetric_function(site: Site, x: Feature, subject: str, is_odd: bool = False) -> None:
    """A function of each component commutes with permutations. An odd one commutes with signs too."""
    is_signed = all(rep.is_signed_permutation for _, rep in x.type.summands)
    if not (is_odd and is_signed):
        fix = "use `gate`, on a layer that makes `gated(T)`" + (", or the odd `tanh`" if is_signed else "")
        site.require_permutation(x, subject, fix)


def map_features(
    site: Site, type: FeatureType, lower: Callable[[], RowwiseOp], *inputs: Feature, any_layout: bool = False
) -> Feature:
    """As `Site.map_rows`, with a check of the domains, of which any may be `SHARED`."""
    on_rows = [x for x in inputs if x.domain != SHARED] or inputs
    site.require_one_domain(*on_rows)
    is_shared = [x.domain == SHARED for x in inputs]
    return site.feature(
        type,
        on_rows[0].domain,
        lambda emit: emit.map(share_operands(lower(), is_shared), *inputs),
        *inputs,
        any_layout=any_layout,
        is_rowwise=True,
    )


def adopt_group(site: Site, x: SpecValue) -> SpecValue:
    """A parameter is invariant under every subgroup, so it takes the group of the other operands."""
    if isinstance(x, Feature) and x.domain == SHARED and x.group != site.group:
        return site.feature(site.group.invariants(x.type.dim), SHARED, lambda emit: emit.get_value(x), x)
    return x


def share_operands(op: RowwiseOp, is_shared: Sequence[bool]) -> RowwiseOp:
    """Give the inputs that `is_shared` marks shared access, and the outputs too if that is all of them."""
    flags = [*is_shared, *[all(is_shared)] * len(op.outputs)]
    specs = tuple(spec._replace(access="shared") if flag else spec for spec, flag in zip(op.tensors, flags))
    return replace(op, inputs=specs[: len(op.inputs)], outputs=specs[len(op.inputs) :])


def apply_pointwise(site: Site, name: str, function: Callable[..., Expr], *operands: Any) -> Feature:
    """Apply `function` to each column. A number, or a feature of width 1, has that value in every column."""
    features = [x for x in operands if isinstance(x, Feature)]
    type = max((x.type for x in features), key=lambda type: type.dim)

    def lower() -> RowwiseOp:
        reads = (read(StridedAccess(n, 0, int(x.type.dim == type.dim))) for n, x in enumerate(features))
        value = function(*(next(reads) if isinstance(x, Feature) else x for x in operands))
        loop = make_loop(type.dim, [(StridedAccess(len(features), 0), value)])
        return create_op(name, [x.type.dim for x in features], type.dim, [loop])

    return map_features(site, type, lower, *features, any_layout=True)


def require_matching_types(site: Site, *operands: Any) -> None:
    """The features among `operands` must have one permutation type, or be a single invariant."""
    features = [x for x in operands if isinstance(x, Feature)]
    types = dict.fromkeys(x.type for x in features if x.type != site.group.invariants(1))
    if len(types) > 1:
        raise create_type_mismatch(site, *list(types)[:2])
    for x in features:
        require_symmetric_function(site, x, f"`{site.layer}`")


def create_type_mismatch(site: Site, first: FeatureType, second: FeatureType) -> SpecError:
    reason = f"`{site.layer}` needs equal types, not `{first}` and `{second}`"
    return site.error(reason, "map one to the other's type with `linear`, or join them with `concat`")
