import cProfile
import pstats

import pytest
import torch

from gcomp import compiler
from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.indexed import lower_gather, lower_scatter
from gcomp.package.contents import generate_files
from gcomp.runtime.index import prepare_index
from gcomp.runtime.ops import define
from tests.specs import check_model

DEEP = {
    "grids": """group p4
        model M(x: grid of 2 * regular) {
            repeat DEPTH { x = x + (x |> conv(2 * regular, 3, padding=1) |> batch_norm |> relu) }
            return x
        }""",
    "points": """group O3
        model M(x: nodes of 2x0e, r: edges of 1o, g: graph) {
            repeat DEPTH { x = x |> point_conv(harmonics(r, 1), mlp(norm(r), 4), g) |> linear(2x0e) |> silu }
            return x
        }""",
}


@pytest.mark.parametrize("family", DEEP)
def test_the_work_of_a_build_is_linear_in_depth(family):
    def calls(depth):
        with cProfile.Profile() as profile:
            spec = check_model(DEEP[family].replace("DEPTH", str(depth)))
            generate_files(spec, compiler.build_programs(spec))
        return pstats.Stats(profile).total_calls

    calls(4)  # fills the caches
    small, middle, large = calls(10), calls(50), calls(90)
    assert large - middle < 1.05 * (middle - small)


@pytest.mark.slow
def test_the_last_row_of_more_than_2_to_the_31_elements_is_right(monkeypatch):
    """It takes 8.1 GiB."""
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    width, rows = 1024, 2**21 + 3
    last_column = (make_loop(1, [(StridedAccess(1, 0), read(StridedAccess(0, width - 1)))]),)
    column = define(RowwiseOp("column", (OperandSpec(width),), (OperandSpec(1),), last_column))
    few, index = torch.randn(2, width), prepare_index(torch.tensor([rows - 1, 5]), rows, "index")
    large = define(lower_scatter(width))(few, *index, [2, rows])
    assert large.numel() > 2**31 and torch.equal(large[[-1, 5]], few)
    assert torch.equal(define(lower_gather(width))(large, *index, [2, rows]), few)
    result = column(large, [rows])
    assert result[-1] == few[0, -1] and result.count_nonzero() == 2
