"""The action of a group on feature maps, with no model."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch

from gcomp.checker.spec import check_spec
from gcomp.package.ports import describe_port
from gcomp.runtime.ports import FeatureSpec, decode_port
from gcomp.support.diagnostics import Source
from gcomp.syntax.parser import parse_spec


def act(
    group: str,
    type: str,
    element: Any,
    x: torch.Tensor,
    shift: Sequence[int] | None = None,
    boundary: Literal["zeros", "circular"] = "zeros",
) -> torch.Tensor:
    """Apply `element` to `x`, and shift a grid by `shift`. `group` and `type` are written as in a spec."""
    return _create_port(group, f"grid of {type}" if x.dim() > 2 else type).act(element, x, shift, boundary)


@cache
def _create_port(group: str, type: str) -> FeatureSpec:
    source = Source("act", f"group {group}\nmodel Act(x: {type}) {{ return x }}\n")
    (model,) = check_spec(source, parse_spec(source), {}).models
    port = decode_port(describe_port(model, "x", model.inputs["x"], is_input=True))
    assert isinstance(port, FeatureSpec)
    return port
