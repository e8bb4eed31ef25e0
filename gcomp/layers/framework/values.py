"""The compile-time values of the language."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from gcomp.algebra.sampling import SizeConstraint, SizeExpression, get_axis_names
from gcomp.program.ir import Value
from gcomp.support.diagnostics import Span
from gcomp.support.limits import NORM_EPSILON
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PLANAR_GROUPS, PlanarIrrep
from gcomp.symbolic.representations import FiniteRepresentation, trivial
from gcomp.symbolic.steerable import SteerableGroup, find_lattice_subgroup
from gcomp.symbolic.types import FeatureType, Representation


@dataclass(eq=False)
class Weight:
    """An entry of the state, drawn from a normal distribution. A running statistic is not `trained`."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    mean: float = 0.0
    deviation: float = 1.0
    trained: bool = True
    # For a running variance, the `eps` of its layer
    epsilon: float = NORM_EPSILON

    @property
    def count(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Group:
    """`finite` is the point group of a lattice, or has rank 0 and no lattice. It is None if continuous."""

    name: str
    finite: FiniteGroup | None = None
    # Whether it acts on grids by steerable filters. Only the group of a `ModelBuilder` records it.
    is_steerable: bool = field(default=False, compare=False)

    @property
    def abstract(self) -> SteerableGroup:
        """The group as the symbolic stage takes it."""
        return self.finite or self.name

    @property
    def lattice(self) -> FiniteGroup:
        """The elements that map a grid to itself: all, unless the group is steerable."""
        return self.finite if self.finite and self.finite.rank else find_lattice_subgroup(self.abstract)

    @property
    def is_hexagonal(self) -> bool:
        return bool(self.finite and self.finite.is_oblique)

    @property
    def is_planar(self) -> bool:
        """Whether it is SO2 or O2."""
        return self.name in PLANAR_GROUPS

    @property
    def is_spatial(self) -> bool:
        """Whether it is SO3 or O3."""
        return not (self.finite or self.is_planar)

    @property
    def trivial(self) -> Representation:
        if self.is_planar:
            return PlanarIrrep(self.name, 0)
        return trivial(self.finite) if self.finite else Irrep(0, 1)

    def invariants(self, count: int) -> FeatureType:
        return FeatureType.of([(count, self.trivial)])


@dataclass(frozen=True)
class Rows:
    """A row count: the number of `nodes`, `edges` or plain `rows` of `origin`.

    The rows of a plain argument are its flattened leading dimensions.
    """

    kind: str
    origin: str
    has_leading_dimensions: bool = False

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Grid:
    """A grid whose sides follow from those of the argument `origin`, which may be `declared`.

    A `hexagonal` one has rows only for the cells of its hexagon, and at the call the sides `(cells, 1)`.
    """

    origin: str
    sides: tuple[SizeExpression, ...]
    declared: tuple[int, ...] | None = None
    hexagonal: bool = False
    kind = "grid"
    has_leading_dimensions = False

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.declared and tuple(map(SizeExpression.length, self.sides, self.declared))

    @property
    def array(self) -> Grid:
        return replace(self, hexagonal=False)

    def format_sides(self) -> str:
        """Return the declared sides, or else formulas in the sides of `origin`."""
        formulas = map(SizeExpression.format, self.sides, get_axis_names(len(self.sides)))
        return f"[{', '.join(map(str, self.shape or formulas))}]"

    def __str__(self) -> str:
        return f"grid{list(self.shape) if self.shape else ''}"


Domain = Rows | Grid
# The size constraints on each axis of each input grid
Windows = dict[tuple[str, int], list[SizeConstraint]]


@dataclass
class ModelBuilder:
    """A model under construction."""

    group: Group
    features: list[Feature] = field(default_factory=list)
    windows: Windows = field(default_factory=dict)
    # Returns the `windows` of the whole model, with those of the layers that are not evaluated yet
    list_all_windows: Callable[[], Windows] = dict
    weight_tensors: int = 0


@dataclass(eq=False)
class LayerCall:
    """`path` names the layer in the state dict. `spans` holds the span of each explicit argument."""

    builder: ModelBuilder
    layer: str
    path: tuple[str, ...]
    span: Span
    spans: dict[str, Span] = field(default_factory=dict)
    # The explicit arguments, by name
    arguments: dict[str, Any] = field(default_factory=dict)
    # The group of the layer's inputs, if they have one
    acting: Group | None = None
    weights: list[Weight] = field(default_factory=list)
    # The indices of the elements of `group.lattice` that the layer does not commute with
    broken: frozenset[int] = frozenset()
    # Whether it samples a continuous symmetry, and so commutes with most elements only approximately
    is_approximate: bool = False
    # Whether it commutes with cyclic shifts of the grid, at the border too
    wraps: bool = True
    # Whether it treats pixels differently by their position, and so commutes with no shift
    depends_on_position: bool = False

    @property
    def group(self) -> Group:
        return self.acting or self.builder.group


class Bias(NamedTuple):
    """A bias with one value for each field, added to all its components."""

    unbiased: Feature
    weight: Weight


@dataclass(frozen=True, eq=False)
class Feature:
    """A tensor of the model. `lower` emits the nodes that compute it, after those of `inputs`."""

    type: FeatureType
    domain: Domain
    site: LayerCall
    inputs: tuple[Feature, ...] = field(repr=False)
    # Takes an `Emitter`, which is defined in terms of features.
    lower: Callable[[Any], Value]
    bias: Bias | None = None
    # Whether `lower` also works if the inputs and the result are all in `mul_ir` layout
    any_layout: bool = False
    # The vector in whose edge frame the `frequency(k)` fields are expressed
    frame: Feature | None = field(default=None, repr=False)

    @property
    def group(self) -> Group:
        """The spec's group, or the subgroup that this feature has been restricted to."""
        match self.type.summands:
            case ((_, FiniteRepresentation(group=group)), *_):
                return Group(group.name, group)
        return self.site.group

    def __str__(self) -> str:
        return str(self.type) if self.domain.kind == "rows" else f"{self.domain} of {self.type}"


def list_approximate_layers(features: Iterable[Feature]) -> list[str]:
    return list(dict.fromkeys(".".join(f.site.path) for f in features if f.site.is_approximate))


@dataclass(frozen=True)
class IndexInput:
    """An argument that holds one integer below `count` for each row."""

    name: str
    count: int
    domain: Rows

    def __str__(self) -> str:
        return f"{'' if self.domain.kind == 'rows' else f'{self.domain} of '}index[{self.count}]"


@dataclass(frozen=True)
class GraphInput:
    name: str

    @property
    def senders(self) -> Rows:
        return Rows("nodes", f"the senders of {self.name}")

    @property
    def receivers(self) -> Rows:
        return Rows("nodes", f"the receivers of {self.name}")

    @property
    def edges(self) -> Rows:
        return Rows("edges", self.name)

    @property
    def graphs(self) -> Rows:
        return Rows("rows", f"the batch of {self.name}")

    def __str__(self) -> str:
        return "graph"


# A string is an enum value such as `max`. A tuple is a spec's list, and a list holds a block's results.
_Constant = bool | int | float | str | FiniteGroup | FeatureType
SpecValue = _Constant | Feature | IndexInput | GraphInput | tuple["SpecValue", ...] | list["SpecValue"]


def describe_value(value: SpecValue) -> str:
    match value:
        case bool():
            return f"`{str(value).lower()}`"
        case int() | float():
            return f"the number {value:g}"
        case str():
            return f"the word `{value}`"
        case FiniteGroup():
            return f"the group `{value}`"
        case FeatureType():
            return f"the type `{value}`"
        case Feature():
            return f"a feature (`{value}`)"
        case IndexInput():
            return "an index"
        case GraphInput():
            return "a graph"
        case tuple():
            return f"a list of {len(value)}"
    return f"{len(value)} results"


def is_number(value: SpecValue) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
