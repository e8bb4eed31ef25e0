"""Shared by the modules: the base class, e3nn's notation for irreps, and reshaping to rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import SizeType, TensorType, Value
from gcomp.runtime.ops import Executable, define
from gcomp.runtime.schema import SchemaModule
from gcomp.symbolic.o3 import parse_irreps
from gcomp.symbolic.types import FeatureType


class ProgramModule(SchemaModule):
    """A module that runs a program. A subclass calls `_define_program` once `_emit` can run."""

    _executable: Executable

    def _emit(self, builder: ProgramBuilder) -> Value:
        """Add the program's inputs and nodes, and return its output."""
        raise NotImplementedError

    def _define_program(self) -> None:
        builder = ProgramBuilder()
        builder.add_input("rows", SizeType("rows"))
        output = self._emit(builder)
        self._executable = define(builder.build(type(self).__name__, [output]))

    def _run(self, tensors: list[torch.Tensor], *sizes: int) -> torch.Tensor:
        return self._executable.run(tensors, sizes)[0]

    def __getstate__(self) -> dict[str, Any]:
        # An executable belongs to a process.
        return {name: value for name, value in super().__getstate__().items() if name != "_executable"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._define_program()


def add_operand(builder: ProgramBuilder, name: str, width: int, rows: str | None = "rows") -> Value:
    """Add an input with these `rows`, or a shared one."""
    return builder.add_input(name, TensorType((rows, width) if rows else (width,)))


def apply_optional(builder: ProgramBuilder, op: RowwiseOp | None, x: Value, *others: Value) -> Value:
    return builder.apply(op, x, *others) if op else x


def parse_feature_type(irreps: Any) -> FeatureType:
    """From text, e3nn's `Irreps` or `Irrep`, or a list of irreps and (multiplicity, irrep) pairs."""
    if isinstance(irreps, FeatureType):
        return irreps
    if type(irreps) in (list, tuple):
        return parse_irreps("+".join(map(_format_summand, irreps)))
    return parse_irreps("" if irreps is None else str(irreps))


def _format_summand(entry: Any) -> str:
    match entry if type(entry) in (list, tuple) else None:
        case (count, irrep) if type(irrep) in (list, tuple) and len(irrep) == 2 and irrep[1] in (1, -1):
            return f"{count}x{irrep[0]}{'e' if irrep[1] == 1 else 'o'}"
        case (count, irrep):
            return f"{count}x{irrep}"
    return str(entry)


def resolve_weight_options(internal_weights: bool | None, shared_weights: bool | None) -> tuple[bool, bool]:
    """Apply e3nn's defaults: weights are shared, and shared weights are internal."""
    if internal_weights and shared_weights is False:
        raise ValueError("internal weights are the same for all rows, so shared_weights cannot be False")
    shared = shared_weights is None or bool(shared_weights)
    return (shared if internal_weights is None else bool(internal_weights)), shared


def flatten_batch(tensors: Mapping[str, torch.Tensor]) -> tuple[list[torch.Tensor], Sequence[int]]:
    """Broadcast the leading axes of `tensors` and flatten them. Returns the matrices and the batch shape."""
    values = list(tensors.values())
    batch = values[0].shape[:-1]
    if any(value.shape[:-1] != batch for value in values[1:]):
        try:
            batch = torch.broadcast_shapes(*[value.shape[:-1] for value in values])
        except RuntimeError:
            shapes = " and ".join(f"{name} {list(value.shape)}" for name, value in tensors.items())
            raise ValueError(f"the leading axes of {shapes} should broadcast") from None
        values = [value.expand(*batch, value.shape[-1]) for value in values]
    return [value.flatten(0, -2) if batch else value[None] for value in values], batch


def unflatten_batch(rows: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    return rows if len(batch) == 1 else rows.reshape(*batch, rows.shape[1])
