"""The further lattice models of `examples/`. Each takes its group's matrices."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.reference_models.lattice import Activate, Head
from bench.reference_models.steerable import Conv, Pixelwise, TransposedConv

_IMAGE = (1, "trivial")


def _create_regular_type(fields):
    return (fields, "regular")


class GroupMax(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x if self.order == 1 else x.unflatten(1, (-1, self.order)).amax(2)


class DigitBaseline(nn.Sequential):
    def __init__(self, elements):
        def conv(source, target, kernel):
            return [
                Conv(elements, (source, "trivial"), _create_regular_type(target), kernel),
                GroupMax(len(elements)),
            ]

        def layer(source):
            return [*conv(source, 20, 3), nn.BatchNorm2d(20), nn.ReLU(True)]

        layers = [*layer(1), *layer(20), nn.MaxPool2d(2), *(part for _ in range(4) for part in layer(20))]
        super().__init__(*layers, *conv(20, 10, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Flow(nn.Module):
    def __init__(self, elements):
        super().__init__()
        vector, hidden = (1, "vector"), _create_regular_type(8)
        self.first, self.second = Conv(elements, vector, hidden, 3), Conv(elements, hidden, hidden, 3)
        self.last = Conv(elements, hidden, vector, 3, bias=False)

    def forward(self, velocity):
        h = velocity
        for conv in (self.first, self.second):
            h = F.silu(conv(F.pad(h, [1] * 4, "circular")))
        return velocity.add(self.last(F.pad(h, [1] * 4, "circular")), alpha=0.2)


def create_hexagon_mask(side):
    offsets = torch.arange(side) - side // 2
    return (offsets[:, None] + offsets).abs() <= side // 2


class _OnCells(nn.Module):
    """Batch norm and ReLU on a hexagon's cells alone."""

    def __init__(self, fields, side):
        super().__init__()
        self.activate = Activate(fields)
        self.register_buffer("cells", create_hexagon_mask(side).flatten().nonzero()[:, 0])

    def forward(self, x):
        inside = self.activate(x.flatten(2).index_select(2, self.cells)[..., None])[..., 0]
        return torch.zeros_like(x).flatten(2).index_copy(2, self.cells, inside).reshape(x.shape)


class Segmenter(nn.Module):
    def __init__(self, elements, fields):
        super().__init__()
        narrow, wide = _create_regular_type(fields), _create_regular_type(2 * fields)
        self.fine = nn.Sequential(Conv(elements, _IMAGE, narrow, 3, padding=1), _OnCells(fields, 33))
        self.coarse = nn.Sequential(
            Conv(elements, narrow, wide, 3, stride=2, padding=1), _OnCells(2 * fields, 17)
        )
        self.up = TransposedConv(elements, wide, narrow, 3, stride=2, padding=1)
        self.head = Pixelwise(4 * fields, 2, 2)
        self.register_buffer("inside", create_hexagon_mask(33))

    def forward(self, image):
        fine = self.fine(image * self.inside)
        h = torch.cat([fine, F.relu(self.up(self.coarse(fine)))], 1)
        # Element 6 f + k flips if f, and rotates k times. The even rotations are p3.
        return self.head(h.unflatten(1, (-1, 3, 2)).amax(2).flatten(1, 2)) * self.inside


class UNet(nn.Module):
    def __init__(self, elements, fields):
        super().__init__()

        def layer(source, target, kind="regular"):
            conv = Conv(elements, (source, kind), _create_regular_type(target), 3, bias=False, padding=1)
            return nn.Sequential(conv, Activate(target))

        wide = 2 * fields
        self.fine = layer(1, fields, "trivial")
        self.middle = nn.Sequential(nn.MaxPool2d(2), layer(fields, wide))
        self.coarse = nn.Sequential(
            nn.MaxPool2d(2), layer(wide, wide), layer(wide, wide), nn.Upsample(None, 2)
        )
        transposed = TransposedConv(
            elements, _create_regular_type(wide), _create_regular_type(fields), 2, stride=2
        )
        self.up = nn.Sequential(layer(2 * wide, wide), transposed, nn.ReLU(True))
        self.head = nn.Sequential(layer(wide, fields), Pixelwise(fields, len(elements), 3))

    def forward(self, image):
        fine = self.fine(image)
        middle = self.middle(fine)
        return self.head(torch.cat([fine, self.up(torch.cat([middle, self.coarse(middle)], 1))], 1))


class Shapes(nn.Sequential):
    def __init__(self, elements, fields):
        super().__init__(
            *(
                Conv(elements, _IMAGE, _create_regular_type(fields), 3, padding=1),
                Activate(fields),
                nn.MaxPool3d(2),
            ),
            *(
                Conv(elements, _create_regular_type(fields), _create_regular_type(2 * fields), 2, stride=2),
                Activate(2 * fields),
            ),
            *(GroupMax(len(elements)), nn.AdaptiveAvgPool3d(1), nn.Flatten(), Head(2 * fields, 8)),
        )


class Pieces(nn.Sequential):
    def __init__(self, elements):
        super().__init__(
            *(Conv(elements, _IMAGE, _create_regular_type(4), 3, padding=1), nn.ReLU(True)),
            *(
                Conv(elements, _create_regular_type(4), _create_regular_type(16), 1),
                nn.ReLU(True),
                GroupMax(len(elements)),
            ),
            *(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.BatchNorm1d(16), Head(16, 8)),
        )
