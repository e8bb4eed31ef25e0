"""Checks that a program is in SSA form, and that its nodes agree with the types of their values."""

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import get_extent, infer_shapes
from gcomp.program.ir import (
    ALIAS_FUNCTIONS,
    FLAG,
    LINEAR_ARGUMENT_COUNTS,
    ExternCall,
    IndexType,
    KernelNode,
    Program,
    ProgramCall,
    SizeType,
    TensorType,
    Value,
)


class InvalidProgramError(Exception):
    pass


def verify_program(program: Program) -> None:
    defined: set[Value] = set()

    def define(values: tuple[Value, ...]) -> None:
        for value in values:
            _require(value not in defined, f"%{value.name} is defined twice")
            defined.add(value)

    def use(values: tuple[Value, ...]) -> None:
        for value in values:
            _require(value in defined, f"%{value.name} is used before its definition")

    try:
        define(program.inputs)
        for node in program.nodes:
            use(node.inputs)
            define(node.outputs)
            match node:
                case KernelNode():
                    _verify_kernel(node)
                case ExternCall():
                    _verify_extern(node)
                case ProgramCall(callee, arguments):
                    verify_program(callee)
                    _require_types(callee.name, arguments + node.outputs, callee.inputs + callee.outputs)
        use(program.outputs)
    except InvalidProgramError as error:
        raise InvalidProgramError(f"{program.name}: {error}") from None


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidProgramError(message)


def _require_types(name: str, values: tuple[Value, ...], expected_values: tuple[Value, ...]) -> None:
    actual, expected = [value.type for value in values], [value.type for value in expected_values]
    _require(actual == expected, f"{name} expects the types {expected}, got {actual}")


def _verify_kernel(node: KernelNode) -> None:
    op = node.operation
    op.verify()
    counts = tuple(map(len, (node.operands, node.indices, node.sizes, node.outputs)))
    expected_counts = (len(op.inputs), op.index_count, len(op.size_names), len(op.outputs))
    _require(counts == expected_counts, f"{op.name} expects the counts {expected_counts}, got {counts}")
    is_sized = all(isinstance(size, int) or isinstance(size.type, SizeType) for size in node.sizes)
    _require(is_sized, f"a size of {op.name} has another type")
    for value, shape in zip(node.operands + node.outputs, infer_shapes(op, node.sizes)):
        # The row count of a grid is a formula in its sides, which the executor checks in each call.
        if not isinstance(op, RowwiseOp) and isinstance(value.type, TensorType) and len(shape) == 2:
            shape = (*value.shape[:1], shape[1])
        _require(
            value.type == TensorType(shape), f"{op.name} expects {shape} for %{value.name}: {value.type}"
        )
    for index, segment_count in zip(node.indices, node.sizes[1:]):
        expected = IndexType(get_extent(node.sizes[0]), get_extent(segment_count))
        _require(index.type == expected, f"{op.name} expects {expected} for %{index.name}: {index.type}")


def _verify_extern(node: ExternCall) -> None:
    name, arguments = node.function, node.arguments
    for flag in filter(None, [node.guard, arguments[0] if name == "select" else None]):
        _require(flag.type == FLAG, f"{name} expects a flag for %{flag.name}: {flag.type}")
    _require((node.kind == "linear") == (name in LINEAR_ARGUMENT_COUNTS), f"{name} has the kind {node.kind}")
    count = LINEAR_ARGUMENT_COUNTS.get(name, int(name in ALIAS_FUNCTIONS))
    terms = arguments[1:] if name == "select" else arguments[:count]
    _require_types(name, terms, node.outputs * len(terms))
