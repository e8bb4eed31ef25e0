"""Gather, tensor product and sum over incoming edges, as one kernel."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gcomp.lowering.layout import lower_relayout
from gcomp.lowering.paths import Normalization
from gcomp.lowering.tensor_product import get_graph_options
from gcomp.nn.base import add_operand, apply_optional, resolve_weight_options
from gcomp.nn.product import TensorProductBase
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import IndexType, SizeType, Value
from gcomp.runtime.checks import check_feature
from gcomp.runtime.graph import Graph, as_graph


class TensorProductConv(TensorProductBase):
    """`out[r] = sum over the edges e from s to r of TensorProduct(x[s], y[e], weight[e])`.

    The arguments are those of e3nn's `TensorProduct`, except that by default each edge has its own weights.
    An instruction is `(i_in1, i_in2, i_out, mode, has_weight)`, with a relative path weight as a sixth
    entry, or one of a built e3nn product's `instructions`, whose coefficient is kept as it is.
    """

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        instructions: Iterable[Sequence[Any]],
        in1_var: Sequence[float] | None = None,
        in2_var: Sequence[float] | None = None,
        out_var: Sequence[float] | None = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
    ) -> None:
        modes = irrep_normalization or "component", path_normalization or "element"
        options = Normalization(*modes, in1_var, in2_var, out_var)
        internal = bool(internal_weights)
        weights = resolve_weight_options(internal, internal if shared_weights is None else shared_weights)
        super().__init__((irreps_in1, irreps_in2, irreps_out), instructions, options, *weights)

    def _emit(self, builder: ProgramBuilder) -> Value:
        ends = [builder.add_input(name, SizeType(name)).name for name in ("senders", "receivers")]
        indices = [builder.add_input(end, IndexType("rows", end)) for end in ends]
        x = add_operand(builder, "x", self.irreps_in1.dim, "senders")
        x = apply_optional(builder, lower_relayout(self.irreps_in1, to_ir_mul=True), x)
        out = self._emit_product(builder, get_graph_options(self.shared_weights), x, indices)
        return apply_optional(builder, lower_relayout(self.irreps_out, to_ir_mul=False), out)

    def forward(
        self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor | None, edge_index: Graph | torch.Tensor
    ) -> torch.Tensor:
        """x is `[nodes, in1]`, y `[edges, in2]`, and weight `[edges, weight_numel]`, `[weight_numel]` if it
        is shared, or None if the module has its own or needs none. Returns `[receivers, out]`."""
        check_feature("x", x, ("nodes", self._widths[0]), x)
        check_feature("y", y, ("edges", self._widths[1]), x)
        weight = self.weight if weight is None else weight
        if weight is not None or self.weight_numel:
            rows = () if self.shared_weights else (y.shape[0],)
            check_feature("weight", weight, (*rows, self.weight_numel), x)
        graph = as_graph(edge_index, x.shape[0], y.shape[0], "edge_index", x.device)
        weights = [weight] if self.weight_numel else []
        tensors: list[Any] = [*graph.senders, *graph.receivers, x, y, *weights]
        return self._run(tensors, graph.num_edges, graph.num_nodes, graph.num_receivers)
