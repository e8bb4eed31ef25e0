import pytest

from gcomp.algebra.expression import MatmulAccess, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.schedule.cost import Work, estimate_work
from tests.gpu.convolutions import add_epilogue, create_convolution

# out[index[row]] += x[row] * x[row], 8 wide.
SCATTER = RowwiseOp(
    "scatter",
    (OperandSpec(8),),
    (OperandSpec(8, 0),),
    (make_loop(8, [(StridedAccess(1, 0), read(StridedAccess(0, 0)) * read(StridedAccess(0, 0)))]),),
    1,
)


def test_a_rowwise_op_counts_its_flops_and_each_tensor_once():
    traffic = (100 + 7) * 8 * 8 + 100 * 8
    assert estimate_work(SCATTER, [100, 7], "float64") == Work(0, 100 * 16, traffic)
    product = make_loop(6, [(StridedAccess(2, 0), read(MatmulAccess(0, 0, 4, 1, 0, 6)))])
    linear = RowwiseOp("linear", (OperandSpec(4), OperandSpec(24, "shared")), (OperandSpec(6),), (product,))
    assert estimate_work(linear, [10], "float16")[:3] == (2 * 10 * 4 * 6, 0, (40 + 24 + 60) * 2)


@pytest.mark.parametrize("name, order, products", [("p1", 1, 1), ("p4", 4, 6), ("p4m", 8, 12)])
def test_a_convolution_needs_one_product_for_each_block_of_its_irreps(name, order, products):
    work = estimate_work(create_convolution(name, 5, 7, outputs=("target",)), [2, 4, 4, 4, 4], "float32")
    assert work.flops == 2 * 32 * 9 * products * 5 * 7
    work = estimate_work(add_epilogue(create_convolution(name, 6, 4, groups=2)), [2, 4, 4, 4, 4], "float32")
    assert work[:2] == (2 * 32 * 9 * products * 3 * 4, 32 * 3 * 4 * order)
