"""Lowers scalar expressions to kernel values. All targets use the same formulas."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import factorial, pi

from gcomp.algebra.expression import Expr, MemoryAccess, walk
from gcomp.kernel import ir
from gcomp.kernel.ir import Value


@dataclass
class Arithmetic:
    """`is_double` is true if reals are float64, which needs longer series."""

    is_double: bool

    def evaluate(
        self, roots: Iterable[Expr], load: Callable[[MemoryAccess], Value], values: dict[Expr, Value]
    ) -> list[Value]:
        """Return the values of `roots`. `values` caches all subexpressions, and is updated."""
        roots = list(roots)
        for expr in walk(roots, values):
            values[expr] = load(expr.data) if expr.op == "read" else self.emit_node(expr, values)
        return [values[root] for root in roots]

    def emit_node(self, expr: Expr, values: dict[Expr, Value]) -> Value:
        """Return the value of `expr`, whose arguments are in `values`."""
        args = [values[arg] for arg in expr.args]
        match expr.op:
            case "constant":
                return ir.lift(expr.data, "real")
            case "sum":
                return emit_weighted_sum(zip(expr.data, args))
            case "product":
                return args[0] * args[1]
            case "maximum":
                return ir.maximum(*args)
            case "if_at_most":
                return ir.select(args[0] <= args[1], args[2], args[3])
            case "reciprocal":
                return 1.0 / args[0]
            case "sinpi" | "cospi":
                return self._emit_sinusoid(args[0], is_cosine=expr.op == "cospi")
            case "sqrt":
                return ir.unary(expr.op, args[0])
        return getattr(self, expr.op)(*args)

    def exp(self, x: Value) -> Value:
        return ir.unary("exp", x)

    def log(self, x: Value) -> Value:
        return ir.unary("log", x)

    def power(self, base: Value, exponent: Value) -> Value:
        # The select avoids 0 * -inf, so that 0 ** 0 is 1.
        return self.exp(ir.select(ir.unary("abs", exponent) <= 0.0, 0.0, exponent * self.log(base)))

    def softplus(self, x: Value) -> Value:
        # log(1 + t) = 2 atanh(t / (2 + t)) keeps its relative accuracy for small t.
        decay = self.exp(0.0 - ir.unary("abs", x))
        return ir.maximum(x, 0.0) + emit_double_atanh(decay / (2.0 + decay), 16 if self.is_double else 7)

    def sigmoid(self, x: Value) -> Value:
        return 1.0 / (1.0 + self.exp(0.0 - x))

    def erf(self, x: Value) -> Value:
        return ir.unary("erf", x)

    def tanh(self, x: Value) -> Value:
        # The quotient cancels catastrophically near zero, so the Taylor series is used there.
        magnitude = ir.unary("abs", x)
        decay = self.exp(-2.0 * magnitude)
        quotient = (1.0 - decay) / (1.0 + decay)
        series = x * emit_polynomial(x * x, _compute_tanh_series(11 if self.is_double else 5))
        return ir.select(magnitude < 0.25, series, ir.select(x < 0.0, 0.0 - quotient, quotient))

    def _emit_sinusoid(self, x: Value, is_cosine: bool) -> Value:
        """Return sin(pi x) or cos(pi x) by reduction to [-1/2, 1/2], with no library call or stack use."""
        nearest = ir.unary("floor", x + 0.5)
        reduced = 0.5 - ir.unary("abs", x - nearest) if is_cosine else x - nearest
        series = [(-1) ** (n // 2) * pi**n / factorial(n) for n in range(1, 24 if self.is_double else 14, 2)]
        parity = nearest - 2.0 * ir.unary("floor", 0.5 * nearest)
        return (1.0 - 2.0 * parity) * reduced * emit_polynomial(reduced * reduced, series)


def emit_weighted_sum(terms: Iterable[tuple[float, Value]], start: Value | None = None) -> Value:
    """Return `start` plus the sum of `weight * value`, as one chain of multiply-adds."""
    result = start
    # A term of weight 1 goes first, because it needs no multiplication to start the chain.
    for weight, value in sorted(terms, key=lambda term: term[0] != 1):
        if result is None:
            result = weight * value
        else:
            result = result - value if weight == -1 else result + weight * value
    return ir.lift(0, "real") if result is None else result


def emit_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. `coefficients` start with the constant term."""
    result = ir.lift(coefficients[-1], "real")
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def emit_double_atanh(x: Value, term_count: int) -> Value:
    """Return 2 atanh(x), which is log((1 + x) / (1 - x)), from `term_count` terms of its Taylor series."""
    return x * emit_polynomial(x * x, [2 / (2 * n + 1) for n in range(term_count)])


def _compute_tanh_series(terms: int) -> list[float]:
    """Return the coefficients of x, x^3, ..., from tanh' = 1 - tanh^2."""
    series = [Fraction(1)]
    for n in range(1, terms):
        series.append(-sum((a * b for a, b in zip(series, reversed(series))), Fraction()) / (2 * n + 1))
    return [float(coefficient) for coefficient in series]
