import torch

from gcomp.lowering.layout import lower_relayout
from gcomp.symbolic.o3 import parse_irreps
from tests.lowering.execution import run_rowwise, to_ir_mul


def test_relayout_round_trips(backend, device):
    type = parse_irreps("3x0e + 19x1o + 0x1e + 2e + 2x2o")
    x = torch.randn(3, type.dim, device=device)
    ir_mul = run_rowwise(lower_relayout(type, to_ir_mul=True), x)
    assert torch.equal(ir_mul, to_ir_mul(x, type))
    assert torch.equal(run_rowwise(lower_relayout(type, to_ir_mul=False), ir_mul), x)


def test_equal_layouts_need_no_relayout():
    assert lower_relayout(parse_irreps("8x0e + 1o + 2e"), to_ir_mul=True) is None
