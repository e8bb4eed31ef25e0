"""Steerable networks in escnn, with the layers of the specs in `bench/suites/steerable.py`."""

from collections.abc import Sequence

import torch
from escnn import gspaces, nn

_SIDE, _CLASS_COUNT = 29, 10
# The kernel and the padding of each layer of the classifier
_WINDOWS = ((7, 1), (5, 2), (5, 2), (5, 2), (5, 2), (5, 1))


def create_space(group: str) -> gspaces.GSpace2D:
    """`group` is written as in a spec."""
    count = int(group[2:-1]) if "(" in group else -1
    return (gspaces.flipRot2dOnR2 if group[0] in "DO" else gspaces.rot2dOnR2)(count)


class _Network(torch.nn.Module):
    """`body` ends in invariant fields. `head` takes their means."""

    def __init__(self, body: Sequence[nn.EquivariantModule], head: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.head = nn.SequentialModule(*body), head

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.body.in_type(image)).tensor.mean((2, 3)))


def _create_head(width: int) -> torch.nn.Module:
    layers = torch.nn.Linear(width, 64), torch.nn.SiLU(), torch.nn.Linear(64, _CLASS_COUNT)
    return torch.nn.Sequential(*layers)


def _create_regular_type(space: gspaces.GSpace2D, field_count: int) -> nn.FieldType:
    return nn.FieldType(space, [space.regular_repr] * field_count)


def create_classifier(group: str, widths: Sequence[int]) -> torch.nn.Module:
    """The network of `examples/steerable_c8.geq`, for any C(n) or D(n)."""
    space = create_space(group)
    body = [nn.MaskModule(nn.FieldType(space, [space.trivial_repr]), _SIDE)]
    for index, (width, (kernel, padding)) in enumerate(zip(widths, _WINDOWS, strict=True)):
        type = _create_regular_type(space, width)
        conv = nn.R2Conv(body[-1].out_type, type, kernel, padding, bias=False)
        body += [conv, nn.InnerBatchNorm(type), nn.ReLU(type, inplace=True)]
        body += [nn.PointwiseAvgPoolAntialiased(type, 0.66, 2)] if index in (1, 3) else []
    return _Network([*body, nn.GroupPooling(body[-1].out_type)], _create_head(widths[-1]))


def create_fourier_classifier(
    widths: Sequence[int], frequency: int = 3, samples: int = 16
) -> torch.nn.Module:
    """The same windows under SO(2). The last convolution makes invariants."""
    space = create_space("SO2")
    body = [nn.MaskModule(nn.FieldType(space, [space.trivial_repr]), _SIDE)]
    for index, (width, (kernel, padding)) in enumerate(zip(widths[:-1], _WINDOWS)):
        activation = nn.FourierELU(
            space, width, space.fibergroup.bl_irreps(frequency), N=samples, inplace=True
        )
        type = activation.in_type
        conv = nn.R2Conv(body[-1].out_type, type, kernel, padding, bias=False)
        body += [conv, nn.IIDBatchNorm2d(type), activation]
        body += [nn.PointwiseAvgPoolAntialiased(type, 0.66, 2)] if index in (1, 3) else []
    invariants = nn.FieldType(space, [space.trivial_repr] * widths[-1])
    body.append(nn.R2Conv(body[-1].out_type, invariants, *_WINDOWS[-1], bias=False))
    return _Network(body, _create_head(widths[-1]))


class _WideBlock(nn.EquivariantModule):
    """A pre-activation residual block. It has a convolution as its shortcut if it changes the type."""

    def __init__(self, source: nn.FieldType, width: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.in_type, self.out_type = source, _create_regular_type(source.gspace, width)
        target, options = self.out_type, {"bias": False, "frequencies_cutoff": lambda radius: 3 * radius}
        self.activate = nn.SequentialModule(nn.InnerBatchNorm(source), nn.ReLU(source, inplace=True))
        self.shortcut = nn.R2Conv(source, target, 1, stride=stride, bias=False) if source != target else None
        self.branch = nn.SequentialModule(
            nn.R2Conv(source, target, kernel, kernel // 2, stride, **options),
            nn.InnerBatchNorm(target),
            nn.ReLU(target, inplace=True),
            nn.R2Conv(target, target, kernel, kernel // 2, **options),
        )

    def forward(self, x: nn.GeometricTensor) -> nn.GeometricTensor:
        h = self.activate(x)
        return (self.shortcut(h) if self.shortcut else x) + self.branch(h)

    def evaluate_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.branch.evaluate_output_shape(input_shape)


def create_wide_resnet(
    widths: Sequence[int] = (2, 8, 24, 64), depth: int = 2, colors: int = 1
) -> torch.nn.Module:
    """The network of `examples/wide_resnet.geq`: stages under D(8), D(4) and D(1)."""
    space = create_space("D(8)")
    image, stem = nn.FieldType(space, [space.trivial_repr] * colors), _create_regular_type(space, widths[0])
    body = [nn.R2Conv(image, stem, 5, 2, bias=False, frequencies_cutoff=lambda radius: 3 * radius)]
    for width, rotation_count, kernel, stride in zip(widths[1:], (8, 4, 1), (5, 3, 3), (1, 2, 2)):
        if rotation_count < 8:
            restriction = nn.RestrictionModule(body[-1].out_type, (0, rotation_count))
            body += [restriction, nn.DisentangleModule(restriction.out_type)]
        for index in range(depth):
            body.append(_WideBlock(body[-1].out_type, width, kernel, 1 if index else stride))
    type = body[-1].out_type
    body += [nn.InnerBatchNorm(type), nn.ReLU(type, inplace=True), nn.GroupPooling(type)]
    return _Network(body, torch.nn.Linear(widths[-1], _CLASS_COUNT))
