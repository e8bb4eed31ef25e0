"""The parameters of a processor, and vectorised transcendental functions."""

from dataclasses import dataclass
from math import erfc, factorial, inf, log, nan

import numpy as np
from numpy.polynomial import chebyshev

from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.schedule.arithmetic import Arithmetic, emit_double_atanh, emit_polynomial


@dataclass(frozen=True)
class CpuTarget:
    vector_bytes: int
    register_count: int
    is_double: bool

    @property
    def lanes(self) -> int:
        return self.vector_bytes // (8 if self.is_double else 4)

    @property
    def line_size(self) -> int:
        """The number of reals in a cache line."""
        return 64 // (8 if self.is_double else 4)

    @property
    def accumulator_count(self) -> int:
        """The number of registers that can hold sums. The others hold operands."""
        return 3 * self.register_count // 4

    def count_vectors(self, length: int) -> int:
        return -(-length // self.lanes)

    def pad(self, length: int) -> int:
        return self.count_vectors(length) * self.lanes

    def get_pitch(self, length: int) -> int:
        """Pad to an odd number of vectors, so that the rows of a matrix map to all cache sets."""
        return (self.count_vectors(length) | 1) * self.lanes


class VectorArithmetic(Arithmetic):
    """Polynomial `exp`, `log` and `erf`: LLVM's intrinsics would call the C library once for each lane."""

    def exp(self, x: Value) -> Value:
        limit = 750.0 if self.is_double else 105.0  # Beyond underflow and overflow.
        mantissa, exponent = self._split_exp(_clamp(x, -limit, limit))
        half = ir.unary("floor", 0.5 * exponent)
        return mantissa * ir.unary("pow2", half) * ir.unary("pow2", exponent - half)

    def log(self, x: Value) -> Value:
        is_small = x < 2.0**-60  # Scaling makes a subnormal `x` normal.
        scaled = ir.select(is_small, x * 2.0**64, x)
        # The mantissa lies between sqrt(1/2) and sqrt(2). It takes two factors, so that both are normal.
        exponent = ir.unary("logb", scaled * 0.5**0.5)
        mantissa = scaled * ir.unary("pow2", 1.0 - exponent) * 0.25
        series = emit_double_atanh((mantissa - 1.0) / (mantissa + 1.0), 10 if self.is_double else 4)
        result = series + (exponent + ir.select(is_small, -63.0, 1.0)) * log(2)
        return ir.select(x > 0.0, ir.select(x < inf, result, x), ir.select(ir.equal(x, 0.0), -inf, nan))

    def sigmoid(self, x: Value) -> Value:
        # A subnormal power is negligible when added to 1. At the upper bound the power is infinite.
        max_exponent = 1024 if self.is_double else 128
        mantissa, exponent = self._split_exp(_clamp(0.0 - x, -max_exponent / 2, max_exponent * log(2)))
        return 1.0 / (1.0 + mantissa * ir.unary("pow2", exponent))

    def erf(self, x: Value) -> Value:
        limit, degree = (6.0, 22) if self.is_double else (4.0, 7)
        magnitude = ir.unary("abs", x)
        magnitude = ir.select(magnitude > limit, limit, magnitude)
        log_erfc = magnitude * emit_polynomial(magnitude * (2 / limit) - 1.0, _fit_log_erfc(limit, degree))
        # Subtracting the series' leading 1 analytically keeps the relative accuracy near zero.
        tail, exponent = self._split_exp(log_erfc, constant_term=0.0)
        scale = ir.unary("pow2", exponent)
        result = (1.0 - scale) - scale * tail
        return ir.select(x < 0.0, 0.0 - result, result)

    def _split_exp(self, x: Value, constant_term: float = 1.0) -> tuple[Value, Value]:
        """Return (m, n) such that exp(x) = m * 2^n, with m near 1 and n integral. A `constant_term` of 0
        gives m - 1 instead."""
        exponent = ir.unary("floor", x * (1 / log(2)) + 0.5)
        # Cody-Waite reduction: log(2) is split so that the first product is exact.
        reduced = x - exponent * 0.693359375 + exponent * 2.1219444005469058e-4
        series = [constant_term, *(1 / factorial(n) for n in range(1, 14 if self.is_double else 8))]
        return emit_polynomial(reduced, series), exponent


def _clamp(x: Value, low: float, high: float) -> Value:
    """Propagates NaN."""
    x = ir.select(x < low, low, x)
    return ir.select(x > high, high, x)


def _fit_log_erfc(limit: float, degree: int) -> list[float]:
    """Fit log(erfc(x)) / x on [0, limit], mapped to [-1, 1]. The fit is weighted by erfc(x)."""
    points = chebyshev.chebpts1(200)
    x = limit * (points + 1) / 2
    tail = np.vectorize(erfc)(x)
    fit = chebyshev.chebfit(points, np.log(tail) / x, degree, w=x * np.maximum(tail, erfc(limit) ** 0.5))
    return chebyshev.cheb2poly(fit).tolist()
