"""Learns the eight 3D Tetris pieces in one pose each, and recognises them in any other."""

from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import track

import gcomp

STEPS, POSES = 200, 100
PIECES = {
    "right screw": [(0, 0, 0), (0, 0, 1), (1, 0, 0), (1, 1, 0)],
    "left screw": [(0, 0, 0), (0, 0, 1), (1, 0, 0), (1, -1, 0)],
    "square": [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0)],
    "line": [(0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 0, 3)],
    "corner": [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)],
    "L": [(0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 1, 0)],
    "T": [(0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 1, 1)],
    "zigzag": [(0, 0, 0), (1, 0, 0), (1, 1, 0), (2, 1, 0)],
}


def compute_logits(model, positions):
    """From `[pieces, 4, 3]` positions. The four cubes of a piece are all joined to each other."""
    piece = torch.arange(len(positions)).repeat_interleave(4)
    edge_index = (piece[:, None] == piece).fill_diagonal_(False).nonzero().T
    cubes = positions.flatten(0, 1)
    r = cubes[edge_index[0]] - cubes[edge_index[1]]
    pooled = model(torch.ones(len(cubes), 1), r, edge_index).unflatten(0, (-1, 4)).sum(1)
    # A mirror negates the pseudoscalar, and so exchanges the two screws.
    odd, even = pooled[:, :1], pooled[:, 1:]
    return torch.cat([odd, -odd, even], dim=1)


def apply_random_poses(positions):
    skew = 3 * torch.randn(len(positions), 3, 3)
    return positions @ torch.linalg.matrix_exp(skew - skew.mT) + torch.randn(len(positions), 1, 3)


@torch.no_grad()
def compute_accuracy(model, positions, labels):
    return (compute_logits(model, positions).argmax(1) == labels).float().mean().item()


def main():
    torch.manual_seed(0)
    model = gcomp.load(Path(__file__).with_name("tetris.geq")).Tetris()
    positions, labels = torch.tensor(list(PIECES.values()), dtype=torch.float32), torch.arange(len(PIECES))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in track(range(STEPS), description="Training"):
        loss = F.cross_entropy(compute_logits(model, positions), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    posed = apply_random_poses(positions.repeat(POSES, 1, 1))
    print(f"Accuracy in the training pose: {compute_accuracy(model, positions, labels):.1%}")
    print(f"Accuracy in {POSES} random poses:  {compute_accuracy(model, posed, labels.repeat(POSES)):.1%}")


if __name__ == "__main__":
    main()
