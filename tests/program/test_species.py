"""A point convolution of species embeddings multiplies by its matrix once for each node."""

import pytest
import torch

from gcomp.runtime.extern_ops import pairs
from tests.program.graph_models import assert_matches_unfused, draw_arguments, list_kernel_names
from tests.specs import create_model

PARAMETERS = "species: nodes of index[{}], r: edges of 1o, g: graph"
RADIAL = "mlp(bessel(norm(r), 3, cutoff=9.0), 4)"
RESULT = f"point_conv(linear(embed(species, 24x0e)) / 2, harmonics(r, 1), {RADIAL}, g)"


def is_reassociated(species_count, result):
    return "species_projection" in " ".join(list_kernel_names(PARAMETERS.format(species_count), result))


def test_only_few_species_and_a_matrix_product_are_reassociated():
    assert is_reassociated(2, RESULT)
    assert not is_reassociated(16, RESULT)
    assert not is_reassociated(2, RESULT.replace(", g)", ", g, tabulate=true)"))


@pytest.mark.parametrize("min_edge_count", [0, 10**9], ids=["paired", "unpaired"])
@pytest.mark.parametrize(
    "result",
    [
        RESULT,
        f"point_conv(embed(species, 24x0e + 16x0e), concat(r, 2 * r, norm(r)), {RADIAL}, g) |> linear(1o)",
    ],
)
def test_values_and_derivatives_are_kept(monkeypatch, min_edge_count, result):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", min_edge_count)
    assert is_reassociated(2, result)
    assert_matches_unfused(PARAMETERS.format(2), result, order=3)


def test_it_runs_on_every_backend(device):
    assert_matches_unfused(PARAMETERS.format(2), RESULT, 1, device)


def test_the_radial_network_keeps_its_pairs_and_its_forward_mode(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", 0)
    model = create_model("O3", PARAMETERS.format(2), RESULT).requires_grad_(False)
    species, r, graph = draw_arguments(model).values()
    with torch.profiler.profile() as profile:
        model(species, r.requires_grad_(), graph).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("gcomp::")]
    assert ["_pairs_" in name for name in names if "moments" in name] == [True, True]
    assert any("tangent" in name for name in names)
