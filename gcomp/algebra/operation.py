"""The union of the two operation types, and their serialised form."""

import hashlib
import json
from dataclasses import fields
from functools import cache
from typing import Any

from gcomp.algebra.convolution import (
    BasisVector,
    Channels,
    Convolution,
    Factorization,
    Orbit,
    PatternEntry,
    Profiles,
)
from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, intern_expr, walk
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, Write

Operation = RowwiseOp | Convolution

# Increment whenever the serialised form or its meaning changes.
ALGEBRA_VERSION = 2
# The stored keys that differ from the names of their fields. Keys feed digests, so they never change.
_FIELDS = {"row map": {"blocks": "loops", "indices": "index_count"}, "convolution": {"makes": "outputs"}}


def encode(operation: Operation) -> dict[str, Any]:
    """Return `operation` as JSON-compatible data."""
    kind = "convolution" if isinstance(operation, Convolution) else "row map"
    keys = {field: key for key, field in _FIELDS[kind].items()}
    data = {keys.get(field.name, field.name): getattr(operation, field.name) for field in fields(operation)}
    if isinstance(operation, Convolution):
        if not operation.profiles:
            del data["profiles"]
        return {"kind": kind, **data, "epilogue": operation.epilogue and encode(operation.epilogue)}
    for key in ("inputs", "outputs"):
        data[key] = [spec[:-1] if spec.class_index is None else spec for spec in data[key]]
    roots = (write.value for loop in operation.loops for write in loop.writes)
    node_ids = {expr: index for index, expr in enumerate(walk(roots))}
    data["nodes"] = [(expr.op, [node_ids[arg] for arg in expr.args], expr.data) for expr in node_ids]
    data["blocks"] = [
        (lanes, [(access, node_ids[value]) for access, value in writes]) for lanes, writes in operation.loops
    ]
    return {"kind": kind, **data}


def decode(data: dict[str, Any]) -> Operation:
    field_names = _FIELDS[data["kind"]]
    values = {field_names.get(key, key): _to_tuples(value) for key, value in data.items() if key != "kind"}
    return _decode_convolution(**values) if data["kind"] == "convolution" else _decode_rowwise_op(**values)


@cache
def compute_digest(operation: Operation) -> str:
    """Return a hash of `operation` that is stable across processes."""
    return hashlib.sha256(json.dumps(encode(operation)).encode()).hexdigest()[:16]


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list | tuple) else value


def _decode_access(data: tuple[int, ...]) -> MemoryAccess:
    return StridedAccess(*data) if len(data) == len(StridedAccess._fields) else MatmulAccess(*data)


def _decode_rowwise_op(nodes: Any, loops: Any, inputs: Any, outputs: Any, **rest: Any) -> RowwiseOp:
    exprs: list[Expr] = []
    for op, args, data in nodes:
        payload = _decode_access(data) if op == "read" else data
        exprs.append(intern_expr(op, tuple(exprs[arg] for arg in args), payload))
    return RowwiseOp(
        inputs=tuple(OperandSpec(*spec) for spec in inputs),
        outputs=tuple(OperandSpec(*spec) for spec in outputs),
        loops=tuple(
            VectorLoop(lanes, tuple(Write(_decode_access(access), exprs[value]) for access, value in writes))
            for lanes, writes in loops
        ),
        **rest,
    )


def _decode_factorization(orbits: Any, target_modes: Any) -> Factorization:
    return Factorization(
        tuple(Orbit(members, tuple(map(BasisVector._make, modes))) for members, modes in orbits),
        tuple(map(BasisVector._make, target_modes)),
    )


def _decode_convolution(entries: Any, epilogue: Any, profiles: Any = None, **rest: Any) -> Convolution:
    if profiles:
        rest["profiles"] = Profiles(profiles[0], *(_decode_factorization(*data) for data in profiles[1:]))
    rest |= {name: Channels(*rest[name]) for name in ("source", "target")}
    rest |= {name: _decode_factorization(*rest[name]) for name in ("factorization", "adjoint_factorization")}
    epilogue = epilogue and decode(epilogue)
    return Convolution(entries=tuple(map(PatternEntry._make, entries)), epilogue=epilogue, **rest)
