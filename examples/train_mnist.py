"""Trains P4CNN on 4,000 upright MNIST digits, and tests it on 1,000 others, upright and rotated."""

import subprocess
import sys
from pathlib import Path

import torch
from training import compute_accuracy, load_digits, train

EPOCHS = 10


def main():
    subprocess.run(
        [sys.executable, "-m", "gcomp", "build", Path(__file__).with_name("p4cnn.geq")], check=True
    )
    from p4cnn import P4CNN

    torch.manual_seed(0)
    training, (images, labels) = load_digits()
    model = P4CNN()
    train(model, *training, EPOCHS)
    rotated = torch.stack([image.rot90(1 + n % 3, (-2, -1)) for n, image in enumerate(images)])
    print(f"Accuracy on upright test digits: {compute_accuracy(model, images, labels):.1%}")
    print(f"Accuracy on rotated test digits: {compute_accuracy(model, rotated, labels):.1%}")


if __name__ == "__main__":
    main()
