"""Layers drawn at random: each is rejected or exactly equivariant, and has all the weights that it could."""

from random import Random

import numpy as np
import pytest
import torch

from gcomp.support.diagnostics import SpecError
from gcomp.symbolic.representations import irreps
from tests.oracles import characters
from tests.specs import assert_equivariant, check_model, create_model, draw_normal, format_spec

pytestmark = pytest.mark.usefixtures("reference")


class Draw:
    def __init__(self, seed):
        self.random = Random(seed)
        self.name = list(characters.GENERATORS)[seed % len(characters.GENERATORS)]
        self.group = characters.generate_closure(characters.GENERATORS[self.name])
        self.rank = len(self.group[0])
        self.hexagonal = any(np.abs(g).sum() > self.rank for g in self.group)

    def numbers(self, *choices):
        """Mostly the same on all axes."""
        if self.hexagonal or self.random.random() < 0.85:
            return [self.random.choice(choices)] * self.rank
        return self.random.choices(choices, k=self.rank)

    def size(self):
        if self.hexagonal:
            return self.numbers(5, 7, 9)
        return self.random.choices([4, 5] if self.rank == 3 else [5, 6, 7, 8], k=self.rank)

    def field(self):
        """As a spec writes it, and its character."""
        kind = self.random.choice(["trivial", "regular", "regular", "vector", "irrep", "quotient"])
        if kind == "vector":
            return kind, np.array([np.trace(g) for g in self.group])
        if kind == "irrep":
            own = check_model(format_spec(self.name, "x: trivial", "x")).models[0].builder.group.finite
            irrep = self.random.choice(irreps(own))
            return str(irrep), np.array(
                [np.trace(irrep.get_matrix(tuple(map(tuple, g)))) for g in self.group]
            )
        element = self.random.choice(self.group)
        part = {"trivial": self.group, "regular": self.group[:1]}.get(kind) or characters.generate_closure(
            [element]
        )
        text = f"quotient(matrices({element.tolist()}))" if kind == "quotient" else kind
        return text, characters.compute_quotient_character(self.group, part)

    def type(self):
        terms = 1 if len(self.group) > 12 else self.random.choice([1, 1, 2])
        fields = [(self.random.choice([1, 2]), *self.field()) for _ in range(terms)]
        return " + ".join(f"{n} * {text}" for n, text, _ in fields), sum(n * chi for n, _, chi in fields)

    def kernel(self):
        """As a spec writes it, and its offsets."""
        if self.random.random() < 0.7:
            size = self.numbers(1, 3, 3, 3, 2) if self.hexagonal else self.numbers(1, 2, 3, 3)
            return size, characters.list_box_offsets(size, self.hexagonal)
        offsets = {tuple(self.random.choices([-1, 0, 1], k=self.rank)) for _ in range(2)}
        if self.random.random() < 0.6:
            offsets = {tuple((g @ offset).tolist()) for g in self.group for offset in offsets}
        return [list(offset) for offset in sorted(offsets)], sorted(offsets)

    def layer(self, kind, target, kernel):
        """The call, without its closing bracket."""
        sampling = f"stride={self.numbers(1, 2, 2, 3)}, padding={self.numbers(0, 1)}"
        if kind == "pool":
            return f"pool(x, {self.random.choice(['max', 'mean'])}, {kernel}, {sampling}"
        boundary = self.random.choice(
            ["zeros"] if self.hexagonal else ["zeros", "circular", "reflect", "replicate"]
        )
        sampling += f", dilation={self.numbers(1, 1, 1, 2)}, boundary={boundary}"
        call = f"{kind}(x, {target}, {kernel}, {sampling}"
        if self.random.random() < 0.25:
            call += f", origin={self.numbers(0, 1)}" if kind == "conv" else ", output_padding=1"
        return f"{call}, unreached=zero"


def breaks_symmetry(built, x):
    (port,), result = built.outputs, built(x)
    for element in port.elements:
        try:
            transformed, expected = built(built.inputs["x"].act(element, x)), port.act(element, result)
        except ValueError as error:
            assert "at least" in str(error), error
            return True
        if transformed.shape != expected.shape or (transformed - expected).abs().max() > 1e-6:
            return True
    return False


def check_outcome(seed):
    draw = Draw(seed)
    (source, before), (target, after), (kernel, offsets), size = (
        draw.type(),
        draw.type(),
        draw.kernel(),
        draw.size(),
    )
    kind = draw.random.choice(["conv", "conv", "conv_transpose", "pool"])
    call, parameters = draw.layer(kind, target, kernel), f"x: grid{size} of {source}"
    x, dimension = (
        draw_normal(1, round(before[0]), *size),
        characters.compute_filter_dimension(draw.group, offsets, before, after),
    )
    if kind != "pool" and not dimension:
        return "zero"
    try:
        built = create_model(draw.name, parameters, f"{call})")
    except SpecError as refusal:
        if "inexact=true" not in str(refusal).splitlines()[-1]:
            return "refused"
        try:
            allowed = create_model(draw.name, parameters, f"{call}, inexact=true)")
        except SpecError as error:
            assert "at least" in str(error), error
            return "refused"
        assert breaks_symmetry(allowed, x), call
        return "broken"
    assert_equivariant(built, x)
    if kind != "pool":
        weights = sum(w.numel() for name, w in built.named_parameters() if "weight" in name)
        biases = sum(w.numel() for w in built.parameters()) - weights
        assert (weights, biases) == (dimension, round(after.mean())), call
    return "exact"


@pytest.mark.parametrize(
    "first", [0, 45, *(pytest.param(n, marks=pytest.mark.slow) for n in range(90, 900, 45))]
)
def test_a_layer_is_exact_and_complete_or_rejected_with_reason(first):
    outcomes = []
    for seed in range(first, first + 45):
        torch.manual_seed(seed)
        outcomes.append(check_outcome(seed))
    assert outcomes.count("exact") >= 10 and "broken" in outcomes
