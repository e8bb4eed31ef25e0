"""Runs a whole model's program: its checks, its calls of torch, and between those its groups of kernels."""

from dataclasses import replace

from gcomp.program.ir import FLAG, ExternCall, KernelNode, Program, ProgramCall, Value
from gcomp.program.passes import distribute_model, specialize_model
from gcomp.program.passes.partition import partition_graph
from gcomp.program.passes.specialization import list_flags
from gcomp.runtime.ops import define
from gcomp.runtime.python_function import Function, compile_function
from gcomp.runtime.specializer import Specializer

_MODE_QUERIES = ("has_saved_tensor_hooks", "has_domain")


class Driver(Specializer):
    """`program` has passed `optimize_model`. `run(values, sizes)` takes its inputs, and returns its
    outputs."""

    def __init__(self, program: Program) -> None:
        self.program = program
        has_hooks, has_domain = modes = [Value(name, FLAG) for name in _MODE_QUERIES]
        queries = [ExternCall(mode.name, (), "pure", outputs=(mode,)) for mode in modes]

        def compile_body(body: Program, flags: dict[Value, bool]) -> Function:
            if flags[has_domain]:
                body = distribute_model(body, flags)
            body = specialize_model(body, flags)
            # Offloading and checkpointing can free a saved tensor only if its kernel is a node of its own.
            return _compile(body if flags[has_hooks] else partition_graph(body))

        program = replace(program, nodes=(*queries, *program.nodes))
        super().__init__(program, [*modes, *list_flags(program)], _compile, compile_body)


def _compile(program: Program) -> Function:
    def bind(node: KernelNode | ProgramCall) -> Function:
        return define(node.operation if isinstance(node, KernelNode) else node.program).run

    return compile_function(program, bind)
