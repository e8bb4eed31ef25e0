"""Seeded arguments for a tensor product, and graphs."""

import random

import torch

from tests.oracles.e3nn_graph import o3


def draw_irreps(rng, multiplicities=(1, 2, 3), count=3):
    """Unsorted, and often repeated."""
    return [
        (rng.choice(multiplicities), o3.Irrep(rng.randint(0, 2), rng.choice((1, -1)))) for _ in range(count)
    ]


def draw_product(seed, multiplicities=(1, 2, 3)):
    """Several paths go into one output, and nothing reaches some others."""
    rng = random.Random(seed)
    x, y = (draw_irreps(rng, multiplicities) for _ in "xy")
    out, paths = [(2, o3.Irrep("1e"))], []
    for _ in range(4):
        i, j = rng.randrange(3), rng.randrange(3)
        (u, a), (v, b), w = x[i], y[j], rng.choice(multiplicities)
        modes = {"uvw": w, "uvu": u, "uvv": v, "uvuv": u * v}
        if u == v > 1:
            modes |= {"uuw": w, "uuu": u, "uvu<v": u * (u - 1) // 2, "u<vw": w}
        mode = rng.choice([*modes, "uvw"])
        summand = (modes[mode], rng.choice(list(a * b)))
        if summand not in out:
            out.append(summand)
        has_weight = mode.endswith("w") or rng.random() < 0.7
        paths.append((i, j, out.index(summand), mode, has_weight, rng.uniform(0.5, 2)))
    paths.append((*paths[0][:4], True))
    options = {
        "irrep_normalization": rng.choice(["component", "norm", "none"]),
        "path_normalization": rng.choice(["element", "path", "none"]),
        "shared_weights": rng.random() < 0.5,
    }
    for name, irreps in (("in1_var", x), ("in2_var", y), ("out_var", out)):
        options[name] = [rng.uniform(0.5, 2) for _ in irreps]
    return [*map(o3.Irreps, (x, y, out)), paths], options


def draw_graph(seed):
    """Unsorted edges with a self edge and a repeated pair, from more senders than there are receivers. The
    last receiver gets nothing. Returns the edges and both counts."""
    rng = random.Random(seed)
    receivers = rng.randint(2, 5)
    senders = receivers + rng.randint(0, 3)
    pairs = [(rng.randrange(senders), rng.randrange(receivers - 1)) for _ in range(rng.randint(1, 9))]
    pairs += [(0, 0), pairs[0]]
    rng.shuffle(pairs)
    return torch.tensor(pairs, dtype=rng.choice([torch.int32, torch.int64])).T, senders, receivers
