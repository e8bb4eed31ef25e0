"""Checks the interpolation error of a tabulated radial network, in every call.

On a GPU the check is a device-side assertion, so the host does not wait and a CUDA graph repeats it. It is
an op whose result the convolution reads, so no tracer or compiler drops it.
"""

import math

import torch

from gcomp.runtime.torch_bridge.batching import LIBRARY, run_each_sample
from gcomp.support import limits, torch_internals
from gcomp.support.torch_internals import has_default_dispatch_keys, requires_dispatcher

# A network that the user runs in TF32 carries rounding noise of about this size, whatever the knots.
_MIN_TF32_TOLERANCE = 1e-2


def estimate_squared_error(
    squares: torch.Tensor, is_checked: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the largest squared error in the rows that `is_checked` marks, and the network's mean square.

    The root of their ratio is a table's relative error. `squares` is `[..., rows, 2]`, from
    `lower_error_estimate`.
    """
    squared_errors, squared_values = squares.unbind(-1)
    return torch.where(is_checked, squared_errors, 0).amax(-1), squared_values.nan_to_num(0, 0).mean(-1)


def check_table_error(
    squares: torch.Tensor, starts: torch.Tensor, knot_count: int, tolerance: float, layer: str
) -> torch.Tensor:
    """Returns `starts`, the offsets of the edges of each stencil. Raises if the error exceeds `tolerance`."""
    if requires_dispatcher() or not (
        has_default_dispatch_keys(squares) and has_default_dispatch_keys(starts)
    ):
        return torch.ops.gcomp.check_table_error(squares, starts, knot_count, tolerance, layer)
    _assert_within_tolerance(squares, starts, knot_count, tolerance, layer)
    return starts


def _assert_within_tolerance(
    squares: torch.Tensor,
    starts: torch.Tensor,
    knot_count: int,
    tolerance: float,
    layer: str,
    is_async: bool = False,
) -> None:
    # Row n covers the stencils n and n + 1, and counts only if an edge reads one of them.
    squared_error, mean_square = estimate_squared_error(squares, starts[2:] > starts[:-2])
    if squares.is_cpu and not is_async:
        # A NaN passes, since it reaches the results anyway.
        if (error := math.sqrt(squared_error.item() / (mean_square.item() or math.inf))) > tolerance:
            # The error falls with the sixth power of the knots, once they resolve the network.
            suggested_count = 2 ** math.ceil(
                math.log2(1.5 * knot_count * min(error / tolerance, 1e12) ** (1 / 6))
            )
            raise RuntimeError(
                f"{layer}: the radial network is too sharp for knots={knot_count}: the table's estimated "
                f"relative error is {error:.1e}, above tolerance={tolerance:g}; "
                f"try knots={min(suggested_count, limits.KNOTS)}, or remove tabulate=true"
            )
        return
    if squares.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        tolerance = max(tolerance, _MIN_TF32_TOLERANCE)
    torch_internals.assert_async(
        ~(squared_error > tolerance**2 * mean_square),
        f"gcomp: a radial network is too sharp for knots={knot_count} at tolerance={tolerance:g}; "
        "raise knots, or remove tabulate=true",
    )


def check_and_copy(
    squares: torch.Tensor,
    starts: torch.Tensor,
    knot_count: int,
    tolerance: float,
    layer: str,
    is_async: bool = False,
) -> torch.Tensor:
    _assert_within_tolerance(squares, starts, knot_count, tolerance, layer, is_async)
    return starts.clone()


LIBRARY.define(
    "check_table_error(Tensor squares, Tensor starts, SymInt knots, float tolerance, str layer) -> Tensor"
)
LIBRARY.impl("check_table_error", check_and_copy, "CompositeExplicitAutograd")
torch.library.register_fake(
    "gcomp::check_table_error", lambda squares, starts, *_: torch.empty_like(starts), lib=LIBRARY
)
torch.library.register_vmap(
    "gcomp::check_table_error",
    lambda info, axes, *args: (
        run_each_sample(lambda *own: [check_table_error(*own)], info.batch_size, axes, args)[0],
        0,
    ),
    lib=LIBRARY,
)
