import pytest
import torch

import gcomp
from tests.specs import (
    EXAMPLES,
    assert_equivariant,
    draw_normal,
    format_spec,
    load_package,
    randomize_weights,
)

pytestmark = pytest.mark.usefixtures("reference")


def test_the_hexagonal_u_net_keeps_its_six_rotations():
    built = randomize_weights(gcomp.load(EXAMPLES / "hexagons.geq", fields=1).Segmenter().double())
    assert built.outputs[0].elements == list(range(6))
    assert_equivariant(built, draw_normal(1, 1, 33, 33), under=[1])


def test_the_classifier_of_volumes_is_invariant():
    built = randomize_weights(gcomp.load(EXAMPLES / "volumes.geq", fields=1).Shapes().double())
    assert_equivariant(built, draw_normal(2, 1, 16, 16, 16), under=[1, 4])


def test_a_resnet_of_160_p4m_fields_constructs():
    spec = """group p4m
    feature Wide = 160 * regular
    block Layer(x) { return x |> batch_norm |> relu |> conv(Wide, 3, padding=1, bias=false) }
    model M(x: grid of Wide) {
        repeat 4 { x = x + (x |> Layer |> Layer) }
        return x
    }"""
    assert sum(weight.numel() for weight in load_package(spec).M().parameters()) == 8 * (
        160 * 160 * 8 * 9 + 320
    )


def test_autocast_takes_mixed_trivial_and_regular_fields(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    result = "x |> conv(trivial + regular, 3) |> batch_norm |> relu |> upsample(2, linear) |> pool(max, 2)"
    built, x = (
        load_package(format_spec("p4", "x: grid of trivial + regular", result)).M(),
        torch.randn(2, 5, 4, 4),
    )
    with torch.autocast("cpu"):
        y = built(x)
    y.sum().backward()
    torch.testing.assert_close(y.float(), built(x), atol=0.05, rtol=0)
    assert all(weight.grad.isfinite().all() for weight in built.parameters())
