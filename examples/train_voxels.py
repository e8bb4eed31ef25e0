"""Learns the eight 3D Tetris pieces as voxels, in one pose each, and recognises them in all 24 poses.

Two pieces are mirror images. The group p432 has no mirrors, so the network can tell them apart.
"""

from pathlib import Path

import torch
from train_tetris import PIECES
from training import compute_accuracy, compute_equivariance_error, train

import gcomp

COPIES, EPOCHS, SIDE = 32, 12, 8


def draw_volumes(copies):
    """Each piece at random positions, in a little noise; and the labels."""
    pieces, labels = torch.tensor(list(PIECES.values())), torch.arange(len(PIECES)).repeat(copies)
    voxels = 0.05 * torch.randn(len(labels), 1, SIDE, SIDE, SIDE)
    for volume, piece in zip(voxels, pieces[labels]):
        volume[0, *(piece - piece.amin(0) + torch.randint(1, SIDE - 4, (3,))).T] += 1
    return voxels, labels


def main():
    torch.manual_seed(0)
    model = gcomp.load(Path(__file__).with_name("voxels.geq")).Pieces()
    train(model, *draw_volumes(COPIES), EPOCHS, batch_size=16, rate=0.03)
    (port,), (voxels, labels) = model.inputs.values(), draw_volumes(8)
    rotated = [compute_accuracy(model, port.act(g, voxels), labels) for g in port.elements[1:]]
    print(f"Accuracy in the training pose: {compute_accuracy(model, voxels, labels):.1%}")
    print(f"Accuracy in the worst of the other {len(rotated)} poses: {min(rotated):.1%}")
    print(f"Equivariance error: {compute_equivariance_error(model, voxels[:2]):.1e}")


if __name__ == "__main__":
    main()
