"""The steerable examples in plain torch, with filters onto regular fields written out from ring harmonics."""

import math

import torch
import torch.nn.functional as F
from torch import nn

_SILU_GAIN = 1.6765324703310907


def sample_harmonics(points, size, cutoff):
    """Return `[..., harmonic]` at (row, column) `points`, and the number of components of each harmonic."""
    distance, angle = points.norm(dim=-1), points[..., 1].atan2(points[..., 0])
    samples = []
    for radius in range(size // 2 + 1):
        is_last = radius == size // 2
        envelope = torch.exp(
            -0.5 * ((distance - radius) / (0.005 if not radius else 0.4 if is_last else 0.6)) ** 2
        )
        default = min(2 * radius, 2 if is_last else 2 * radius - (radius + 1) % 2)
        for k in range(1 + (cutoff * radius if cutoff else default * (radius > 0))):
            waves = torch.stack([(k * angle).cos(), (k * angle).sin()], -1) * (distance > 0)[..., None]
            values = envelope[..., None] * (waves if k else 1)
            samples.append(values / values.square().sum(-2, keepdim=True).mean(-1, keepdim=True).sqrt())
    return samples


class RingConv(nn.Module):
    """Output g reads source component h at tap x with the filter at (g^-1 h, g^-1 x), as in a group
    convolution. Element `f * count + k` flips left to right if f, and then rotates k times."""

    def __init__(self, count, flips, source, target, size, cutoff=None, is_lifting=False, **options):
        super().__init__()
        angles = torch.arange(count, dtype=torch.float64) * 2 * math.pi / count
        rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
        matrices = torch.cat([rotations, rotations * torch.tensor([1, -1])][: 1 + flips])
        quotients = ((matrices.mT[:, None] @ matrices)[:, :, None] - matrices).abs().sum((3, 4)).argmin(2)
        selectors = torch.ones(len(matrices), 1, 1) if is_lifting else F.one_hot(quotients)
        points = torch.cartesian_prod(*[torch.arange(size) - size // 2] * 2).double() @ matrices
        harmonics = sample_harmonics(points, size, cutoff)
        filters = (torch.einsum("ghc,gxm->cmghx", selectors.double(), y).flatten(0, 1) for y in harmonics)
        basis = torch.cat(list(filters)).unflatten(3, (size, size))
        self.register_buffer("basis", basis.to(torch.get_default_dtype()), persistent=False)
        self.weight, self.options = nn.Parameter(torch.randn(len(basis), source, target)), options

    def forward(self, x):
        filter = torch.einsum("wio,wghyx->ogihyx", self.weight, self.basis)
        return F.conv2d(x, filter.flatten(2, 3).flatten(0, 1), **self.options)


class Activate(nn.BatchNorm3d):
    def forward(self, x):
        return super().forward(x.unflatten(1, (self.num_features, -1))).flatten(1, 2).relu_()


def blur_pool(x):
    offsets = torch.arange(-2, 3).to(x)
    line = torch.exp(-0.5 * (offsets / 0.66) ** 2)
    filter = (line[:, None] * line / line.sum() ** 2).expand(x.shape[1], 1, 5, 5)
    return F.conv2d(x, filter, stride=2, padding=2, groups=x.shape[1])


class Head(nn.Module):
    def __init__(self, source, target):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(source, target)), nn.Parameter(torch.zeros(target))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight, alpha=len(self.weight) ** -0.5)


class Classifier(nn.Module):
    def __init__(self, widths=(1, 24, 48, 48, 96, 96, 64)):
        super().__init__()
        windows = zip(widths, widths[1:], (7, 5, 5, 5, 5, 5), (1, 2, 2, 2, 2, 1))
        self.layers = nn.ModuleList(
            nn.Sequential(RingConv(8, False, a, b, size, is_lifting=size == 7, padding=padding), Activate(b))
            for a, b, size, padding in windows
        )
        self.hidden, self.head = Head(widths[-1], 64), Head(64, 10)

    def forward(self, image):
        offsets = torch.arange(-14, 15).to(image)
        x = image * ((14**2 - offsets[:, None] ** 2 - offsets**2) / 2**2).clamp(max=0).exp()
        for index, layer in enumerate(self.layers):
            x = blur_pool(layer(x)) if index in (1, 3) else layer(x)
        return self.head(_SILU_GAIN * F.silu(self.hidden(x.unflatten(1, (-1, 8)).amax(2).mean((2, 3)))))


class WideBlock(nn.Module):
    def __init__(self, count, source, target, size, stride=None):
        """A block with a `stride` starts a stage, and has a convolution as its shortcut."""
        super().__init__()
        self.activate = Activate(source)
        self.shortcut = stride and RingConv(count, True, source, target, 1, stride=stride)
        self.branch = nn.Sequential(
            RingConv(count, True, source, target, size, 3, padding=size // 2, stride=stride or 1),
            Activate(target),
            RingConv(count, True, target, target, size, 3, padding=size // 2),
        )

    def forward(self, x):
        h = self.activate(x)
        return (self.shortcut(h) if self.shortcut else x) + self.branch(h)


class Restrict(nn.Module):
    """Splits each regular field of D(count) into those of D(count / step): one for each coset H r^p."""

    def __init__(self, count, step):
        super().__init__()
        rotations = range(0, count, step)
        self.order = [
            f * count + (k + p - 2 * f * p) % count for p in range(step) for f in (0, 1) for k in rotations
        ]

    def forward(self, x):
        return x.unflatten(1, (-1, len(self.order)))[:, :, self.order].flatten(1, 2)


class WideResNet(nn.Module):
    def __init__(self, widths=(2, 8, 24, 64), depth=2):
        super().__init__()
        layers, previous = [RingConv(8, True, 1, widths[0], 5, 3, is_lifting=True, padding=2)], 8
        for source, target, count, size, stride in zip(widths, widths[1:], (8, 4, 1), (5, 3, 3), (1, 2, 2)):
            layers += [Restrict(previous, previous // count)] if count < previous else []
            layers += [WideBlock(count, source * previous // count, target, size, stride)]
            layers += [WideBlock(count, target, target, size) for _ in range(depth - 1)]
            previous = count
        self.layers, self.head = nn.Sequential(*layers, Activate(widths[-1])), Head(widths[-1], 10)

    def forward(self, image):
        return self.head(self.layers(image).unflatten(1, (-1, 2)).amax(2).mean((2, 3)))
