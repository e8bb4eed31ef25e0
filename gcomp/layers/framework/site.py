"""The call site of a layer: it declares weights and features, and reports errors."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.algebra.sampling import SizeExpression
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.frames import infer_frame, is_frame_type, refuse_frame_type
from gcomp.layers.framework.values import Bias, Domain, Feature, Grid, LayerCall, Weight
from gcomp.program.ir import Value
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError, join_words
from gcomp.symbolic.groups import FiniteGroup, GroupError
from gcomp.symbolic.steerable import find_planar_subgroup
from gcomp.symbolic.subgroups import subgroup
from gcomp.symbolic.types import FeatureType

_BROADCAST_HINTS = {
    frozenset(("rows", "grid")): "copy each image's row to its pixels with `broadcast(row, grid)`",
    frozenset(("rows", "nodes")): "copy each graph's row to its nodes with `broadcast(row, graph)`",
}


class Site(LayerCall):
    """The interface that a layer's type rule uses."""

    def error(self, reason: str, fix: str = "", at: str = "") -> SpecError:
        """Return an error located at the argument named `at`, or at the whole call."""
        return SpecError(self.spans.get(at, self.span), reason, fix)

    def weight(
        self, name: str, *shape: int, mean: float = 0.0, deviation: float = 1.0, trained: bool = True
    ) -> Weight:
        self.builder.weight_tensors += 1
        if self.builder.weight_tensors > limits.WEIGHTS:
            raise self.error(f"a model may have at most {limits.WEIGHTS:,} tensors of weights")
        self.weights.append(Weight((*self.path, name), shape, mean, deviation, trained))
        return self.weights[-1]

    def feature(
        self,
        type: FeatureType,
        domain: Domain,
        lower: Callable[[Emitter], Value],
        *inputs: Feature,
        bias: Bias | None = None,
        any_layout: bool = False,
        is_rowwise: bool = False,
        frame: Feature | None = None,
    ) -> Feature:
        """Declare a result. It `is_rowwise` if each row depends only on the same row of `inputs`.

        Only a layer that rotates into or out of the edge frame of a vector passes that as `frame`.
        """
        if len(self.builder.features) >= limits.LAYERS:
            raise self.error(f"a model may have at most {limits.LAYERS:,} layers")
        check_type_limits(type, self.span)
        frame = frame or infer_frame(self, type, inputs, is_rowwise)
        frame = frame if is_frame_type(self.group, type) else None
        feature = Feature(type, domain, self, inputs, lower, bias, any_layout, frame)
        self.builder.features.append(feature)
        return feature

    def map_rows(
        self, type: FeatureType, lower: Callable[[], RowwiseOp], *inputs: Feature, any_layout: bool = False
    ) -> Feature:
        """Declare the result of one row-wise operation on `inputs`. `lower` creates it when it is needed."""
        return self.feature(
            type,
            inputs[0].domain,
            lambda emit: emit.map(lower(), *inputs),
            *inputs,
            any_layout=any_layout,
            is_rowwise=True,
        )

    def subgroup(self, declared: FiniteGroup, at: str) -> FiniteGroup:
        if self.group.is_spatial:
            reason = (
                f"`{self.layer}` takes subgroups of finite and planar groups only, not of {self.group.name}"
            )
            raise self.error(reason)
        try:
            if self.builder.group.is_steerable or not self.group.finite:
                return find_planar_subgroup(self.group.abstract, declared)
            return subgroup(self.group.finite, declared)
        except GroupError as error:
            raise self.error(str(error), at=at) from None

    def require_o3(self) -> None:
        """Require that all arguments have irreps of O3 or SO3."""
        if not self.group.is_spatial:
            raise self.error(f"`{self.layer}` needs the group O3 or SO3, not {self.group.name}")
        self.require_global_axes()

    def require_global_axes(self) -> None:
        """Refuse arguments in an edge frame before the type rule reads their representations."""
        for name, value in self.arguments.items():
            if isinstance(value, Feature | FeatureType):
                refuse_frame_type(self, value.type if isinstance(value, Feature) else value, name)

    def require_invariant(self, type: FeatureType, at: str, fix: str) -> None:
        if type != self.group.invariants(type.dim):
            reason = f"`{self.layer}` needs invariants (`{self.group.trivial}`), not `{type}`"
            raise self.error(reason, fix, at)

    def require_permutation(self, x: Feature, subject: str, fix: str) -> None:
        for _, representation in x.type.summands:
            if not representation.is_permutation:
                reason = f"{subject} would break the symmetry of `{representation}`"
                raise self.error(f"{reason}, whose components the group does not simply exchange", fix)

    def require_equal_groups(self, type: FeatureType, count: int, at: str) -> None:
        """Require that the argument `at`, whose value is `count`, divides each multiplicity of `type`."""
        for summand in type.summands:
            if summand.multiplicity % count:
                common = gcd(*(multiplicity for multiplicity, _ in type.summands))
                fix = f"use {join_words([n for n in range(1, common + 1) if common % n == 0], 'or')}"
                raise self.error(f"the fields of `{summand}` do not fall into {count} equal {at}", fix, at)

    def require_kind(self, x: Feature, kind: str, at: str) -> None:
        if x.domain.kind != kind:
            description = "a grid" if kind == "grid" else kind
            raise self.error(f"`{self.layer}` needs `{at}` on {description}, but it is `{x}`", at=at)

    def require_one_domain(self, first: Feature, *others: Feature) -> None:
        """Sizes that are not known statically are compared at run time."""
        for other in others:
            a, b = first.domain, other.domain
            if a.kind != b.kind:
                reason = f"`{self.layer}` cannot mix `{first}` with `{other}`: their rows differ"
                raise self.error(reason, _BROADCAST_HINTS.get(frozenset((a.kind, b.kind)), ""))
            if isinstance(a, Grid) and isinstance(b, Grid) and _are_never_equal(a, b):
                sizes = f"grid{a.format_sides()} of {first.type}", f"grid{b.format_sides()} of {other.type}"
                reason = f"`{self.layer}` cannot mix grids of different sizes: `{sizes[0]}` and `{sizes[1]}`"
                fix = "give both paths the same strides, and a padding that makes up for each kernel"
                raise self.error(reason, fix)


def _are_never_equal(a: Grid, b: Grid) -> bool:
    if a.shape and b.shape:
        return a.shape != b.shape
    return a.origin == b.origin and any(map(SizeExpression.never_equals, a.sides, b.sides))


def check_type_limits(type: FeatureType, span: Span) -> FeatureType:
    if type.dim > limits.WIDTH:
        raise SpecError(span, f"a type may be at most {limits.WIDTH:,} wide, and this is {type.dim:,}")
    if len(type.summands) > limits.SUMMANDS:
        raise SpecError(span, f"a type may have at most {limits.SUMMANDS} summands")
    return type
