"""A call of a program as one node of autograd, whose backward pass is the program's derivative."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from math import prod
from typing import Any, Protocol

import torch
from torch.autograd import forward_ad

from gcomp.jit import workspace
from gcomp.program.builder import ProgramBuilder
from gcomp.program.derivative import derive_jvp
from gcomp.program.ir import Program, Value, extract_program
from gcomp.program.radial import list_matmul_rows
from gcomp.program.training import TrainingProgram, finish_derivative
from gcomp.runtime.python_function import Slot, create_selector, list_slots
from gcomp.runtime.runner import ProgramRunner, Tensors
from gcomp.support import torch_internals

OptionalTensors = Sequence[torch.Tensor | None]
_NO_CONTEXT: Any = nullcontext()


class Executable(Protocol):
    runner: ProgramRunner

    def run(self, tensors: list[Any], sizes: Sequence[int]) -> Tensors: ...


class Training[ExecutableType: Executable]:
    """The forward and backward programs for calls in which the tensors at `active_positions` require
    gradients."""

    def __init__(
        self,
        program: Program,
        active_positions: Sequence[int],
        define: Callable[[Program], ExecutableType],
        recomputes_messages: bool,
    ) -> None:
        self.define, self.inputs = define, list_slots(program.inputs)
        input_masks = {self.inputs[n].value: 1 << n for n in active_positions}
        self.program = TrainingProgram(program, input_masks, recomputes_messages)
        self.forward, masks = define(self.program.forward), self.program.masks
        self.outputs, self.saved = list_slots(self.program.node_outputs), list_slots(self.program.saved)
        self.result_count = len(list_slots(program.outputs))
        self.select_saved = create_selector(
            self.saved, self.inputs + list_slots(self.program.forward.outputs)
        )
        self.constant_positions = [n for n, slot in enumerate(self.outputs) if slot.value not in masks]
        # For each output that only backward programs read, the bits of the inputs that it depends on
        self.hidden_masks = {n: masks[s.value] for n, s in enumerate(self.outputs) if n >= self.result_count}
        self.has_edge_products = any(node.indices and list_matmul_rows(node) for node in program.kernels)
        # A node runs only if one of its gradients is needed.
        self.sole_input_mask = 1 << active_positions[0] if len(active_positions) == 1 else 0
        self._derivatives: dict[Hashable, Any] = {}
        self._compute_message_shapes = self.forward.runner.shapes.compile_shapes(
            list_slots(self.program.messages)
        )

    def exceeds_workspace(self, dtype: torch.dtype, sizes: Sequence[int]) -> bool:
        """Whether the saved messages would pass the bound. A traced graph gets no guard on its sizes, since
        it is right for all of them either way."""
        if not self.program.messages:
            return False
        shapes = self._compute_message_shapes((), list(map(torch_internals.get_size_hint, sizes)))
        return sum(map(prod, shapes)) * dtype.itemsize > workspace.get_workspace_limit()

    def apply(
        self, run: Callable[..., Tensors], tensors: Tensors, sizes: Sequence[int], is_direct: bool
    ) -> Tensors:
        """`run` computes `forward`. If the call `is_direct`, it has real tensors, and may save GPU
        workspaces."""
        return _ProgramFunction.apply(*tensors, (self, tuple(sizes), run, is_direct))[: self.result_count]  # type: ignore[attr-defined]

    def get_backward(self, input_mask: int, is_missing: tuple[bool, ...]) -> "_Backward":
        """`input_mask` has a bit for each required gradient, and `is_missing` an entry for each cotangent."""
        if (backward := self._derivatives.get((input_mask, is_missing))) is None:
            backward = self._derivatives[input_mask, is_missing] = _Backward(self, input_mask, is_missing)
        return backward

    def get_tangent(self, is_missing: tuple[bool, ...]) -> "_Tangent":
        if is_missing not in self._derivatives:
            self._derivatives[is_missing] = _Tangent(self, is_missing)
        return self._derivatives[is_missing]


def _create_seeds(slots: Sequence[Slot], is_missing: Sequence[bool]) -> tuple[list[Slot], dict[Value, Value]]:
    """Return a slot for the cotangent or tangent of each of `slots`, and the values of those that are
    given."""
    seeds = [Slot(Value("seed", slot.value.type)) for slot in slots]
    return seeds, {slot.value: seed.value for slot, seed, skip in zip(slots, seeds, is_missing) if not skip}


class _Backward:
    def __init__(self, training: Training[Any], input_mask: int, is_missing: tuple[bool, ...]) -> None:
        seeds, cotangents = _create_seeds(training.outputs, is_missing)
        inputs = [slot.value for n, slot in enumerate(training.inputs) if input_mask >> n & 1]
        program, gradients = training.program.derive_backward(inputs, cotangents)
        self.executable = training.define(program) if program.outputs else None
        self._select_inputs = create_selector(list_slots(program.inputs), training.saved + seeds)
        zeros = [slot for slot in training.inputs if slot.value in gradients and not gradients[slot.value]]
        self._compute_zero_shapes = training.forward.runner.shapes.compile_shapes(zeros)
        self._first_given = is_missing.index(False) if False in is_missing else 0
        slots: dict[Slot, Any] = {Slot(x): Slot(gradient or x) for x, gradient in gradients.items()}
        available = [*list_slots(program.outputs), *zeros, *seeds, None]
        self._select_gradients = create_selector([*map(slots.get, training.inputs), None], available)

    def run(self, ctx: Any, cotangents: Sequence[Any]) -> OptionalTensors:
        saved, keys = ctx.saved_tensors, ctx.projection_keys
        tensors = [*self._select_inputs((*saved[: len(saved) - len(keys)], *cotangents))]
        zeros = [cotangents[self._first_given].new_zeros(s) for s in self._compute_zero_shapes((), ctx.sizes)]
        with workspace.restore_projections(keys, saved) if keys else _NO_CONTEXT:
            # Unless the graph is retained, `tensors` now holds the last reference to each saved tensor.
            del saved
            torch_internals.release_saved_tensors(ctx)
            outputs = self.executable.run(tensors, ctx.sizes) if self.executable else ()
        return self._select_gradients((*outputs, *zeros, *cotangents, None))


class _Tangent:
    """For a program of one kernel."""

    def __init__(self, training: Training[Any], is_missing: tuple[bool, ...]) -> None:
        primal, builder = training.program.forward, ProgramBuilder()
        seeds, tangents = _create_seeds(training.inputs, is_missing)
        derive_jvp(builder, primal.nodes, tangents)
        results = [tangents.get(output) for output in primal.outputs]
        program = extract_program(f"{primal.name}_tangent", builder.nodes, filter(None, results))
        program = finish_derivative(program, primal)
        self._executable = training.define(program) if program.outputs else None
        self._select_inputs = create_selector(list_slots(program.inputs), training.inputs + seeds)
        available = [*list_slots(program.outputs), *seeds, None]
        self._select_tangents = create_selector([result and Slot(result) for result in results], available)
        self._compute_shapes = training.forward.runner.shapes.compile_shapes(training.outputs)

    def run(self, inputs: Tensors, tangents: OptionalTensors, sizes: Sequence[int]) -> Tensors:
        tensors = [*self._select_inputs((*inputs, *tangents))]
        outputs = self._executable.run(tensors, sizes) if self._executable else ()
        results = zip(self._select_tangents((*outputs, *tangents, None)), self._compute_shapes((), sizes))
        return tuple(inputs[0].new_zeros(shape) if x is None else x for x, shape in results)


def compute_input_mask(ctx: Any) -> int:
    """Return a bit for each input whose gradient the running backward pass needs. Forces need none for the
    weights, although those require gradients."""
    mask, requested_leaves = 0, _get_requested_leaves(torch_internals.get_graph_task_id())
    producer_masks: dict[Any, int] = {}
    for position, (node, output) in enumerate(ctx.next_functions):
        if node is None:
            continue
        if type(node) is ProgramNode and output in node.training.hidden_masks:
            if node not in producer_masks:
                producer_masks[node] = compute_input_mask(node)
            mask |= bool(producer_masks[node] & node.training.hidden_masks[output]) << position
        else:
            mask |= _needs_gradient(node, requested_leaves) << position
    return mask


def _needs_gradient(node: Any, requested_leaves: set[int]) -> bool:
    if requested_leaves and id(getattr(node, "variable", None)) in requested_leaves:
        return True
    try:
        return torch_internals.will_execute_node(node)
    except RuntimeError:
        requested_leaves.update(map(id, [node.variable] if hasattr(node, "variable") else []))
        return True


@lru_cache(maxsize=8)
def _get_requested_leaves(graph_task_id: int) -> set[int]:
    """The ids of those that a backward pass has met so far, since torch's exception for one is slow."""
    return set()


class _ProgramFunction(torch_internals.SingleLevelFunction):
    """Single-level, as torch's own derivative rules are. Under the public kinds of function, some nested
    forward-mode derivatives of `torch.func` are silently zero."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *tensors, (training, ctx.sizes, run, is_direct) = args
        ctx.training = training
        # Checkpointing expects the same saved tensors in each run, and the room for workspaces varies.
        is_collecting = (
            is_direct and training.has_edge_products and not torch_internals.has_saved_tensor_hooks()
        )
        with workspace.collect_projections() if is_collecting else _NO_CONTEXT as collected:
            outputs = run(tensors, ctx.sizes)
        saved = training.select_saved((*args[:-1], *outputs))
        if collected:
            projections = workspace.select_projections(collected, saved)
            saved, ctx.projection_keys = (*saved, *projections.values()), tuple(projections)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        if not is_direct and torch_internals.is_forward_ad_active():
            ctx.save_for_forward(*args[:-1])
        if training.constant_positions:
            ctx.mark_non_differentiable(*[outputs[position] for position in training.constant_positions])
        return tuple(outputs[: len(training.outputs)])

    @staticmethod
    @torch_internals.skip_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> OptionalTensors:
        is_missing = tuple([cotangent is None for cotangent in cotangents])
        training = ctx.training
        input_mask = training.sole_input_mask or compute_input_mask(ctx)
        return training.get_backward(input_mask, is_missing).run(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Tensors:
        tangent = ctx.training.get_tangent(tuple(tangent is None for tangent in tangents[:-1]))
        with torch_internals.enable_forward_ad():
            inputs = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            return tangent.run(inputs, tangents[:-1], ctx.sizes)


ProgramNode = torch_internals.get_backward_class(_ProgramFunction)
ProgramNode.projection_keys = ()
