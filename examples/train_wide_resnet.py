"""Trains a Wide ResNet that goes from D(8) down to D(1) on 4,000 upright MNIST digits, and tests it on 1,000
others and on their mirror images."""

from pathlib import Path

import torch
import torch.nn.functional as F
from training import compute_accuracy, load_digits, train

import gcomp

EPOCHS = 2


def main():
    torch.manual_seed(0)
    training, (images, labels) = [(F.interpolate(x, 29, mode="bilinear"), y) for x, y in load_digits()]
    model = gcomp.load(
        Path(__file__).with_name("wide_resnet.geq"), widths=[1, 3, 8, 32], depth=1
    ).WideResNet()
    train(model, *training, EPOCHS)
    print(f"Test accuracy: {compute_accuracy(model, images, labels):.1%}")
    print(f"Mirrored:      {compute_accuracy(model, images.flip(-1), labels):.1%}")
    print(f"Exported:      {compute_accuracy(gcomp.export.to_torch(model), images, labels):.1%}")


if __name__ == "__main__":
    main()
