"""A mutated spec gets a located error, or builds a model that is equivariant."""

import random
import re

import pytest
import torch

from gcomp import compiler
from gcomp.layers.framework.registry import list_enum_values, load_layers
from gcomp.layers.framework.values import list_approximate_layers
from gcomp.runtime.ports import FeatureSpec
from gcomp.support.diagnostics import SpecError
from gcomp.symbolic.groups import LATTICE_GROUPS, lattice_group
from gcomp.symbolic.quadrature import SAMPLE_SYMMETRIES
from tests.oracles.compare import assert_close
from tests.specs import check_model, list_elements, randomize_weights
from tests.stored.fixtures import SPECS, draw_arguments, flatten_all

STEPS = 80
TOKEN = re.compile(r"\d+x\d+[eo]|\d+\.\d+|\w+|\|>|\*\*|\n|\S")
SEEDS = [TOKEN.findall(path.read_text()) for path in SPECS.values()]
LINES = [line for path in SPECS.values() for line in path.read_text().splitlines()]

# A token is most often replaced by another of its kind, since few other changes get past the parser.
KINDS = [
    [
        *LATTICE_GROUPS,
        "O3",
        "SO3",
        "O2",
        "SO2",
        "C(3)",
        "D(4)",
        "S(3)",
        "S(12)",
        "matrices([[0, 1], [1, 0]])",
    ],
    ["0", "1", "2", "3", "4", "5", "-1", "0.25", "4.0", "1e30", "99999999", "[2, 1]", "[1, 3]", "[]", "true"],
    ["0e", "0o", "1o", "1e", "2e", "2o", "3o", "2x0e", "3x0e", "2x1o", "2x2e", "0x0e", "(0e + 1o)", "99o"],
    ["trivial", "regular", "vector", "defining", "irrep(1)", "irrep(2)", "quotient(p2)", "quotient(pm)"],
    ["trivial", "vector", "pseudoscalar", "frequency(1)", "frequency(2)"],
    sorted(load_layers()),
    sorted(list_enum_values()),
    ["x", "h", "g", "r", "y", "a", "b", "w", "lifted", "coarse", "fade", "radial", "species", "Hidden"],
    ["+", "-", "*", "/", "|>", ","],
    ["nodes", "edges", "grid", "grid[6, 6]", "grid[5, 5]", "grid[4, 6]"],
]
OPTIONS = sorted({p.name for layer in load_layers().values() for p in layer.parameters} - {"inexact"})


def mutate(tokens, generator):
    tokens, choice = list(tokens), generator.choice
    at, how = generator.randrange(len(tokens)), generator.random()
    closing = choice([n for n, token in enumerate(tokens) if token == ")"])
    if how < 0.65:
        at, kind = choice([(n, kind) for n, token in enumerate(tokens) for kind in KINDS if token in kind])
        tokens[at] = choice(kind)
    elif how < 0.73:
        tokens[closing] = f") |> {choice(KINDS[5])}"
    elif how < 0.83:
        tokens[closing] = f", {choice(OPTIONS)} = {choice(choice([KINDS[1], KINDS[6]]))} )"
    elif how < 0.92:
        tokens[at : at + 1] = choice([[], [tokens[at]] * 2, [choice(choice(SEEDS))]])
    else:
        lines = " ".join(tokens).split("\n")
        at = generator.randrange(len(lines))
        lines[at : at + 1] = choice([[], [lines[at]] * 2, [choice(LINES)], [f"repeat 2 {{ {lines[at]} }}"]])
        tokens = ["\n".join(lines)]
    return TOKEN.findall(" ".join(tokens))


def assert_commutes(model, is_approximate):
    values = draw_arguments(model, rows=2, side=5)
    ports = [p for p in (*model.inputs.values(), *model.outputs) if isinstance(p, FeatureSpec)]
    if ports[0].generators:
        large = ports[0].group == "S(12)"
        shared = [] if large else sorted(set.intersection(*(set(port.elements) for port in ports)))
        elements = [torch.randperm(12)] if large else random.Random(0).sample(shared, min(3, len(shared)))
    elif is_approximate:
        elements = lattice_group(SAMPLE_SYMMETRIES[ports[0].group]).definition.matrices
    else:
        elements = list_elements(ports[0].group)
    results = model(*values)
    for element in elements:
        transformed = model(*(port.act(element, x) for port, x in zip(model.inputs.values(), values)))
        outputs = [
            port.act(element, y) for port, y in zip(model.outputs, torch.utils._pytree.tree_leaves(results))
        ]
        # A result may be zero but for rounding, so the arguments' scale of one counts too.
        actual, expected = (
            flatten_all([tensors, torch.ones(1).double()]) for tensors in (transformed, outputs)
        )
        # A mutant may divide zero by zero, but then it does so in every pose.
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_close(actual[~actual.isnan()], expected[~expected.isnan()], str(element))


def try_build(text):
    try:
        spec = check_model(text)
    except SpecError as error:
        assert re.match(r"spec\.geq:\d+:\d+: error: ", str(error))
        return False
    for description in spec.models:
        model = getattr(compiler.import_spec_package(spec), description.name)().double().eval()
        try:
            assert_commutes(randomize_weights(model), bool(list_approximate_layers(description.features)))
        except ValueError as error:
            # Grids of undeclared size are rejected at run time.
            refusals = r"needs (grids of one batch|the same number|an odd n)|samples lie off centre"
            assert re.search(refusals, str(error)), error
    return True


def run_random_walk(seed):
    """Each mutant that builds is the start of the next, so they drift far from the first spec."""
    generator, built = random.Random(seed), 0
    torch.manual_seed(seed)
    tokens = SEEDS[seed % len(SEEDS)]
    for _ in range(STEPS):
        mutated = mutate(tokens, generator)
        try:
            if try_build(" ".join(mutated)):
                tokens, built = mutated, built + 1
        except Exception as error:
            error.add_note(" ".join(mutated))
            raise
    return built


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 5)) for n in range(100)])
def test_a_mutated_spec_is_rejected_with_a_location_or_is_equivariant(seed, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert 0 < run_random_walk(seed) < STEPS
