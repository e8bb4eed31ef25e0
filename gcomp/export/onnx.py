"""The export to ONNX, through torch's own."""

import os

import torch
from torch import fx

from gcomp.export.models import export_model
from gcomp.runtime.model import Model
from gcomp.runtime.ports import FeatureSpec
from gcomp.support.torch_internals import disable_size_specialization, trace_assertion


def to_onnx(model: Model, path: str | os.PathLike[str], *examples: torch.Tensor) -> None:
    """Writes an ONNX file that takes any batch, and any sides unless the spec declares them.

    `examples` are the arguments of one call.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected a model built by gcomp, got a {type(model).__name__}")
    if len(examples) != len(model.inputs):
        raise TypeError(f"expected an example of each of {', '.join(model.inputs)}; got {len(examples)}")
    plain = export_model(model).eval()
    plain(*examples)
    _replace_assertions(plain)
    dynamic_shapes = [
        dict.fromkeys(_list_dynamic_axes(port, x.dim()), torch.export.Dim.DYNAMIC)
        for port, x in zip(model.inputs.values(), examples)
        if isinstance(port, FeatureSpec)
    ]
    # torch silently specialises a dimension that is 1 in the examples, so double the batch.
    doubled = tuple(torch.cat([example.detach()] * min(example.dim(), 2)) for example in examples)
    with disable_size_specialization():
        program = torch.export.export(plain, doubled, dynamic_shapes=dynamic_shapes)
        if any(map(_has_free_size_of_one, program.graph.nodes)):
            raise ValueError("the examples shrink to a side of one inside the model; give larger ones")
        torch.onnx.export(program, f=path, input_names=list(model.inputs), external_data=False, verbose=False)


def _list_dynamic_axes(port: FeatureSpec, rank: int) -> list[int]:
    if not port.windows:
        return list(range(rank - 1))
    return [0] if port.shapes else [0, *range(2, rank)]


def _replace_assertions(plain: fx.GraphModule) -> None:
    """ONNX has none, and torch would narrow the sizes by them. The first result checks them instead."""
    conditions = []
    for node in plain.graph.find_nodes(op="call_function", target=trace_assertion):
        conditions.append(node.args[0])
        plain.graph.erase_node(node)
    (output,) = plain.graph.find_nodes(op="output")
    first_result = output.all_input_nodes[0]
    with plain.graph.inserting_before(output):
        guarded = plain.graph.call_function(_guard_result, (first_result, conditions))
    output.replace_input_with(first_result, guarded)
    plain.recompile()


def _guard_result(result: torch.Tensor, conditions: list[bool | torch.SymBool]) -> torch.Tensor:
    """Adds a zero gathered at the number of failed conditions, since ONNX rejects an index out of bounds."""
    open_conditions = [condition for condition in conditions if isinstance(condition, torch.SymBool)]
    if not open_conditions:
        return result
    is_met = torch.stack([torch.full((), condition, dtype=torch.int64) for condition in open_conditions])
    failure_count = (1 - is_met).sum(0, keepdim=True).to(result.device)
    return result + result.new_zeros(1).index_select(0, failure_count)


def _has_free_size_of_one(node: fx.Node) -> bool:
    shape = getattr(node.meta.get("val"), "shape", ())
    return any(isinstance(size, torch.SymInt) and size.node.hint == 1 for size in shape)
