"""Row-wise operations over the same rows, in which later ones read the rows that earlier ones wrote."""

from typing import NamedTuple

from gcomp.algebra.rowwise import RowwiseOp


class PipelineStage(NamedTuple):
    """`op` numbers its indices as the pipeline does. `operands` has the number of each of its inputs and
    outputs among the pipeline's inputs, outputs and intermediate buffers."""

    op: RowwiseOp
    operands: tuple[int, ...]


class Pipeline(NamedTuple):
    """`interface` has the operands and sizes of a call, and no loops. Since a stage reads only the current
    row of an intermediate, a schedule may hold those for a tile of rows, in buffers of `buffer_widths`."""

    interface: RowwiseOp
    buffer_widths: tuple[int, ...]
    stages: tuple[PipelineStage, ...]

    @classmethod
    def of(cls, op: RowwiseOp) -> "Pipeline":
        return cls(op, (), (PipelineStage(op, tuple(range(len(op.tensors)))),))
