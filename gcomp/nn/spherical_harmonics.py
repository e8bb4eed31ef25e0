"""e3nn's spherical harmonics."""

from math import pi, sqrt
from typing import Any

import torch

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.geometry import build_harmonic_polynomials, normalize_vector
from gcomp.lowering.operations import create_op
from gcomp.nn.base import ProgramModule, add_operand, flatten_batch, parse_feature_type, unflatten_batch
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import Value
from gcomp.runtime.checks import check_feature
from gcomp.runtime.schema import Schema
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.types import FeatureType

# For each normalisation, the divisor of the `component` harmonics of a degree
_DIVISORS = {
    "integral": lambda degree: sqrt(4 * pi),
    "component": lambda degree: 1.0,
    "norm": lambda degree: sqrt(2 * degree + 1),
}


class SphericalHarmonics(ProgramModule):
    """The real harmonics of a vector or, with `normalize`, of its direction: as `e3nn.o3.SphericalHarmonics`.

    `irreps_out` is a degree, a list of degrees, or irreps.
    """

    def __init__(
        self, irreps_out: Any, normalize: bool, normalization: str = "integral", irreps_in: Any = None
    ) -> None:
        super().__init__()
        if normalization not in _DIVISORS:
            raise ValueError(f"normalization should be one of {', '.join(_DIVISORS)}; got {normalization!r}")
        self.normalize, self.normalization = normalize, normalization
        self._degrees, named = _parse_degrees(irreps_out)
        is_axial = any(irrep.degree % 2 and irrep.parity == 1 for irrep in named)
        self.irreps_in = parse_feature_type(("1e" if is_axial else "1o") if irreps_in is None else irreps_in)
        if str(self.irreps_in) not in ("1o", "1e"):
            raise ValueError(f"irreps_in should be 1o or 1e, got {self.irreps_in}")
        parity = 1 if str(self.irreps_in) == "1e" else -1
        for irrep in named:
            if irrep.parity != parity**irrep.degree:
                raise ValueError(f"the harmonics of {self.irreps_in} hold no {irrep}")
        self.irreps_out = FeatureType.of((1, Irrep(degree, parity**degree)) for degree in self._degrees)
        self._define_program()

    def _get_schema(self) -> Schema:
        names = ("irreps_out", "normalize", "normalization")
        return Schema({"the module": {name: str(getattr(self, name)) for name in names}})

    def _emit(self, builder: ProgramBuilder) -> Value:
        return builder.apply(self.lower(), add_operand(builder, "x", 3))

    def lower(self) -> RowwiseOp:
        vector = [read(StridedAccess(0, axis, 0)) for axis in range(3)]
        vector = normalize_vector(vector) if self.normalize else vector
        polynomials = build_harmonic_polynomials(vector, max(self._degrees))
        values = [y / _DIVISORS[self.normalization](n) for n in self._degrees for y in polynomials[n]]
        loop = make_loop(1, ((StridedAccess(1, column, 0), value) for column, value in enumerate(values)))
        return create_op("harmonics", [3], len(values), [loop])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From `[..., 3]` to `[..., out]`."""
        check_feature("x", x, ("...", 3), x)
        (rows,), batch = flatten_batch({"x": x})
        return unflatten_batch(self._run([rows], rows.shape[0]), batch)

    def extra_repr(self) -> str:
        return f"{self.irreps_out}, normalize={self.normalize}, normalization={self.normalization!r}"


def _parse_degrees(irreps_out: Any) -> tuple[list[int], list[Irrep]]:
    """Return the degrees in order, and the irreps if `irreps_out` names any."""
    named: list[Irrep] = []
    if hasattr(irreps_out, "__index__"):
        degrees = [int(irreps_out)]
    elif type(irreps_out) in (list, tuple, range) and all(
        hasattr(entry, "__index__") for entry in irreps_out
    ):
        degrees = list(map(int, irreps_out))
    else:
        summands = parse_feature_type(irreps_out).summands
        named = [irrep for count, irrep in summands if isinstance(irrep, Irrep) for _ in range(count)]
        degrees = [irrep.degree for irrep in named]
    if min(degrees, default=-1) < 0:
        raise ValueError(f"irreps_out should name at least one degree, and none below 0; got {irreps_out!r}")
    return degrees, named
