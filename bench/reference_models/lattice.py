"""Group convolutions as escnn and GrouPy run them: the filter is expanded, and torch convolves.

Channel `field * order + element`. Element `4 f + k` flips left to right if f, and then rotates k times.
"""

import torch
import torch.nn.functional as F
from torch import nn

_ROTATION = [3, 0, 1, 2, 7, 4, 5, 6]
_FLIP = [4, 7, 6, 5, 0, 3, 2, 1]


def transform(x: torch.Tensor, element: int) -> torch.Tensor:
    """Acts on `[..., components, height, width]`: a trivial field, or a regular one of p4 or p4m."""
    components = x.shape[-3]
    if element >= 4:
        x = (x if components == 1 else x[..., _FLIP, :, :]).flip(-1)
    for _ in range(element % 4):
        x = (x if components == 1 else x[..., _ROTATION[:components], :, :]).rot90(1, (-2, -1))
    return x


class ExpandedConv(nn.Module):
    """`indices[target component, source component, *tap]` is the index of the weight at that position.

    As in escnn, the filter is expanded on each call, unless it is frozen for inference.
    """

    def __init__(self, indices, source, target, bias=True, **options):
        super().__init__()
        self.options, self.frozen = options, None
        self.register_buffer("indices", indices, persistent=False)
        count, fields = int(indices.max()) + 1, source // options.get("groups", 1)
        self.weight = nn.Parameter(torch.randn(count, fields, target) / (count * fields) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(target)) if bias else None

    def expand_filter(self):
        shared = self.weight.index_select(0, self.indices.flatten()).unflatten(0, self.indices.shape)
        return shared.movedim((-1, -2), (0, 2)).flatten(0, 1).flatten(1, 2)

    def convolve(self, *arguments, **options):
        return (F.conv2d if self.indices.dim() == 4 else F.conv3d)(*arguments, **options)

    def forward(self, x):
        bias = None if self.bias is None else self.bias.repeat_interleave(len(self.indices))
        return self.convolve(
            x, self.expand_filter() if self.frozen is None else self.frozen, bias, **self.options
        )


def freeze(model, layout):
    for module in model.modules():
        if isinstance(module, ExpandedConv):
            module.frozen = module.expand_filter().detach().contiguous(memory_format=layout)


class GroupConv(ExpandedConv):
    """From trivial fields if `lifting`, else from regular ones, to regular fields of p1, p4 or p4m."""

    def __init__(self, order, source, target, kernel, padding=0, bias=True, lifting=False, **options):
        indices = torch.arange((1 if lifting else order) * kernel**2).view(-1, kernel, kernel)
        rotated = torch.stack([transform(indices, element) for element in range(order)])
        super().__init__(rotated, source, target, bias, padding=padding, **options)


def compute_regular_indices(elements, kernel):
    """For any group of orthogonal integer matrices: output g reads the filter at g^-1 h and g^-1 tap."""
    matrices, rank = torch.tensor(elements), len(elements[0])
    taps = torch.cartesian_prod(*[torch.arange(kernel) - kernel // 2] * rank)
    quotients = matrices.mT[:, None] @ matrices
    components = (quotients[:, :, None] == matrices).flatten(3).all(3).int().argmax(2)
    transformed = ((taps @ matrices)[:, :, None] == taps).all(3).int().argmax(2)
    return (components[:, :, None] * len(taps) + transformed[:, None]).unflatten(2, [kernel] * rank)


class Activate(nn.Module):
    """Batch norm over each field, and ReLU."""

    def __init__(self, fields):
        super().__init__()
        self.fields, self.norm = fields, nn.BatchNorm3d(fields)

    def forward(self, x):
        return F.relu(self.norm(x.flatten(3).unflatten(1, (self.fields, -1)))).reshape(x.shape)


class P4CNN(nn.Module):
    def __init__(self, fields=10):
        super().__init__()
        layers = [GroupConv(4, 1, fields, 3, lifting=True), Activate(fields)]
        layers += [GroupConv(4, fields, fields, 3), Activate(fields), nn.MaxPool2d(2)]
        for _ in range(4):
            layers += [GroupConv(4, fields, fields, 3), Activate(fields)]
        self.layers = nn.Sequential(*layers, GroupConv(4, fields, 10, 4))

    def forward(self, image):
        return self.layers(image).unflatten(1, (10, 4)).amax(2).mean((-2, -1))


def _create_branch(source, target):
    return nn.Sequential(
        GroupConv(8, source, target, 3, padding=1, bias=False),
        Activate(target),
        GroupConv(8, target, target, 3, padding=1, bias=False),
    )


class Residual(nn.Module):
    def __init__(self, fields):
        super().__init__()
        self.activate, self.branch = Activate(fields), _create_branch(fields, fields)

    def forward(self, x):
        return x + self.branch(self.activate(x))


class Halve(nn.Module):
    def __init__(self, source, target):
        super().__init__()
        self.activate = Activate(source)
        self.skip, self.branch = GroupConv(8, source, target, 1, bias=False), _create_branch(source, target)

    def forward(self, x):
        h = F.avg_pool2d(self.activate(x), 2)
        return self.skip(h) + self.branch(h)


class ResNet(nn.Module):
    def __init__(self, widths=(11, 23, 45), depths=(7, 6, 6)):
        super().__init__()
        layers = [GroupConv(8, 3, widths[0], 3, padding=1, bias=False, lifting=True)]
        for stage, (fields, depth) in enumerate(zip(widths, depths)):
            layers += [Halve(widths[stage - 1], fields)] if stage else []
            layers += [Residual(fields) for _ in range(depth)]
        self.layers = nn.Sequential(*layers, Activate(widths[-1]))
        self.head = Head(widths[-1], 10)

    def forward(self, image):
        return self.head(self.layers(image).mean((-2, -1)).unflatten(1, (-1, 8)).mean(2))


class Head(nn.Module):
    def __init__(self, fields, classes):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.randn(fields, classes)),
            nn.Parameter(torch.zeros(classes)),
        )

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight, alpha=len(self.weight) ** -0.5)
