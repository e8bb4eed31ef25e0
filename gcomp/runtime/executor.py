"""Calls a program of kernels: directly for plain tensors, and otherwise through `torch.ops.gcomp.run`."""

import base64
import json
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch

from gcomp.algebra.operation import ALGEBRA_VERSION, Operation
from gcomp.jit.launcher import DTYPES
from gcomp.program.builder import wrap_operation
from gcomp.program.ir import Program
from gcomp.program.storage import PROGRAM_VERSION, compute_program_digest, decode_program, encode_program
from gcomp.runtime.runner import ProgramRunner, Tensors, get_slot_dtype
from gcomp.runtime.shapes import get_extents
from gcomp.runtime.torch_bridge.autograd import Training
from gcomp.support import torch_internals
from gcomp.support.torch_internals import requires_dispatcher

_FORMAT = f"{PROGRAM_VERSION}.{ALGEBRA_VERSION}"
_executables: dict[str, "Executable"] = {}


def define(source: Program | Operation) -> "Executable":
    """Equal programs share one executable. An operation takes its inputs, its indices and its sizes."""
    program = source if isinstance(source, Program) else _wrap_once(source)
    digest = compute_program_digest(program)
    return _executables.get(digest) or _executables.setdefault(digest, Executable(program, digest))


_wrap_once = cache(wrap_operation)


def load_executable(serialized: str) -> "Executable":
    """Return the executable whose attribute `serialized` is this text, which may come from another
    process."""
    digest, version, _ = serialized[:64].split(":", 2)
    if version != _FORMAT:
        raise RuntimeError(
            f"the program was exported in format {version}, and this gcomp reads format {_FORMAT}; "
            "export the model again"
        )
    if digest not in _executables:
        data = json.loads(zlib.decompress(base64.urlsafe_b64decode(serialized.rpartition(":")[2])))
        _executables[digest] = define(decode_program(data))
    return _executables[digest]


class _Specialization:
    """The calls that `guard` accepts: their tensors differ only in row counts and strides."""

    def __init__(self, executable: "Executable", tensors: Tensors, guard: Callable[..., bool]) -> None:
        reference = tensors[executable.runner.reference]
        self.guard, self.placement = guard, (reference.dtype, reference.device)
        self.active_positions = tuple(n for n, tensor in enumerate(tensors) if tensor.requires_grad)
        self.run = partial(executable.runner.run, *self.placement)


class Executable:
    serialized: str

    def __init__(self, program: Program, digest: str) -> None:
        self.program, self.runner, self._digest = program, ProgramRunner(program), digest
        self._counts = (
            len(self.runner.input_slots),
            len(program.inputs) - len({s.value for s in self.runner.input_slots}),
        )
        self._specializations: dict[Hashable, _Specialization] = {}
        self._trainings: dict[Hashable, Training[Executable]] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Takes the tensors and then a list of sizes. Returns a tensor, or a tuple if there are several."""
        *tensors, sizes = arguments
        run = self.run if (len(tensors), len(sizes)) == self._counts else self.dispatch
        outputs = run(tensors, sizes)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __deepcopy__(self, memo: Any) -> "Executable":
        return self

    def run(self, tensors: list[Any], sizes: Sequence[int]) -> Tensors:
        """It may empty `tensors`. The dispatcher knows every mode, and raises every error."""
        if requires_dispatcher():
            return self.dispatch(tensors, sizes)
        specialization: _Specialization | None
        for specialization in self._specializations.values():
            if specialization.guard(*tensors):
                break
        else:
            specialization = self._specialize(tensors)
        if specialization is None or not self.runner.accepts(tensors, sizes):
            return self.dispatch(tensors, sizes)
        if specialization.active_positions and torch.is_grad_enabled():
            dtype, device = specialization.placement
            training = self.get_training(specialization.active_positions, dtype, sizes)
            run_forward = partial(training.forward.runner.run, dtype, device)
            return training.apply(run_forward, tensors, sizes, is_direct=True)
        return specialization.run(tensors, sizes)

    def dispatch(self, tensors: Tensors, sizes: Sequence[int]) -> Tensors:
        self.serialize()
        return torch.ops.gcomp.run.default(list(tensors), list(sizes), self.serialized)

    @torch_internals.run_while_tracing
    def serialize(self) -> None:
        """Set `serialized`. It holds the whole program, so a traced graph is valid in any process."""
        if not hasattr(self, "serialized"):
            data = zlib.compress(json.dumps(encode_program(self.program), separators=(",", ":")).encode())
            name = self.program.name.encode("ascii", "ignore").decode()
            self.serialized = f"{self._digest}:{_FORMAT}:{name}:{base64.urlsafe_b64encode(data).decode()}"

    def get_training(
        self, active_positions: tuple[int, ...], dtype: torch.dtype, sizes: Sequence[int]
    ) -> "Training[Executable]":
        """Messages are saved if they fit the workspace bound in a call with `dtype` and `sizes`."""
        for recomputes_messages in (False, True):
            if (key := (active_positions, recomputes_messages)) not in self._trainings:
                training = Training(self.program, active_positions, define, recomputes_messages)
                self._trainings.setdefault(key, training)
            if not (training := self._trainings[key]).exceeds_workspace(dtype, sizes):
                break
        return training

    def _specialize(self, tensors: Tensors) -> _Specialization | None:
        """Return None unless `tensors` are plain, and have the expected dtypes and constant extents."""
        if not all(map(torch_internals.has_default_dispatch_keys, tensors)):
            return None
        reference, shapes = tensors[self.runner.reference], []
        for tensor, slot in zip(tensors, self.runner.input_slots):
            shapes.append([n if isinstance(n, int) and slot.part < 2 else None for n in get_extents(slot)])
            expected = get_slot_dtype(slot, reference.dtype), reference.device, len(shapes[-1])
            if (tensor.dtype, tensor.device, tensor.dim()) != expected or reference.dtype not in DTYPES:
                return None
            if any(extent not in (None, actual) for extent, actual in zip(shapes[-1], tensor.shape)):
                return None
        # All that the guard distinguishes
        key = (
            (reference.dtype, reference.device, torch_internals.get_excluded_dispatch_keys()),
            torch_internals.list_first_positions(tensors),
            *((type(tensor), tensor.requires_grad, tensor.is_inference()) for tensor in tensors),
        )
        if key not in self._specializations and (guard := torch_internals.create_guard(tensors, shapes)):
            # A new dictionary, since another thread may be iterating over the old one.
            self._specializations = self._specializations | {key: _Specialization(self, tensors, guard)}
        return self._specializations.get(key)
