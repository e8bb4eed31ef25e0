"""The vision transformer and the diffusion U-Net of `examples/`. Each takes its group's matrices."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from bench.reference_models.steerable import Conv, TransposedConv

_SILU_GAIN = 1.6765324703310907


class Linear(Conv):
    """On the last axis. `source` and `target` are a number of fields and their kind."""

    def __init__(self, elements, source, target, bias=False):
        super().__init__(elements, source, target, 1, bias)
        self.scale = (source[0] * self.indices.shape[1]) ** -0.5

    def expand_filter(self):
        return self.scale * super().expand_filter()

    def convolve(self, x, filter, bias):
        return F.linear(x, filter.flatten(1), bias)


class Norm(nn.Module):
    """A group norm of a grid, or with no `groups` a layer norm of tokens. Each field has one weight."""

    def __init__(self, fields, order, groups=None):
        super().__init__()
        self.order, self.groups = order, groups
        self.weight, self.bias = nn.Parameter(torch.ones(fields)), nn.Parameter(torch.zeros(fields))

    def forward(self, x):
        weight, bias = (w[:, None].expand(-1, self.order).flatten() for w in (self.weight, self.bias))
        if self.groups:
            return F.group_norm(x, self.groups, weight, bias)
        return F.layer_norm(x, weight.shape, weight, bias)


def convert_to_tokens(grid):
    return grid.flatten(2).mT


def convert_to_grid(tokens, sides):
    return tokens.unflatten(1, sides).permute(0, 3, 1, 2)


def attend(query, key, value, heads):
    operands = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*operands).transpose(1, 2).flatten(2)


def drop_path(x, p, is_training=True):
    return x * F.dropout(x.new_ones(len(x), *[1] * (x.dim() - 1)), p) if is_training else x


class SelfAttention(nn.Module):
    def __init__(self, elements, fields, heads):
        super().__init__()
        self.heads, type = heads, (fields, "regular")
        self.query, self.key, self.value, self.output = (Linear(elements, type, type) for _ in range(4))

    def forward(self, x):
        return self.output(attend(self.query(x), self.key(x), self.value(x), self.heads))


class Encoder(nn.Module):
    def __init__(self, elements, fields, heads, drop):
        super().__init__()
        token, hidden, self.drop = (fields, "regular"), (2 * fields, "regular"), drop
        self.position = Conv(elements, token, token, 3, padding=1, groups=fields)
        self.first_norm, self.attention = Norm(fields, len(elements)), SelfAttention(elements, fields, heads)
        self.second_norm = Norm(fields, len(elements))
        self.gate, self.up = Linear(elements, token, hidden), Linear(elements, token, hidden)
        self.down = Linear(elements, hidden, token)

    def forward(self, grid):
        x = convert_to_tokens(grid + self.position(grid))
        x = x + drop_path(self.attention(self.first_norm(x)), self.drop, self.training)
        h = self.second_norm(x)
        x = x + drop_path(self.down(F.silu(self.gate(h)) * self.up(h)), self.drop, self.training)
        return convert_to_grid(x, grid.shape[2:])


class ViT(nn.Module):
    def __init__(self, elements, colors=1, classes=10, patch=4, fields=16, heads=2, depth=3, drop=0.05):
        super().__init__()
        self.embedding = Conv(elements, (colors, "trivial"), (fields, "regular"), patch, stride=patch)
        self.encoders = nn.Sequential(*(Encoder(elements, fields, heads, drop) for _ in range(depth)))
        self.norm = Norm(fields, len(elements))
        self.head = Linear(elements, (fields, "trivial"), (classes, "trivial"), bias=True)

    def forward(self, image):
        x = self.norm(convert_to_tokens(self.encoders(self.embedding(image))))
        return self.head(x.unflatten(2, (-1, self.norm.order)).amax(3).mean(1))


class Modulate(nn.Module):
    def __init__(self, elements, fields, groups):
        super().__init__()
        self.groups = groups
        self.scale = Linear(elements, (64, "trivial"), (fields, "regular"))
        self.shift = Linear(elements, (64, "trivial"), (fields, "regular"), bias=True)

    def forward(self, x, time):
        scale, shift = 1 + self.scale(time)[..., None, None], self.shift(time)[..., None, None]
        return F.silu(torch.addcmul(shift, F.group_norm(x, self.groups), scale))


class Residual(nn.Module):
    def __init__(self, elements, fields, groups):
        super().__init__()
        create_conv = partial(Conv, elements, (fields, "regular"), (fields, "regular"), 3, padding=1)
        self.norm, self.first = Norm(fields, len(elements), groups), create_conv()
        self.modulate, self.second = Modulate(elements, fields, groups), create_conv()

    def forward(self, x, time):
        return x + self.second(self.modulate(self.first(F.silu(self.norm(x))), time))


class Denoiser(nn.Module):
    def __init__(self, elements, colors=3, fields=4, groups=4, heads=2):
        super().__init__()
        types = [(fields << level, "regular") for level in range(4)]
        shapes = [(16, 64), (64, 64), (64,), (64,)]
        self.time = nn.ParameterList(nn.Parameter(torch.randn(shape)) for shape in shapes)
        self.stem, self.down = Conv(elements, (colors, "trivial"), types[0], 3, padding=1), nn.ModuleList()
        for fine, coarse in pairwise(types):
            conv = Conv(elements, fine, coarse, 4, stride=2, padding=1)
            self.down.append(nn.ModuleList([conv, Residual(elements, coarse[0], groups)]))
        self.norm = Norm(types[3][0], len(elements), groups)
        self.attention, self.up = SelfAttention(elements, types[3][0], heads), nn.ModuleList()
        for level in (2, 1, 0):
            conv = TransposedConv(elements, types[level + 1], types[level], 2, stride=2)
            block = (Residual if level else Modulate)(elements, types[level][0], groups)
            self.up.append(nn.ModuleList([conv, block]))
        self.head = Conv(elements, types[0], (colors, "trivial"), 3, padding=1)

    def forward(self, image, t):
        time = (-0.5 * (15 * t - torch.arange(16)).square()).exp()
        for weight, bias in zip(self.time[:2], self.time[2:]):
            time = _SILU_GAIN * F.silu(torch.addmm(bias, time, weight, alpha=len(weight) ** -0.5))
        x, skips = self.stem(image), []
        for conv, block in self.down:
            skips.append(x)
            x = block(conv(x), time)
        x = x + convert_to_grid(self.attention(convert_to_tokens(self.norm(x))), x.shape[2:])
        for conv, block in self.up:
            x = block(skips.pop() + conv(x), time)
        return self.head(x)
