import pytest
import torch

from bench.measure import require_agreement
from bench.survey.cases import MAKERS, create_case, draw_subject
from bench.survey.subjects import TINY
from gcomp.layers.framework.registry import load_layers
from tests.specs import EXAMPLES

QUICK = ("conv", "pool, max", "layer_norm", "dropout", "flow.geq", "nn.Gate")


def test_every_layer_and_example_has_a_row():
    expected = set(load_layers()) - {"gated", "edge_type"} | {path.name for path in EXAMPLES.glob("*.geq")}
    assert expected <= {name.split(",")[0] for name in MAKERS}


def test_a_seed_draws_the_same_shape_in_each_dtype_and_another_seed_another():
    first, second, other = (
        draw_subject("norm", MAKERS["norm"], *choice)
        for choice in ((1, torch.float32), (1, torch.float64), (2, torch.float32))
    )
    assert (first.shape, first.size) == (second.shape, second.size) != (other.shape, other.size)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MAKERS]
)
def test_the_peer_computes_the_same(name):
    subject = draw_subject(name, MAKERS[name], 0, torch.float64)
    require_agreement(create_case(subject, TINY, torch.float64, trains=True))


def test_a_peer_that_differs_is_rejected():
    subject = draw_subject("relu", MAKERS["relu"], 0, torch.float64)
    subject.peer = torch.nn.SiLU()
    with pytest.raises(AssertionError, match="differs from peer's"):
        require_agreement(create_case(subject, TINY, torch.float64, trains=False))
