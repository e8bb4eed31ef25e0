"""gcomp's polynomial basis as dense tensors, so that a reference model can use the same weights."""

import torch
from e3nn import o3

from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.polynomials import derive_polynomial_basis


def build_dense_bases(source: o3.Irreps, order: int, target: o3.Irrep) -> list[torch.Tensor]:
    """For each order, an `[output, inputs, ..., paths]` tensor."""
    basis = derive_polynomial_basis(
        tuple(Irrep(ir.l, ir.p) for _, ir in source), order, Irrep(target.l, target.p)
    )
    starts, tensors = [part.start for part in source.slices()], []
    for n in range(1, order + 1):
        polynomials = [polynomial for polynomial in basis if len(next(iter(polynomial[0]))) == n]
        tensors.append(torch.zeros(target.dim, *[source.dim] * n, len(polynomials), dtype=torch.float64))
        for path, polynomial in enumerate(polynomials):
            for k, terms in enumerate(polynomial):
                for monomial, coefficient in terms.items():
                    tensors[-1].numpy()[k, *(starts[s] + c for s, c in monomial), path] = coefficient
    return tensors
