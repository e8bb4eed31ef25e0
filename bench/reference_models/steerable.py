"""Expanded convolutions for any group of integer matrices, between trivial, regular and vector fields."""

import torch
import torch.nn.functional as F

from bench.reference_models.lattice import ExpandedConv


def _compute_actions(matrices, kind):
    """For each element and component, the component that it goes to, and its sign."""
    if kind == "trivial":
        return torch.zeros(len(matrices), 1, dtype=torch.long), torch.ones(len(matrices), 1)
    if kind == "vector":
        return matrices.abs().argmax(1), matrices.sum(1).float()
    products = ((matrices[:, None] @ matrices)[:, :, None] == matrices).flatten(3).all(3).int().argmax(2)
    return products, torch.ones(products.shape)


def _compute_sharing(elements, source, target, kernel):
    """Return the weight index and the sign at `[target component, source component, *tap]`.

    Weights are ordered by the first position of their orbit. A tap that the group maps out of the box has
    sign zero.
    """
    matrices, rank = torch.tensor(elements), len(elements[0])
    taps = torch.cartesian_prod(*[2 * torch.arange(kernel) - (kernel - 1)] * rank)
    matches = ((taps @ matrices.mT)[:, :, None] == taps).all(3)
    transformed, is_inside = matches.int().argmax(2), matches.any(2).all(0)
    (outs, out_signs), (ins, in_signs) = (
        _compute_actions(matrices, target),
        _compute_actions(matrices, source),
    )
    images = (outs[:, :, None, None] * ins.shape[1] + ins[:, None, :, None]) * len(taps) + transformed[
        :, None, None
    ]
    first, element = images.min(0)
    signs = (out_signs[:, :, None] * in_signs[:, None])[..., None].expand_as(images).gather(0, element[None])
    indices = torch.zeros_like(first)
    indices[..., is_inside] = first[..., is_inside].unique(return_inverse=True)[1]
    return indices.unflatten(2, [kernel] * rank), (signs[0] * is_inside).unflatten(2, [kernel] * rank)


class Conv(ExpandedConv):
    """`source` and `target` are a number of fields and their kind."""

    def __init__(self, elements, source, target, kernel, bias=True, **options):
        indices, signs = _compute_sharing(elements, source[1], target[1], kernel)
        super().__init__(indices, source[0], target[0], bias, **options)
        signs = signs.repeat(target[0], source[0], *[1] * len(elements[0])).to(self.weight.dtype)
        self.register_buffer("signs", None if (signs == 1).all() else signs, persistent=False)

    def expand_filter(self):
        return super().expand_filter() if self.signs is None else super().expand_filter() * self.signs


class TransposedConv(Conv):
    def expand_filter(self):
        return super().expand_filter().transpose(0, 1)

    def convolve(self, *arguments, **options):
        return F.conv_transpose2d(*arguments, **options)


class Pixelwise(Conv):
    """A linear layer from fields of `components` onto invariants, with its scale inside."""

    def __init__(self, fields, components, classes):
        ExpandedConv.__init__(self, torch.zeros(1, components, 1, 1, dtype=torch.long), fields, classes)
        self.signs = (fields * components) ** -0.5
