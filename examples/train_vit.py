"""Trains a p4m vision transformer on 4,000 upright MNIST digits, and tests it on 1,000 others, upright and
rotated. It cannot tell a digit from its mirror image."""

from pathlib import Path

import torch
from training import compute_accuracy, compute_equivariance_error, load_digits, train

import gcomp

EPOCHS = 6


def main():
    torch.manual_seed(0)
    training, (images, labels) = load_digits()
    model = gcomp.load(Path(__file__).with_name("vit_p4m.geq")).ViT()
    train(model, *training, EPOCHS, rate=0.03)
    rotated = images.rot90(1, (-2, -1))
    print(f"Accuracy on upright test digits: {compute_accuracy(model, images, labels):.1%}")
    print(f"Accuracy on rotated test digits: {compute_accuracy(model, rotated, labels):.1%}")
    print(f"Equivariance error: {compute_equivariance_error(model, images[:4]):.1e}")


if __name__ == "__main__":
    main()
