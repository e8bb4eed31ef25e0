"""Trains a C(8) steerable classifier and P4CNN on the same 4,000 MNIST digits, each rotated by its own
arbitrary angle, and tests them on 1,000 others."""

from pathlib import Path

import torch
import torch.nn.functional as F
from train_rotated_digits import rotate_images
from training import compute_accuracy, compute_equivariance_error, load_digits, train

import gcomp

# The larger model takes fewer.
P4_EPOCHS, C8_EPOCHS = 5, 3


def main():
    torch.manual_seed(0)
    digits = [(rotate_images(images), labels) for images, labels in load_digits()]
    # An odd side lets each stride sample the centre.
    enlarged = [(F.interpolate(images, 29, mode="bilinear"), labels) for images, labels in digits]
    P4CNN = gcomp.load(Path(__file__).with_name("p4cnn.geq")).P4CNN
    Classifier = gcomp.load(Path(__file__).with_name("steerable_c8.geq")).Classifier
    table = [f"{'Model':16}{'Parameters':>12}{'Test error':>12}{'Error under p4':>16}"]
    for model, (training, test), epochs in (
        (P4CNN(), digits, P4_EPOCHS),
        (Classifier(), enlarged, C8_EPOCHS),
    ):
        train(model, *training, epochs)
        parameters = sum(weight.numel() for weight in model.parameters())
        error_rate = 1 - compute_accuracy(model, *test)
        asymmetry = compute_equivariance_error(model, test[0][:32])
        table.append(f"{type(model).__name__:16}{parameters:12,}{error_rate:12.1%}{asymmetry:16.1e}")
    print(*table, sep="\n")


if __name__ == "__main__":
    main()
