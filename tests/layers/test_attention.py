"""`attention`, FiLM and SwiGLU, against their formulas."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gcomp.cli.verification import verify_model
from gcomp.support.diagnostics import SpecError
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.specs import assert_equivariant, build_program, check_model, create_model, draw_normal, format_spec


def attend(q, k, v, heads, key_widths=None, value_widths=None):
    """On `[..., token, channel]`. The widths are those of the summands, each of which the heads divide."""

    def split_heads(x, widths):
        return torch.cat([part.unflatten(-1, (heads, -1)) for part in x.split(widths or x.shape[-1], -1)], -1)

    q, k = split_heads(q, key_widths), split_heads(k, key_widths)
    logits = torch.einsum("...ihc,...jhc->...hij", q, k) / q.shape[-1] ** 0.5
    result = torch.einsum("...hij,...jhc->...ihc", logits.softmax(-1), split_heads(v, value_widths))
    parts = result.split([width // heads for width in value_widths or v.shape[-1:]], -1)
    return torch.cat([part.flatten(-2) for part in parts], -1)


def create_self_attention():
    return create_model("p4", "x: 4 * regular", "attention(x, 2 * x, x, 2)")


def test_attention_over_pixels_takes_sums_of_types(device):
    def oracle(*grids):
        return attend(*(x.flatten(2).mT for x in grids), 2, [8, 4], [2, 4]).mT.unflatten(2, (2, 3))

    keys = "grid of 2 * regular + 2 * vector"
    ports = f"q: {keys}, k: {keys}, v: grid of 2 * trivial + 2 * vector"
    model = create_model("p4", ports, "attention(q, k, v, heads=2)")
    assert_matches(model, oracle, [draw_normal(2, width, 2, 3) for width in (12, 12, 6)], 1, device)


@pytest.mark.parametrize("shape", [(3, 16), (2, 3, 16), (2, 1, 3, 16), (0, 3, 16)])
def test_attention_over_the_last_leading_dimension_has_third_derivatives(shape):
    assert_matches(create_self_attention(), lambda x: attend(x, 2 * x, x, 2), [draw_normal(*shape)], 3)


def test_pixels_attend_to_tokens(reference):
    def oracle(x, k, v):
        return attend(x.flatten(2).mT, k, v, 2).mT.unflatten(2, (2, 2))

    model = create_model(
        "p4m", "x: grid of 2 * vector, k: 2 * vector, v: 4 * regular", "attention(x, k, v, 2)"
    )
    x, k, v = draw_normal(3, 4, 2, 2), draw_normal(3, 5, 4), draw_normal(3, 5, 32)
    assert_matches(model, oracle, [x, k, v])
    assert_equivariant(model, x, k, v)
    with pytest.raises(ValueError, match=r"one batch shape, but gets \[3\] from x and \[1\] from k"):
        model(x, k[:1], v[:1])
    with pytest.raises(ValueError, match=r"gets \[3, 5\] from k and \[5, 3\] from v"):
        model(x, k, v.transpose(0, 1))


@pytest.mark.parametrize(
    ("group", "port", "type", "shape"),
    [
        ("p4m", "grid of regular", "4 * regular + 2 * vector", (2, 8, 2, 3)),
        ("p6", "grid of regular", "4 * vector", (1, 6, 3, 3)),
        ("O3", "2x0e + 2x1o", "2x0e + 4x1o", (4, 8)),
    ],
)
def test_attention_between_linear_maps_is_equivariant(reference, group, port, type, shape):
    call = f"attention(linear(x, {type}), linear(x, {type}), linear(x, {type}), 2) |> linear"
    assert_equivariant(create_model(group, f"x: {port}", call), draw_normal(*shape))


def test_a_first_derivative_runs_the_fused_kernels():
    model, x = create_self_attention(), draw_normal(2, 3, 16).requires_grad_()
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    names = {event.name for event in profile.events()}
    assert any("flash_attention" in name and "backward" in name for name in names)
    assert "aten::softmax" not in names


def test_transforms_checkpoints_and_compilation_agree(reference):
    model, x, direction = create_self_attention(), draw_normal(2, 3, 16), draw_normal(2, 3, 16)

    def oracle(x):
        return attend(x, 2 * x, x, 2)

    assert_close(*(torch.func.jvp(f, (x,), (direction,))[1] for f in (model, oracle)))
    assert_close(torch.vmap(model)(x), oracle(x))
    assert_matches(lambda x: checkpoint(model, x, use_reentrant=False), oracle, [x], 2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(*(compute_derivatives(f, [x], 1)[1][0] for f in (compiled, oracle)))


@pytest.mark.parametrize(
    ("port", "call", "message"),
    [
        ("grid of 3 * regular", "attention(x, x, x, 2)", "do not fall into 2 equal"),
        ("grid of regular", "attention(x, linear(x, vector), x)", "invariant logits"),
        ("grid[4, 4] of regular", "attention(x, x, pool(x, max, 2))", "different sizes"),
        ("grid of regular", "attention(x, global_pool(x, mean), x)", "attend before pooling"),
        ("nodes of regular", "attention(x, x, x)", "`softmax` and `aggregate`"),
    ],
)
def test_an_invalid_attention_is_refused(port, call, message):
    with pytest.raises(SpecError, match=message):
        check_model(format_spec("p4", f"x: {port}", call))


@pytest.mark.parametrize(("domain", "shape"), [("grid of", (2, 8, 3, 2)), ("", (2, 3, 8))])
def test_film_and_swiglu_are_their_formulas(device, domain, shape):
    def oracle(x, scale, shift):
        scale, shift = (c[..., None, None] if domain else c[:, None] for c in (scale, shift))
        return torch.nn.functional.silu(x * (1 + scale) + shift) * x

    ports = f"x: {domain} 2 * regular, scale: 2 * regular, shift: 2 * regular"
    model = create_model("p4", ports, "silu(x * (1 + broadcast(scale, x)) + broadcast(shift, x)) * x")
    inputs = [draw_normal(*shape), draw_normal(2, 8), draw_normal(2, 8)]
    assert_matches(model, oracle, inputs, 2, device)
    with pytest.raises(ValueError, match=r"gets \[2\] from x and \[1\] from scale"):
        model(*(x.to(device) for x in (inputs[0], inputs[1][:1], inputs[2])))


def test_a_norm_its_modulation_and_an_activation_are_one_kernel():
    result = "silu(group_norm(x, 2) * (1 + broadcast(c, x)) + broadcast(c, x))"
    program = build_program(format_spec("p4", "x: grid of 4 * trivial, c: 4 * trivial", result))
    assert sum(node.outputs[0].shape[0] == "pixels" for node in program.kernels) == 1


@pytest.mark.parametrize(
    ("parameters", "result"),
    [
        ("x: regular, y: regular, c: regular", "(x + y) * broadcast(linear(c), x)"),
        ("x: grid of regular, c: regular", "attention(x, c, c) + broadcast(global_pool(x, mean), x)"),
        ("x: regular, s: index[3], c: regular", "attention(norm(x * broadcast(c, x)), embed(s, trivial), x)"),
    ],
)
def test_verify_gives_sequences_a_token_axis(parameters, result, reference):
    (checked,) = check_model(format_spec("p4", parameters, result)).models
    checks = list(verify_model(checked, create_model("p4", parameters, result), side=4))
    assert checks and not any(check.has_failed for check in checks)
