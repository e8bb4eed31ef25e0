"""Trains a p4m U-Net to predict the noise in 256x256 images of coloured discs, as a diffusion model does."""

from pathlib import Path

import torch
from training import train

import gcomp

IMAGES, SIDE, EPOCHS, DISCS = 24, 256, 4, 12


def draw_images(count):
    images = 2 * torch.rand(count, 3, 1, 1) - 1
    for _ in range(DISCS):
        centres, radii = SIDE * torch.rand(2, count, 1, 1, 1), SIDE / 4 * torch.rand(count, 1, 1, 1)
        distances = torch.hypot(torch.arange(SIDE)[:, None] - centres[0], torch.arange(SIDE) - centres[1])
        images = torch.where(distances < radii, 2 * torch.rand(count, 3, 1, 1) - 1, images)
    return images


class NoiseError(torch.nn.Module):
    """Adds noise by the cosine schedule, and returns the error of the denoiser's prediction of that noise."""

    def __init__(self, denoiser):
        super().__init__()
        self.denoiser = denoiser

    def forward(self, images, times=None):
        times = torch.rand(len(images), 1) if times is None else times
        angles, noise = torch.pi / 2 * times[:, :, None, None], torch.randn_like(images)
        return self.denoiser(angles.cos() * images + angles.sin() * noise, times) - noise


def main():
    torch.manual_seed(0)
    denoiser = gcomp.load(Path(__file__).with_name("diffusion.geq")).Denoiser()
    model, images, times = NoiseError(denoiser), draw_images(4), torch.linspace(0.2, 0.8, 4)[:, None]
    with torch.no_grad():
        initial_loss = model(images, times).square().mean()
    train(
        model,
        draw_images(IMAGES),
        torch.zeros(IMAGES),
        EPOCHS,
        1,
        lambda error, _: error.square().mean(),
        0.0015,
    )
    with torch.no_grad():
        print(f"Test loss before training: {initial_loss:.3f}")
        print(f"Test loss after training: {model(images, times).square().mean():.3f}")
        expected = denoiser(images[:1], times[:1]).rot90(1, (-2, -1))
        error = (
            denoiser(images[:1].rot90(1, (-2, -1)), times[:1]) - expected
        ).abs().max() / expected.abs().max()
        print(f"Equivariance error: {error:.1e}")


if __name__ == "__main__":
    main()
