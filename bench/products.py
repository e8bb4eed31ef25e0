"""The tensor products of well-known potentials."""

from typing import NamedTuple

from e3nn import o3


class Product(NamedTuple):
    name: str
    features: str
    harmonics: str
    radial: tuple[int, ...]

    def arguments(self) -> tuple[o3.Irreps, o3.Irreps, o3.Irreps, list[tuple]]:
        """One `uvu` path, with an output of its own, for each triple whose result is among the harmonics."""
        features, harmonics = o3.Irreps(self.features), o3.Irreps(self.harmonics)
        paths = [
            (i, j, (channels, result))
            for i, (channels, first) in enumerate(features)
            for j, (_, second) in enumerate(harmonics)
            for result in first * second
            if result in harmonics
        ]
        outputs = o3.Irreps([output for _, _, output in paths])
        return features, harmonics, outputs, [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)]


PRODUCTS = [
    Product("MACE small", "128x0e", "0e+1o+2e+3o", (10, 64, 64, 64)),
    Product("MACE medium", "128x0e+128x1o", "0e+1o+2e+3o", (10, 64, 64, 64)),
    Product("MACE large", "128x0e+128x1o+128x2e", "0e+1o+2e+3o", (10, 64, 64, 64)),
    Product("NequIP large", "128x0e+64x1o+32x2e+32x3o", "0e+1o+2e+3o", (8, 128)),
    Product("SevenNet-0", "128x0e+64x1e+32x2e", "0e+1e+2e", (8, 64, 64)),
    Product("odd widths", "40x0e+24x1o+12x2e", "0e+1o+2e", (8, 48)),
]
