"""Splits a program and its reverse derivative into a forward and a backward program, with values saved
between them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.epilogue_gradient import find_epilogue_rule
from gcomp.algebra.linearity import is_affine
from gcomp.program.builder import ProgramBuilder
from gcomp.program.derivative import compute_dependencies, derive_vjp
from gcomp.program.ir import (
    ALIAS_FUNCTIONS,
    KernelNode,
    Node,
    Program,
    SizeType,
    Value,
    extract_program,
    is_call,
)
from gcomp.program.passes import run_passes
from gcomp.program.passes.cleanup import eliminate_common_subexpressions, eliminate_dead_code
from gcomp.program.passes.epilogues import split_epilogues
from gcomp.program.radial import find_radial_networks
from gcomp.program.regions import RegionAnalysis
from gcomp.support.traversal import postorder


class TrainingProgram:
    """`program`, for calls in which the keys of `input_masks` require gradients. Each has a bit of its own.

    `forward` also returns the intermediate values that are saved. Those that depend on an active input are
    outputs of the autograd node too. So a second derivative sends their cotangents back to that node, where
    they join the first one's in a single backward program.

    Of the intermediates of a message region, only results of deep matrix products are saved: those are
    `messages`. With `recomputes_messages` none is.
    """

    def __init__(
        self, program: Program, input_masks: Mapping[Value, int], recomputes_messages: bool = False
    ) -> None:
        active = compute_dependencies(program.nodes, input_masks)
        self._program = program = split_epilogues(program, lambda node: _needs_split(node, active))
        # For each active value, the bits of the inputs that it depends on
        self.masks = compute_dependencies(program.nodes, input_masks)
        transient = RegionAnalysis(program).find_transient_values()
        messages = set() if recomputes_messages else set(filter(transient.__getitem__, transient))
        self.saved = _list_saved_values(program, self.masks, transient.keys() - messages)
        self.messages = [x for x in self.saved if x in messages]
        intermediates = [x for x in self.saved if x in program.producers and x not in program.outputs]
        self.node_outputs = program.outputs + tuple(x for x in intermediates if x in self.masks)
        constants = tuple(x for x in intermediates if x not in self.masks)
        self.forward = replace(program, outputs=self.node_outputs + constants)

    def derive_backward(
        self, inputs: Collection[Value], cotangents: Mapping[Value, Value]
    ) -> tuple[Program, dict[Value, Value | None]]:
        """Return the backward program, and the gradients as `derive_vjp` does. The program's inputs are saved
        values, `cotangents` and all size inputs. A gradient that is a cotangent is not among its outputs."""
        program, builder = self._program, ProgramBuilder(self._program)
        gradients = derive_vjp(builder, program, inputs, cotangents)
        nonzero = {value: gradient for value, gradient in gradients.items() if gradient}
        nodes = [*program.nodes, *builder.nodes]
        backward = extract_program(f"{program.name}_grad", nodes, nonzero.values(), set(self.saved))
        delay = partial(_delay_recomputation, cotangents=cotangents.values())
        backward = run_passes(backward, (eliminate_common_subexpressions, eliminate_dead_code, delay))
        gradients |= zip(nonzero, backward.outputs)
        return finish_derivative(backward, program), gradients


def finish_derivative(derivative: Program, primal: Program) -> Program:
    """Give `derivative` the size inputs of `primal`, and remove the inputs and outputs that its caller can do
    without: those that no node reads or computes."""
    sizes = [value for value in primal.inputs if isinstance(value.type, SizeType)]
    inputs = dict.fromkeys([*sizes, *(value for value in derivative.inputs if derivative.users[value])])
    outputs = dict.fromkeys(value for value in derivative.outputs if value in derivative.producers)
    return replace(derivative, inputs=tuple(inputs), outputs=tuple(outputs))


def _delay_recomputation(program: Program, cotangents: Iterable[Value]) -> Program:
    """Move each node that no cotangent reaches to just before its first use, so its outputs live briefly."""
    reached, sweep = set(cotangents), []
    for node in program.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            sweep.append(node)

    def list_producers(node: Node) -> list[Node]:
        return [program.producers[value] for value in node.inputs if value in program.producers]

    return program.replace_nodes(postorder(sweep, list_producers))


def _needs_split(node: KernelNode, active: Collection[Value]) -> bool:
    assert isinstance(node.operation, Convolution) and node.operation.epilogue
    return node.outputs[0] in active and not find_epilogue_rule(node.operation.epilogue)


def _list_gradient_inputs(node: Node, active: Collection[Value]) -> Iterable[Value]:
    """Return the values that a gradient of `node` may read."""
    if not isinstance(node, KernelNode):
        return node.outputs if is_call(node, "mark_length") else ()
    op, operands = node.operation, node.operands
    if not isinstance(op, Convolution):
        numbers = tuple(n for n, operand in enumerate(operands) if operand in active)
        return (*(x for x in operands if x not in active or not is_affine(op, numbers)), *node.indices)
    rule = op.epilogue and find_epilogue_rule(op.epilogue)
    return (*operands[:2], *((node.outputs + operands[2:])[n] for n in rule.reads)) if rule else operands


def _list_saved_values(program: Program, active: Collection[Value], recomputed: set[Value]) -> list[Value]:
    # A backward program also recomputes aliases, and the networks that may run on pairs of edges.
    recomputed |= {x for node in program.nodes if is_call(node, *ALIAS_FUNCTIONS) for x in node.outputs}
    recomputed.update(*(network.values for network in find_radial_networks(program) if network.pairing))
    active_nodes = (node for node in program.nodes if any(output in active for output in node.outputs))
    read = [value for node in active_nodes for value in _list_gradient_inputs(node, active)]
    required = postorder(read, lambda value: program.producers[value].inputs if value in recomputed else ())
    return [value for value in required if value not in recomputed and not isinstance(value.type, SizeType)]
