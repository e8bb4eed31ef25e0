"""Which nodes each layer lowers to, and which kernels of inference compute them."""

from collections import defaultdict
from typing import NamedTuple

from gcomp.algebra.operation import Operation
from gcomp.checker.model import CheckedModel
from gcomp.program.builder import get_extent
from gcomp.program.ir import ExternCall, IndexType, KernelNode, Value
from gcomp.program.passes import lower_for_inference, optimize_model
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.specialization import resolve_flags


class LoweredLayer(NamedTuple):
    """A layer's nodes before fusion, the kernels that compute them, and its calls of torch.
    `node_kernels` are those of `nodes` whose rows are the segments of an index."""

    nodes: list[KernelNode]
    kernels: list[Operation]
    torch_calls: list[str]
    node_kernels: set[KernelNode]


def attribute_nodes(model: CheckedModel) -> defaultdict[str, LoweredLayer]:
    """Return an entry for each layer's name."""
    program = optimize_model(model.build_program())
    layers: defaultdict[str, LoweredLayer] = defaultdict(lambda: LoweredLayer([], [], [], set()))
    segment_counts = {x.type.segment_count for x in program.producers if isinstance(x.type, IndexType)}
    for node in eliminate_dead_code(resolve_flags(program, {})).nodes:
        for name in node.layers:
            if isinstance(node, KernelNode):
                layers[name].nodes.append(node)
                if get_extent(node.sizes[0]) in segment_counts:
                    layers[name].node_kernels.add(node)
            elif isinstance(node, ExternCall) and node.kind == "autograd":
                layers[name].torch_calls.append(node.function)
    for kernel in lower_for_inference(program).kernels:
        for name in kernel.layers:
            layers[name].kernels.extend({kernel.operation} - set(layers[name].kernels))
    return layers


def runs_on_rows(node: KernelNode) -> bool:
    """Other nodes prepare weights or tables, at a cost that does not grow with the input."""
    return any(isinstance(size, Value) for size in node.sizes[:2])
