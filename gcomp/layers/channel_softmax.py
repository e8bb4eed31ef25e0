"""The softmax over the channels of each row."""

from functools import partial, reduce

from gcomp.algebra.expression import StridedAccess, add_all, apply, read
from gcomp.algebra.functions import compute_maximum
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.operations import create_op

# Up to this width a row is unrolled into one kernel, which fuses. A wider one goes to torch.
_MAX_UNROLLED_WIDTH = 16


def apply_channel_softmax(site: Site, x: Feature) -> Feature:
    if x.type.dim <= _MAX_UNROLLED_WIDTH:
        return site.map_rows(x.type, partial(_lower_unrolled, x.type.dim), x, any_layout=True)
    return site.feature(x.type, x.domain, lambda emit: emit.call("softmax_rows", x), x, any_layout=True)


def _lower_unrolled(width: int) -> RowwiseOp:
    logits = [read(StridedAccess(0, column, 0)) for column in range(width)]
    largest = reduce(compute_maximum, logits)
    terms = [apply("exp", logit - largest) for logit in logits]
    writes = [(StridedAccess(1, column, 0), term / add_all(terms)) for column, term in enumerate(terms)]
    return create_op("softmax", [width], width, [make_loop(1, writes)])
