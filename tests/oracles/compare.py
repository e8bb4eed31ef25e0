"""Compares a function with its oracle, in values and derivatives."""

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}


def assert_close(actual, expected, label="values"):
    """Relative to the largest expected value."""
    assert actual.shape == expected.shape, label
    if expected.numel():
        error = (actual.detach().cpu().double() - expected.detach().cpu()).abs().max()
        assert error <= TOLERANCES[actual.dtype] * expected.abs().max().cpu(), f"{label}: off by {error:.3g}"


def compute_derivatives(function, inputs, order):
    """Return the value, then `order` levels of gradients, each of a seeded random projection of the last."""
    generator = torch.Generator().manual_seed(1)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    levels = [[function(*inputs)]]
    for remaining in reversed(range(order)):
        cotangents = [
            torch.randn(t.shape, generator=generator, dtype=torch.float32).to(t) for t in levels[-1]
        ]
        loss = sum((tensor * seed).sum() for tensor, seed in zip(levels[-1], cotangents))
        if loss.requires_grad:
            levels.append(
                torch.autograd.grad(loss, inputs, create_graph=remaining > 0, materialize_grads=True)
            )
        else:
            levels.append([torch.zeros_like(tensor) for tensor in inputs])
    return levels


def assert_matches(function, oracle, inputs, order=1, device="cpu"):
    """The oracle always runs in float64 on the CPU."""
    actual = compute_derivatives(function, [tensor.to(device) for tensor in inputs], order)
    expected = compute_derivatives(oracle, [tensor.double() for tensor in inputs], order)
    for level, tensors in enumerate(zip(actual, expected, strict=True)):
        for index, pair in enumerate(zip(*tensors, strict=True)):
            assert_close(*pair, f"derivative {level}, tensor {index}")


def assert_matches_differences(function, inputs, order):
    """Along one random direction, the derivative of this order against differences of the one before."""
    directions = [torch.randn_like(tensor) for tensor in inputs]
    cotangent = torch.randn_like(function(*inputs))

    def derivative(at, times):
        step = torch.tensor(at, dtype=torch.float64, device=cotangent.device, requires_grad=True)
        value = (function(*(x + step * d for x, d in zip(inputs, directions))) * cotangent).sum()
        for remaining in reversed(range(times)):
            (value,) = torch.autograd.grad(value, step, create_graph=remaining > 0)
        return value.item()

    # The five-point rule, whose error falls with the fourth power of the step.
    h, coefficients = 1e-3, {-2: 1, -1: -8, 1: 8, 2: -1}
    expected = sum(share * derivative(n * h, order - 1) for n, share in coefficients.items()) / (12 * h)
    assert expected != 0 and abs(derivative(0.0, order) - expected) <= 1e-7 * abs(expected)
