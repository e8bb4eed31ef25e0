"""Builds a program from a host's modules. Its inputs are the arguments of a call, and the host's weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from gcomp.algebra.expression import Expr, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.interop.modules.species import Species
from gcomp.lowering.layout import lower_relayout
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import FLAG, IndexType, SizeType, TensorType, Type, Value
from gcomp.symbolic.types import FeatureType

# The symbolic row counts. There is one set of species weights for each species in a call, or for each node.
NODES, EDGES, WEIGHT_SETS = "nodes", "edges", "weight_sets"
# Computes an input of the program in each call, from the call's dtype and species.
Loader = Callable[[torch.dtype, Species], torch.Tensor]


class Feature(NamedTuple):
    """`value` has the `ir_mul` layout of `type` or, if that is None, the host's `mul_ir` layout."""

    value: Value
    type: FeatureType | None = None


class Translator(ProgramBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.loaders: dict[str, Loader] = {}
        # The entries that translated modules have written to the host's dictionary
        self.entries: dict[str, Feature] = {}
        # The argument of the radial networks, if they are smooth functions that the program computes
        self.length: Value | None = None
        # The number of node attributes that select or mix weights
        self.attribute_count = 0
        self._named_inputs: dict[str, Value] = {}
        for symbol in (NODES, EDGES, WEIGHT_SETS):
            self.get_input(symbol, SizeType(symbol))

    def get_input(self, name: str, type: Type) -> Value:
        if name not in self._named_inputs:
            self._named_inputs[name] = self.add_input(name, type)
        return self._named_inputs[name]

    def get_flag(self, name: str) -> Value:
        return self.get_input(name, FLAG)

    def get_index(self, name: str, rows: str = EDGES, segments: str = NODES) -> Value:
        return self.get_input(name, IndexType(rows, segments))

    def read_entry(self, name: str, rows: str, width: int) -> Feature:
        """Return what a translated module wrote under `name`, or else the argument with that name."""
        return self.entries.get(name) or Feature(self.get_input(name, TensorType((rows, width))))

    def add_loaded_input(self, loader: Loader, *shape: int | str) -> Value:
        name = f"weight_{len(self.loaders)}"
        self.loaders[name] = loader
        return self.add_input(name, TensorType(shape))

    def add_weight(self, module: Any, name: str = "weight") -> Value:
        """Add an input with the flattened value that the attribute `name` of `module` has in each call."""
        width = torch.as_tensor(getattr(module, name)).numel()
        return self.add_loaded_input(partial(_load_attribute, module, name), width)

    def convert_layout(self, feature: Feature, type: FeatureType | None) -> Value:
        """Return `feature` in the `ir_mul` layout of `type` or, for None, in the `mul_ir` layout."""
        if _list_transposed_blocks(feature.type) == _list_transposed_blocks(type):
            return feature.value
        value = feature.value
        for op in (feature.type and lower_relayout(feature.type, False), type and lower_relayout(type, True)):
            value = self.apply(op, value) if op else value
        return value

    def map_columns(self, name: str, function: Callable[..., Expr], *operands: Value) -> Value:
        """Apply `function` to each column. Operands with one column, or without rows, are broadcast."""
        specs = tuple(OperandSpec(x.shape[-1], "row" if x.shape[1:] else "shared") for x in operands)  # type: ignore[arg-type]
        width = max(spec.width for spec in specs)
        reads = (read(StridedAccess(n, 0, int(spec.width > 1))) for n, spec in enumerate(specs))
        loop = make_loop(width, [(StridedAccess(len(specs), 0, int(width > 1)), function(*reads))])
        return self.apply(RowwiseOp(name, specs, (OperandSpec(width),), (loop,)), *operands, name=name)

    def add_features(self, first: Feature, second: Feature) -> Feature:
        total = self.map_columns("add", Expr.__add__, first.value, self.convert_layout(second, first.type))
        return Feature(total, first.type)

    def scale_feature(self, x: Feature, factor: Value, is_divisor: bool = False) -> Feature:
        function = Expr.__truediv__ if is_divisor else Expr.__mul__
        return Feature(self.map_columns("scale", function, x.value, factor), x.type)


def _list_transposed_blocks(type: FeatureType | None) -> list[tuple[int, int, int]]:
    """Return the offset and the shape of each block in which `ir_mul` differs from `mul_ir`."""
    summands = zip(type.offsets, type.summands) if type else ()
    return [(offset, count, irrep.dim) for offset, (count, irrep) in summands if count > 1 and irrep.dim > 1]


def _load_attribute(module: Any, name: str, dtype: torch.dtype, species: Species) -> torch.Tensor:
    value = getattr(module, name)
    if not isinstance(value, torch.Tensor):
        return next(module.parameters()).new_full((1,), value)
    value = value if value.dim() == 1 else value.flatten()
    return value if value.dtype == dtype else value.to(dtype)
