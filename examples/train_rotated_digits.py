"""Trains Cohen and Welling's three models on 4,000 MNIST digits, each rotated by its own arbitrary angle,
and tests them on 1,000 others."""

from pathlib import Path

import torch
import torch.nn.functional as F
from training import compute_accuracy, compute_equivariance_error, load_digits, train

import gcomp

EPOCHS = 5


def rotate_images(images):
    angles = 2 * torch.pi * torch.rand(len(images))
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, images.shape, align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def main():
    torch.manual_seed(0)
    training, test = [(rotate_images(images), labels) for images, labels in load_digits()]
    baselines = gcomp.load(Path(__file__).with_name("digit_baselines.geq"))
    P4CNN = gcomp.load(Path(__file__).with_name("p4cnn.geq")).P4CNN
    table = [f"{'Model':16}{'Parameters':>12}{'Test error':>12}{'Equivariance error':>20}"]
    for model in (baselines.PlainCNN(), baselines.RotationPooling(), P4CNN()):
        train(model, *training, EPOCHS)
        parameters = sum(weight.numel() for weight in model.parameters())
        error_rate = 1 - compute_accuracy(model, *test)
        asymmetry = compute_equivariance_error(model, test[0][:32], typed_model=P4CNN)
        table.append(f"{type(model).__name__:16}{parameters:12,}{error_rate:12.1%}{asymmetry:20.1e}")
    print(*table, sep="\n")


if __name__ == "__main__":
    main()
