"""`blur_pool`: a fixed Gaussian filter on each channel, sampled with a stride."""

from functools import cache

import numpy as np

from gcomp.algebra.convolution import BasisVector, Channels, Convolution, Factorization, Orbit, PatternEntry
from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Extent, Length, PaddingOrSame
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.hexagons import get_packed_grid
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.program.ir import TensorType, Value
from gcomp.support import limits
from gcomp.symbolic.stencils import Stencil


@layer("blur_pool", aliases=("PointwiseAvgPoolAntialiased", "BlurPool", "gaussian_blur"))
def blur_pool(
    site: Site,
    x: Feature,
    stride: Extent = 2,
    sigma: Length = 0.66,
    size: Extent | None = None,
    padding: PaddingOrSame | None = None,
    inexact: bool = False,
) -> Feature:
    grid, group = windows.require_grid(site, x)
    size = size or 2 * round(3 * sigma) + 1
    if isinstance(size, int) and size > limits.WINDOW:
        reason = f"`sigma` {sigma:g} needs a window of size {size}, and the limit is {limits.WINDOW}"
        raise site.error(reason, "pass a smaller `sigma`, or a `size`", "sigma")
    size = windows.expand_per_axis(site, grid, "size", size)
    windows.require_symmetric(site, group, "size", size, None)
    stencil = windows.create_stencil(site, grid, group, "size", size)
    stride = windows.expand_per_axis(site, grid, "stride", stride)
    padding = tuple((side - 1) // 2 for side in size) if padding is None else padding
    window = windows.create_padded_window(site, grid, size, stride, padding)
    array = windows.slide(site, grid, group, window, inexact)
    target, width = get_packed_grid(site, array), x.type.dim

    def lower(emit: Emitter) -> Value:
        operation = _lower_blur(width, stencil, window, sigma, grid.hexagonal)
        ones = emit.query("create_ones", emit.reference, (1, 1, width), type=TensorType((1, 1, width)))
        sizes = *emit.get_shape(grid.array), *emit.get_shape(array)[1:]
        types = [emit.get_type(target, width)]
        return emit.add_kernel(operation, (emit.get_value(x), ones), sizes=sizes, types=types)[0]

    return site.feature(x.type, target, lower, x, any_layout=True)


@cache
def _lower_blur(
    width: int, stencil: Stencil, window: windows.SlidingWindow, sigma: float, hexagonal: bool
) -> Convolution:
    """Return a depthwise convolution whose pattern holds the Gaussian, so that its filter is all ones."""
    offsets = np.array(stencil.taps) - (np.array(stencil.size) - 1) / 2
    # The axes of a hexagonal grid are 60 degrees apart.
    squares = (offsets**2).sum(axis=1) + hexagonal * offsets.prod(axis=1)
    densities = np.exp((squares.min() - squares) / (2 * sigma**2))
    # Rounded, so that the kernels do not depend on the last bit of the host's exp.
    coefficients = (densities / densities.sum()).round(15).tolist()
    orbits = (Orbit(((tap, 0),), (BasisVector(0, 0, tap, (1.0,)),)) for tap in range(len(offsets)))
    factorization = Factorization(tuple(orbits), (BasisVector(0, 0, 0, (1.0,)),))
    return Convolution(
        name="blur",
        taps=tuple(tuple(n - pad for n, pad in zip(tap, window.before)) for tap in stencil.taps),
        stride=window.stride,
        divisor=(1,) * len(window.stride),
        source=Channels(1, width),
        target=Channels(1, width),
        weights=1,
        entries=tuple(PatternEntry(tap, 0, 0, 0, value) for tap, value in enumerate(coefficients)),
        factorization=factorization,
        adjoint_factorization=factorization,
        groups=width,
        hexagonal=hexagonal,
    )
