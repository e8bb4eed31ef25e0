"""The tunable parameters of a convolution's schedule."""

from dataclasses import dataclass

from gcomp.kernel import ir
from gcomp.schedule.gpu.indexing import MAX_REGISTERS


@dataclass(frozen=True)
class Tiling:
    """One program's tiles are `[pixels, columns]` of the patch and `[pixels, fields]` of the target.

    `pass_count` is the number of passes over the patch. `float16_split` replaces the TF32 split of float32
    operands in the target kernel. If `transposed`, a product is `right.T @ left.T`: with fewer than 64 rows
    Triton uses the tensor cores warp by warp, with no wait, fence or barrier between the products.
    With `reuses_grid`, the target kernel reads the grid through the L1 cache, one chunk of fields at a time.
    """

    pixels: int
    columns: int
    fields: int
    pass_count: int
    warps: int
    stages: int
    float16_split: bool = False
    transposed: bool = False
    reuses_grid: bool = False

    def create_lanes(self, extent: int, axis: int) -> ir.Value:
        """`axis` counts as in a product that is not transposed."""
        return ir.lanes(extent, axis ^ self.transposed, 2)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": MAX_REGISTERS}


@dataclass(frozen=True)
class Config:
    """For each output of the convolution, the tiling of its generated kernel, or None for the vendor library.

    If `dense`, the generated kernels multiply by the expanded filter.
    """

    dense: bool
    tilings: tuple[Tiling | None, ...]
