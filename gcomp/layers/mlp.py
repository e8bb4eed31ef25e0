"""`mlp`: linear maps of invariants each followed by an activation."""

import operator
from itertools import pairwise

from gcomp.layers.framework.activations import ActivationName, get_normalized_activation
from gcomp.layers.framework.arguments import Width
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import elementwise
from gcomp.layers.framework.operands import share_operands
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.layers.linear import lower_linear
from gcomp.program.ir import Value


@layer("mlp", aliases=("FullyConnectedNet", "radial"))
def mlp(
    site: Site, x: Feature, *widths: Width, bias: bool = False, activation: ActivationName = "silu"
) -> Feature:
    site.require_invariant(x.type, "x", "make some first, with `norm` or `linear`")
    if not widths:
        raise site.error("`mlp` needs the width of each layer", "write, for example, `mlp(x, 64, 64)`")
    site.arguments["widths"] = str(list(widths))
    pairs = list(pairwise(map(site.group.invariants, (x.type.dim, *widths))))
    weights = [site.weight(f"weight_{n}", a.dim * b.dim) for n, (a, b) in enumerate(pairs)]
    biases = [
        site.weight(f"bias_{n}", width, deviation=0) if bias else None for n, width in enumerate(widths)
    ]

    def lower(emit: Emitter) -> Value:
        h = emit.get_value(x)
        for (source, target), weight, offset in zip(pairs, weights, biases):
            h = emit.map(lower_linear(source, target), h, weight)
            if offset:
                addition = elementwise("bias", target.dim, operator.add, 2)
                h = emit.map(share_operands(addition, (False, True)), h, offset)
            h = emit.map(elementwise(activation, target.dim, get_normalized_activation(activation)), h)
        return h

    return site.feature(pairs[-1][1], x.domain, lower, x)
