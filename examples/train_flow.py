"""Trains a network to advance Burgers' equation on a periodic grid, and tests it on a larger one.

A velocity's components are along the rows' axis and then the columns', as the tensor's axes are.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from training import compute_equivariance_error, train

import gcomp

FIELDS, EPOCHS = 512, 12
VISCOSITY, TIME, STEPS = 0.2, 1.0, 20


def draw_smooth_fields(count, height, width):
    frequencies = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(width))
    spectrum = torch.fft.fft2(torch.randn(count, 2, height, width)) * torch.exp(-((frequencies / 0.1) ** 2))
    fields = torch.fft.ifft2(spectrum).real
    return 0.7 * fields / fields.std()


def integrate_burgers(u):
    """du/dt = viscosity * laplacian(u) - (u . grad) u, by central differences."""
    for _ in range(STEPS):
        change = 0
        for component, axis in enumerate((-2, -1)):
            ahead, behind = u.roll(-1, axis), u.roll(1, axis)
            change += VISCOSITY * (ahead - 2 * u + behind) - u[:, component, None] * (ahead - behind) / 2
        u = u + TIME / STEPS * change
    return u


def main():
    torch.manual_seed(0)
    model = gcomp.load(Path(__file__).with_name("flow.geq")).Flow()
    before = draw_smooth_fields(FIELDS, 16, 16)
    train(model, before, integrate_burgers(before), EPOCHS, batch_size=8, loss=F.mse_loss)
    before = draw_smooth_fields(16, 32, 48)
    after = integrate_burgers(before)
    print(f"Relative error of leaving the field as it is: {(before - after).norm() / after.norm():.1%}")
    print(f"Relative error of the network: {(model(before) - after).norm() / after.norm():.1%}")
    error = compute_equivariance_error(model, before[:2], shift=(5, -3), boundary="circular")
    print(f"Equivariance error, with a shift around the grid: {error:.1e}")


if __name__ == "__main__":
    main()
