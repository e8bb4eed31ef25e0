"""The shapes of a program's tensors, as Python expressions in a call's `sizes` and `tensors`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gcomp.backends.host import print_integer, print_tuple
from gcomp.kernel import ir
from gcomp.program.builder import get_extent
from gcomp.program.ir import Extent, ExternCall, IndexType, Program, Size, TensorType
from gcomp.runtime import extern_ops
from gcomp.runtime.python_function import Slot, list_sizes, list_slots


class ShapeAnalysis:
    """Collects all that an extent must equal, from what each kernel expects of its operands. So a call that
    meets `equations` is safe to run, even if a type of the program is wrong."""

    def __init__(self, program: Program) -> None:
        inputs = enumerate(list_sizes(program.inputs))
        self._sizes: dict[Any, Any] = {x: ir.Value("size", "index", data=f"sizes[{n}]") for n, x in inputs}
        for node in program.nodes:
            if isinstance(node, ExternCall) and list_sizes(node.outputs):
                arguments = (self._sizes.get(argument, argument) for argument in node.arguments)
                self._sizes[node.outputs[0]] = getattr(extern_ops, node.function)(*arguments)
        self._expressions: defaultdict[Extent, dict[str, None]] = defaultdict(dict)
        for size in self._sizes:
            self._equate(get_extent(size), self.print_size(size))
        for node in program.kernels:
            shapes = node.operation.shapes([self._sizes.get(size, size) for size in node.sizes])
            for value, shape in zip(node.operands + node.outputs, shapes, strict=True):
                for extent, expected in zip(value.shape, shape, strict=True):
                    self._equate(extent, print_integer(ir.lift(expected)))
            for index, segment_count in zip(node.indices, node.sizes[1:], strict=bool(node.indices)):
                assert isinstance(index.type, IndexType)
                self._equate(index.type.row_count, self.print_size(node.sizes[0]))
                self._equate(index.type.segment_count, self.print_size(segment_count))
        for position, slot in enumerate(list_slots(program.inputs)):
            for axis, extent in enumerate(get_extents(slot)):
                if isinstance(extent, str) or slot.part == 2:
                    self._equate(extent, f"tensors[{position}].shape[{axis}]{' - 1' * (slot.part == 2)}")
        self._kernel_sizes = dict.fromkeys(self.print_size(s) for node in program.kernels for s in node.sizes)

    def _equate(self, extent: Extent, expression: str) -> None:
        if isinstance(extent, int):
            self._expressions[extent][str(extent)] = None
        self._expressions[extent][expression] = None

    def print_size(self, size: Size) -> str:
        return print_integer(ir.lift(self._sizes.get(size, size)))

    def print_extent(self, extent: Extent) -> str:
        return str(extent) if isinstance(extent, int) else f"({next(iter(self._expressions[extent]))})"

    def print_shape(self, slot: Slot) -> str:
        return print_tuple(
            [self.print_extent(extent) + " + 1" * (slot.part == 2) for extent in get_extents(slot)]
        )

    @property
    def equations(self) -> list[str]:
        return [f"{first} == {other}" for first, *others in self._expressions.values() for other in others]

    @property
    def nonempty_conditions(self) -> list[str]:
        return [f"{size} > 0" for size in self._kernel_sizes]

    def compile_shapes(self, slots: Iterable[Slot]) -> Callable[[Sequence[Any], Sequence[int]], Any]:
        return compile_expression(f"[{', '.join(map(self.print_shape, slots))}]")


def get_extents(slot: Slot) -> tuple[Extent, ...]:
    """The third tensor of an index has one entry more than its extent."""
    type = slot.value.type
    if isinstance(type, IndexType):
        return (type.segment_count if slot.part == 2 else type.row_count,)
    return type.shape if isinstance(type, TensorType) else ()


def compile_expression(expression: str) -> Callable[[Sequence[Any], Sequence[int]], Any]:
    return eval(f"lambda tensors, sizes: {expression}", {})


def compile_conjunction(conditions: Iterable[str]) -> Callable[[Sequence[Any], Sequence[int]], bool]:
    return compile_expression(" and ".join(conditions) or "True")
