"""What users do to a potential gives the same results with and without `gcomp.accelerate`."""

import copy
import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import gcomp
from gcomp.interop import report, restore
from gcomp.support.traversal import postorder
from tests.peers.potentials import assert_within
from tests.peers.small_potentials import (
    HOSTS,
    LAYER_COUNT,
    accelerate_quietly,
    compute_gradients,
    compute_loss,
    count_fast_paths,
    create_accelerated_model,
    create_host_model,
    find_features,
    get_predictor,
    use_one_thread,
)

EXACT_TOLERANCE, TABLE_TOLERANCE = 1e-9, 1e-5

for_each_host = pytest.mark.parametrize("name", HOSTS)
with_and_without_tables = pytest.mark.parametrize("tabulate", [False, True], ids=["pairs", "tables"])


@pytest.fixture(autouse=True)
def one_thread():
    with use_one_thread():
        yield


def compare_with_host(name, run, tabulate=False, tolerance=EXACT_TOLERANCE):
    """`run` takes a model and returns tensors. Returns the accelerated model."""
    model = create_accelerated_model(name, tabulate=tabulate)
    assert_within(run(model), run(create_host_model(name)), tolerance)
    return model


def run_training_step(name, model):
    output = get_predictor(name)(model)
    return [output["energy"], output["forces"], compute_gradients(compute_loss(output), model.parameters())]


def register_features_hook(name, model, edit):
    """Call `edit` with the edge features just before the last convolution reads them."""
    model.get_submodule(HOSTS[name].layer_name).register_forward_pre_hook(
        lambda module, args, kwargs: edit(find_features(name, kwargs or args[0])) and None, with_kwargs=True
    )


@for_each_host
@with_and_without_tables
def test_an_untouched_model_takes_the_fast_path_and_sorts_once(name, tabulate):
    host, model = create_host_model(name), create_accelerated_model(name, tabulate=tabulate)
    with count_fast_paths() as counts:
        results = [
            [*run_training_step(name, m), get_predictor(name)(m.eval())["forces"]] for m in (model, host)
        ]
    assert_within(*results, TABLE_TOLERANCE if tabulate else EXACT_TOLERANCE)
    assert counts == {"tables" if tabulate else "pairs": 2, "sorts": 2}
    assert "host's code" not in str(report(model))


@for_each_host
def test_all_outputs_match_and_gcomp_adds_one_autograd_node_for_each_result(name):
    actual, expected = (
        get_predictor(name)(create(name).eval()) for create in (create_accelerated_model, create_host_model)
    )
    assert actual.keys() == expected.keys()
    keys = [key for key, value in expected.items() if torch.is_tensor(value)]
    assert [actual[key].dtype for key in keys] == [expected[key].dtype for key in keys]
    assert_within(*([output[key].double() for key in keys] for output in (actual, expected)), EXACT_TOLERANCE)
    nodes = postorder([actual["energy"].grad_fn], lambda node: [x for x, _ in node.next_functions if x])
    function_count = sum(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
    # The energy depends on these results: the harmonics, the last features, the readout and SevenNet's edge
    # lengths. MACE has in each layer features, a readout and a conversion of weights.
    assert function_count == {"nequip": 3, "sevennet": 4, "mace": 3 * LAYER_COUNT}[name]


@for_each_host
def test_a_compiled_model_matches(name):
    model = create_accelerated_model(name).eval()
    torch.compiler.reset()
    outputs = (
        get_predictor(name)(torch.compile(model, backend="eager")),
        get_predictor(name)(create_host_model(name)),
    )
    assert_within(*([output["forces"]] for output in outputs), EXACT_TOLERANCE)


@for_each_host
@with_and_without_tables
def test_no_host_module_runs_more_often_than_in_the_host(name, tabulate):
    def count_calls(model):
        calls, call = Counter(), torch.nn.Module._call_impl

        def count_call(module, *args, **kwargs):
            calls[module] += 1
            return call(module, *args, **kwargs)

        with mock.patch.object(torch.nn.Module, "_call_impl", count_call):
            run_training_step(name, model)
        return Counter({path: calls[module] for path, module in model.named_modules()})

    actual = count_calls(create_accelerated_model(name, tabulate=tabulate))
    assert actual[HOSTS[name].embedding_name] == actual[HOSTS[name].layer_name] == 0
    assert actual < count_calls(create_host_model(name))


@for_each_host
@with_and_without_tables
def test_an_in_place_scale_by_one_gets_its_gradient(name, tabulate):
    def run(model):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)

        def scale_features(module, args, output):
            find_features(name, output).mul_(scale)

        model.get_submodule(HOSTS[name].embedding_name).register_forward_hook(scale_features)
        return torch.autograd.grad(compute_loss(get_predictor(name)(model)), scale)

    model = compare_with_host(name, run, tabulate)
    swapped, left = report(model)
    assert "a module inside it was hooked" in [entry.remark for entry in left]
    assert (HOSTS[name].layer_name, "") in [(entry.name, entry.remark) for entry in swapped]


@for_each_host
@with_and_without_tables
def test_features_captured_at_the_last_layer_get_the_gradient_of_all_layers(name, tabulate):
    def run(model):
        captured = []
        register_features_hook(name, model, captured.append)
        loss = compute_loss(get_predictor(name)(model))
        (features,) = captured
        return torch.autograd.grad(loss, features)

    compare_with_host(name, run, tabulate)


@for_each_host
def test_a_tensor_hook_that_is_added_between_the_layers_changes_the_forces(name):
    def run(model):
        register_features_hook(name, model, lambda features: features.register_hook(lambda grad: 3 * grad))
        return [get_predictor(name)(model)["forces"]]

    compare_with_host(name, run)


@for_each_host
def test_a_global_hook_sees_every_module_once(name):
    def record_classes(model):
        classes = []
        with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: classes.append(type(m))):
            get_predictor(name)(model)
        # The kernels of e3nn's modules replace generated code.
        return [cls for cls in classes if not issubclass(cls, torch.jit.ScriptModule | torch.fx.GraphModule)]

    assert record_classes(create_accelerated_model(name)) == record_classes(create_host_model(name))


@for_each_host
@with_and_without_tables
def test_threads_get_the_same_gradients_and_replace_no_parameter(name, tabulate):
    def compute_energy_gradients(model, parameters):
        return compute_gradients(get_predictor(name)(model)["energy"].sum(), parameters, create_graph=True)

    host, model = create_host_model(name), create_accelerated_model(name, tabulate=tabulate)
    expected, parameters = compute_energy_gradients(host, list(host.parameters())), list(model.parameters())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: compute_energy_gradients(model, parameters), range(24)))
    assert_within(results, [expected] * len(results), TABLE_TOLERANCE if tabulate else EXACT_TOLERANCE)
    assert all(actual is original for actual, original in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("sevennet", "edge_embedding"),
        ("sevennet", "x"),
        ("nequip", "edge_embedding"),
        ("nequip", "node_features"),
    ],
)
def test_intermediate_results_have_values_but_reject_requests_for_their_own_gradient(name, key):
    def run(model):
        features = get_predictor(name)(model)[key]
        return [features, compute_gradients(features.square().sum(), model.parameters())]

    output = get_predictor(name)(compare_with_host(name, run))
    features = output[key]
    for request in (
        lambda: torch.autograd.grad(output["energy"].sum(), [features], materialize_grads=True),
        lambda: features.register_hook(print),
        features.retain_grad,
    ):
        with pytest.raises(RuntimeError, match="forward hook on the embedding"):
            request()
    torch.save(features, file := io.BytesIO())
    file.seek(0)
    assert type(torch.load(file, weights_only=True)) is type(features.detach()) is torch.Tensor


@pytest.mark.parametrize("options", [{"radial_type": "gaussian"}, {"apply_cutoff": False}], ids=str)
def test_other_mace_embeddings_are_tabulated(options):
    pytest.importorskip("mace")
    host = HOSTS["mace"].build_model(torch.float64, **options)
    model = gcomp.accelerate(copy.deepcopy(host), tabulate=True)
    assert_within(*([get_predictor("mace")(m)["forces"]] for m in (model, host)), TABLE_TOLERANCE)
    assert f"{LAYER_COUNT} tables" in str(report(model))


@with_and_without_tables
def test_a_chebyshev_basis_adds_no_force_as_in_mace(tabulate):
    pytest.importorskip("mace")
    host = HOSTS["mace"].build_model(torch.float64, radial_type="chebyshev")
    model = accelerate_quietly(copy.deepcopy(host), tabulate)
    assert_within(*([get_predictor("mace")(m)["forces"]] for m in (model, host)), EXACT_TOLERANCE)
    assert ("no tables, since its ChebychevBasis" in str(report(model))) == tabulate


def test_an_accelerated_model_from_a_nequip_archive_takes_the_fast_path(tmp_path):
    host, path = create_host_model("nequip"), tmp_path / "model.nequip.zip"
    write_nequip_archive(host, path)
    packaged = torch.package.PackageImporter(path).load_pickle("model", "eager_model.pkl")
    assert type(packaged).__module__.startswith("<torch_package_")
    gcomp.accelerate(packaged)
    with count_fast_paths() as counts:
        assert_within(*(run_training_step("nequip", model) for model in (packaged, host)), EXACT_TOLERANCE)
    assert counts["pairs"] == 1
    assert str(report(packaged)).startswith("Swapped")


def test_packaging_an_accelerated_model_names_restore(tmp_path):
    model = create_accelerated_model("nequip")
    with pytest.raises(RuntimeError, match=r"gcomp\.interop\.restore"):
        write_nequip_archive(model, tmp_path / "accelerated.nequip.zip")
    write_nequip_archive(restore(model), tmp_path / "restored.nequip.zip")


def write_nequip_archive(model, path):
    """With the rules of `nequip-package build`."""
    from nequip.scripts import _package_utils as rules

    with torch.package.PackageExporter(path) as exporter:
        exporter.mock([f"{package}.**" for package in rules._MOCK_MODULES])
        exporter.extern([f"{package}.**" for package in rules._EXTERNAL_MODULES])
        exporter.intern([f"{package}.**" for package in rules._INTERNAL_MODULES])
        exporter.save_pickle("model", "eager_model.pkl", model)


@for_each_host
def test_scripting_an_accelerated_model_names_restore(name):
    model = create_accelerated_model(name)
    from e3nn.util import jit

    for script in (torch.jit.script, jit.script):
        with pytest.raises(RuntimeError, match=r"gcomp\.interop\.restore"):
            script(model)


def test_a_restored_mace_model_is_scripted():
    model, predict = create_accelerated_model("mace"), get_predictor("mace")
    from e3nn.util import jit

    expected = predict(model)["forces"]
    assert_within([predict(jit.script(restore(model)))["forces"]], [expected], EXACT_TOLERANCE)
