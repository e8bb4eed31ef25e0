"""The stored form of a program, in a built package and in the string argument of `torch.ops.gcomp.run`."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from gcomp.algebra.operation import Operation, compute_digest, decode, encode
from gcomp.program import ir
from gcomp.program.ir import ExternCall, KernelNode, Program, Value

# Raise it whenever a stored program can no longer run: when a node, an extern function or a spec changes.
PROGRAM_VERSION = 4

_TYPES: list[Any] = [ir.TensorType, ir.IndexType, ir.SizeType, ir.FlagType, ir.ObjectType]


def encode_program(program: Program) -> dict[str, Any]:
    """Return JSON data. A `ProgramCall` has no stored form."""
    operations = {compute_digest(node.operation): node.operation for node in program.kernels}
    return _encode_graph(program) | {"operations": {digest: encode(op) for digest, op in operations.items()}}


def compute_program_digest(program: Program) -> str:
    return hashlib.sha256(json.dumps(_encode_graph(program)).encode()).hexdigest()[:16]


def _encode_graph(program: Program) -> dict[str, Any]:
    numbers = {value: number for number, value in enumerate([*program.inputs, *program.producers])}

    def encode_argument(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return list(map(encode_argument, argument))
        return {"value": numbers[argument]} if isinstance(argument, Value) else argument

    def encode_node(node: ir.Node) -> Any:
        fields: tuple[Any, ...]
        if isinstance(node, KernelNode):
            fields = "kernel", compute_digest(node.operation), node.operands, node.indices, node.sizes
        else:
            assert isinstance(node, ExternCall), "a program is stored before it is partitioned"
            fields = "extern", node.function, node.arguments, node.kind, node.guard
        return encode_argument((*fields, node.outputs, node.layers))

    return {
        "name": program.name,
        "values": [(value.name, _TYPES.index(type(value.type)), *astuple(value.type)) for value in numbers],
        "inputs": encode_argument(program.inputs),
        "nodes": list(map(encode_node, program.nodes)),
        "outputs": encode_argument(program.outputs),
    }


def decode_program(data: dict[str, Any]) -> Program:
    values: list[Value] = []

    def decode_argument(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(decode_argument, argument))
        return values[argument["value"]] if isinstance(argument, dict) else argument

    values += [Value(name, _TYPES[kind](*decode_argument(fields))) for name, kind, *fields in data["values"]]
    operations: dict[str, Operation] = {digest: decode(op) for digest, op in data["operations"].items()}
    nodes = []
    for kind, target, *fields, outputs, layers in decode_argument(data["nodes"]):
        create: Callable[..., ir.Node] = KernelNode if kind == "kernel" else ExternCall
        target = operations[target] if kind == "kernel" else target
        nodes.append(create(target, *fields, outputs=outputs, layers=layers))
    inputs, outputs = decode_argument(data["inputs"]), decode_argument(data["outputs"])
    return Program(data["name"], inputs, tuple(nodes), outputs)
