"""The options of a steerable convolution: `rings`, `sigma` and `frequency_cutoff`."""

from collections.abc import Mapping
from typing import Annotated, Any

from gcomp.layers.framework import windows
from gcomp.layers.framework.arguments import Positive
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Grid, SpecValue, describe_value, is_number
from gcomp.support import limits
from gcomp.support.diagnostics import Span, SpecError
from gcomp.symbolic.rings import Rings, RingsError, create_rings, sample_harmonics

_OPTIONS = ("rings", "sigma", "frequency_cutoff")


class _PerRing:
    """One number, or a list with one for each ring."""

    def __init__(self, allows_zero: bool, allows_number: bool) -> None:
        self._allows_zero, self._allows_number = allows_zero, allows_number

    def coerce(self, value: SpecValue, span: Span, subject: str) -> float | tuple[float, ...]:
        if isinstance(value, tuple) and 0 < len(value) <= limits.WINDOW:
            return tuple(self._coerce_number(item, span, f"each entry of {subject}") for item in value)
        if isinstance(value, tuple) or not self._allows_number:
            expected = f"a list of 1 to {limits.WINDOW} numbers"
            raise SpecError(span, f"{subject} should be {expected}, not {describe_value(value)}")
        return self._coerce_number(value, span, subject)

    def _coerce_number(self, value: Any, span: Span, subject: str) -> float:
        if not self._allows_zero:
            return Positive().coerce(value, span, subject)
        if not (is_number(value) and value >= 0):
            raise SpecError(span, f"{subject} should be a number of 0 or more, not {describe_value(value)}")
        return float(value)


Radii = Annotated[tuple[float, ...], _PerRing(allows_zero=True, allows_number=False)]
Sigma = Annotated[float | tuple[float, ...], _PerRing(allows_zero=False, allows_number=True)]
Cutoff = Annotated[float | tuple[float, ...], _PerRing(allows_zero=True, allows_number=True)]


def read_rings(site: Site, grid: Grid) -> Rings | None:
    """Validate the arguments of the convolution at `site`, and return its rings if it is steerable."""
    if not site.builder.group.is_steerable:
        for name in filter(site.arguments.__contains__, _OPTIONS):
            reason = f"`{name}` shapes steerable filters, and under {site.group.name} all filters are allowed"
            raise site.error(reason, "leave it out, or declare a group such as `steerable(C(8))`", name)
        return None
    for name in ("kernel", "dilation"):
        value = site.arguments.get(name, 1)
        if windows.is_offset_list(value) or len(set(windows.expand_per_axis(site, grid, name, value))) > 1:
            reason = f"the rings of a steerable filter need the same `{name}` on all axes"
            raise site.error(reason, "use one number", name)
    try:
        rings = create_rings_from_arguments(len(grid.sides), site.arguments)
    except RingsError as error:
        raise site.error(str(error), at=error.argument) from None
    # The caller refuses a kernel with too many taps.
    if rings.size**rings.rank <= limits.TAPS and not sample_harmonics(rings):
        reason = f"no tap of a kernel of size {rings.size} lies on the rings {list(rings.radii)}"
        fix = (
            f"pass a radius that the taps have, as in `rings=[{rings.dilation * rings.rank**0.5 * 0.49:.1f}]`"
        )
        raise site.error(reason, fix if rings.size % 2 == 0 else "widen them with `sigma`", "kernel")
    return rings


def create_rings_from_arguments(rank: int, arguments: Mapping[str, Any]) -> Rings:
    values = arguments["kernel"], arguments.get("dilation", 1)
    size, dilation = (value[0] if isinstance(value, tuple) else value for value in values)
    return create_rings(rank, size, dilation, *map(arguments.get, _OPTIONS))
