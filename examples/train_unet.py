"""Trains a p4m U-Net to find discs and triangles in noise. In training all triangles point the same way.
It is tested on larger images, as they are and rotated, and then exported to plain torch."""

from pathlib import Path

import torch
from training import compute_equivariance_error, train

import gcomp
from gcomp.export import to_torch

IMAGES, EPOCHS = 512, 6
DISC, TRIANGLE = 1, 2


def draw_scenes(count, side):
    """Images with one shape of each kind, of the same brightness; and the class of each pixel."""
    labels = torch.zeros(count, side, side, dtype=torch.long)
    for kind in (DISC, TRIANGLE):
        centres, size = 5 + (side - 11) * torch.rand(2, count, 1, 1), 3.5 + 2 * torch.rand(count, 1, 1)
        y, x = torch.arange(side)[:, None] - centres[0], torch.arange(side) - centres[1]
        labels[torch.hypot(y, x) < size if kind == DISC else (y < size) & (2 * x.abs() < y + size)] = kind
    return (labels > 0)[:, None] + 0.3 * torch.randn(count, 1, side, side), labels


@torch.no_grad()
def compute_mean_iou(model, images, labels):
    """The intersection over the union, averaged over the two shapes."""
    predicted = model(images).argmax(1)
    pairs = [(predicted == kind, labels == kind) for kind in (DISC, TRIANGLE)]
    return sum((a & b).sum().item() / (a | b).sum().item() for a, b in pairs) / len(pairs)


def main():
    torch.manual_seed(0)
    model = gcomp.load(Path(__file__).with_name("unet.geq")).UNet()
    train(model, *draw_scenes(IMAGES, 24), EPOCHS, batch_size=8)
    images, labels = draw_scenes(64, 40)
    rotated = images.rot90(1, (-2, -1)), labels.rot90(1, (-2, -1))
    print(f"Overlap on upright scenes: {compute_mean_iou(model, images, labels):.1%}")
    print(f"Overlap on rotated scenes: {compute_mean_iou(model, *rotated):.1%}")
    print(f"Overlap of the exported model: {compute_mean_iou(to_torch(model), images, labels):.1%}")
    print(f"Equivariance error: {compute_equivariance_error(model, images[:4]):.1e}")


if __name__ == "__main__":
    main()
