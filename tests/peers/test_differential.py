"""Random combinations of what users do to a potential, with and without `gcomp.accelerate`.

GCOMP_TEST_SEED sets the first seed, and GCOMP_TEST_CASES the number of seeds for each host.
"""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from tests.peers.small_potentials import (
    CPU_REPEATS,
    DEVICE_REPEATS,
    HOSTS,
    accelerate_quietly,
    compute_gradients,
    compute_loss,
    create_accelerated_model,
    create_host_model,
    find_features,
    get_predictor,
    select_device_code,
    use_one_thread,
)

FIRST_SEED = int(os.environ.get("GCOMP_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("GCOMP_TEST_CASES", "24")))


class Scenario:
    """One model and the edits to it. Equal seeds make equal edits to the host and to its accelerated copy."""

    def __init__(self, name, model, seed, stack):
        self.name, self.host, self.model = name, HOSTS[name], model
        self.random, self.stack = random.Random(seed), stack
        # Extra leaves whose gradients are compared, and the tensors that hooks saw in the last call.
        self.leaves, self.captured = [], []

    def choose_module(self, prefix=""):
        modules = dict(self.model.named_modules())
        generated = [
            n for n, m in modules.items() if isinstance(m, torch.jit.ScriptModule | torch.fx.GraphModule)
        ]
        names = [n for n in modules if n and n.startswith(prefix) and not n.startswith((*generated,))]
        return modules[self.random.choice(sorted(n for n in names if "parametrizations" not in n))]

    def choose_weight(self):
        owners = dict(self.model.named_modules())
        names = [
            n for n, weight in self.model.named_parameters() if weight.numel() and "parametrizations" not in n
        ]
        owner, _, attribute = self.random.choice(sorted(names)).rpartition(".")
        return owners[owner], attribute

    def create_leaf(self):
        value = self.random.choice([1.0, 1.0, 0.9])
        self.leaves.append(torch.tensor(value, dtype=torch.float64, requires_grad=True))
        return self.leaves[-1]

    def visit_features(self, visit):
        """Pass the edge features to `visit`, after the embedding or before the last convolution."""
        if self.random.random() < 0.5:
            module = self.model.get_submodule(self.host.embedding_name)
            module.register_forward_hook(lambda _, args, output: visit(find_features(self.name, output)))
        else:
            self.model.get_submodule(self.host.layer_name).register_forward_pre_hook(
                lambda _, args, kwargs: visit(find_features(self.name, kwargs or args[0])), with_kwargs=True
            )


def scale_features_in_place(scenario):
    scale = scenario.create_leaf()

    def scale_features(module, args, output):
        find_features(scenario.name, output).mul_(scale)

    scenario.model.get_submodule(scenario.host.embedding_name).register_forward_hook(scale_features)


def edit_features_through_data(scenario):
    def edit_features(module, args, output):
        find_features(scenario.name, output).data[::2] *= 1 + 1e-6

    scenario.model.get_submodule(scenario.host.embedding_name).register_forward_hook(edit_features)


def capture_features(scenario):
    scenario.visit_features(scenario.captured.append)


def add_tensor_hook(scenario):
    def register_hook(features):
        features.register_hook(lambda gradient: None if gradient is None else 2 * gradient)

    scenario.visit_features(register_hook)


def redirect_edges(scenario):
    """Between two layers. The edit is on a copy, since the host has saved the index for its backward pass."""

    def edit_index(module, args, kwargs):
        inputs = kwargs or args[0]
        index = inputs["edge_index"] = inputs["edge_index"].clone()
        index[:, :8] = index[:, :8].flip(0)

    scenario.model.get_submodule(scenario.host.layer_name).register_forward_pre_hook(
        edit_index, with_kwargs=True
    )


def scale_module_output(scenario):
    scale = scenario.create_leaf()
    prefix = scenario.random.choice(["", scenario.host.radial_name, scenario.host.layer_name])
    scenario.choose_module(prefix).register_forward_hook(
        lambda module, args, output: output * scale if torch.is_tensor(output) else None
    )


def scale_output_in_place(scenario):
    """The output of e3nn's modules, and of MACE's blocks."""
    scale = scenario.create_leaf()
    classes = ("Linear", "Gate", "EquivariantProductBasisBlock", "RealAgnosticResidualInteractionBlock")
    modules = [m for _, m in sorted(scenario.model.named_modules()) if type(m).__name__ in classes]

    def scale_output(module, args, output):
        (output[0] if isinstance(output, tuple) else output).mul_(scale)

    scenario.random.choice(modules).register_forward_hook(scale_output)


def add_backward_hook(scenario):
    module = scenario.model.get_submodule(scenario.host.radial_name)
    module.register_full_backward_pre_hook(lambda module, gradients: (2 * gradients[0],))


def add_global_hook(scenario):
    module, scale = scenario.model.get_submodule(scenario.host.radial_name), scenario.create_leaf()
    handle = torch.nn.modules.module.register_module_forward_hook(
        lambda called, args, output: output * scale if called is module else None
    )
    scenario.stack.callback(handle.remove)


def add_and_remove_hook(scenario):
    scenario.choose_module().register_forward_hook(lambda *args: 0).remove()


def freeze_weights(scenario):
    for _, weight in sorted(scenario.model.named_parameters())[1:]:
        weight.requires_grad_(scenario.random.random() < 0.5)


def update_weight(scenario):
    getattr(*scenario.choose_weight()).data.mul_(1.1)


def replace_weight(scenario):
    owner, attribute = scenario.choose_weight()
    setattr(owner, attribute, torch.nn.Parameter(0.9 * getattr(owner, attribute).detach()))


def parametrise_weight(scenario):
    owner, attribute = scenario.choose_weight()
    if not isinstance(owner, torch.nn.ParameterList):
        parametrize.register_parametrization(owner, attribute, torch.nn.Softsign())


def edit_constant(scenario):
    modules = sorted(scenario.model.named_modules())
    names = ("cst", "prefactor", "alpha", "factor", "avg_num_neighbors", "p")
    candidates = [(m, n) for _, m in modules for n in names if hasattr(m, n) and n not in m._modules]
    owner, name = scenario.random.choice(candidates)
    value = getattr(owner, name)
    value.data.add_(1) if torch.is_tensor(value) else setattr(owner, name, value + 1)


def replace_radial_network(scenario):
    parent, _, name = scenario.host.radial_name.rpartition(".")
    network = copy.deepcopy(scenario.model.get_submodule(scenario.host.radial_name))
    next(network.parameters()).data.neg_()
    setattr(scenario.model.get_submodule(parent), name, network)


def checkpoint_layer(scenario):
    layer = scenario.model.get_submodule(scenario.host.layer_name)
    forward = layer.forward

    def call_with_copies(*args, **kwargs):
        # The hosts overwrite the entries of their dictionary, which the recomputation needs.
        return forward(*map(dict, args), **kwargs)

    layer.forward = lambda *args, **kwargs: checkpoint(
        call_with_copies, *map(dict, args), use_reentrant=False, **kwargs
    )


def offload_saved_tensors(scenario):
    scenario.stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x))


def convert_dtype_and_back(scenario):
    """This rounds the host's coupling coefficients to float32, but not those of the kernels."""
    if next(scenario.model.parameters()).dtype == torch.float64:
        scenario.model.float().double()


def reload_state(scenario):
    state = {key: value.clone() for key, value in scenario.model.state_dict().items()}
    scenario.model.load_state_dict(state, assign=scenario.random.random() < 0.5)


# The first group leaves the fast paths on, in at least some layers.
WEIGHT_EDITS = [
    add_and_remove_hook,
    freeze_weights,
    update_weight,
    replace_weight,
    parametrise_weight,
    edit_constant,
    replace_radial_network,
    convert_dtype_and_back,
    reload_state,
]
CALL_EDITS = [
    scale_features_in_place,
    edit_features_through_data,
    capture_features,
    add_tensor_hook,
    redirect_edges,
    scale_module_output,
    scale_output_in_place,
    add_backward_hook,
    add_global_hook,
    checkpoint_layer,
    offload_saved_tensors,
]


def run_inference(scenario, predict):
    output = predict(scenario.model.eval())
    return [output["energy"], output["forces"]]


def run_backward(scenario, predict):
    output = predict(scenario.model)
    for features in scenario.captured:
        features.retain_grad()
    compute_loss(output).backward()
    groups = [list(scenario.model.parameters()), *([x] for x in [*scenario.leaves, *scenario.captured])]
    gradients = [[torch.zeros_like(x) if x.grad is None else x.grad for x in group] for group in groups]
    return [output["forces"], *(torch.cat([g.flatten() for g in group]) for group in gradients)]


def run_with_create_graph(scenario, predict):
    energy = predict(scenario.model)["energy"].sum()
    leaves = [*scenario.model.parameters(), *scenario.leaves, *scenario.captured]
    first = compute_gradients(energy, leaves, create_graph=True)
    return [first, compute_gradients(energy + first.square().sum(), leaves)]


def run_in_threads(scenario, predict):
    def compute_step_gradients(_):
        leaves = [*scenario.model.parameters(), *scenario.leaves]
        return compute_gradients(compute_loss(predict(scenario.model)), leaves)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(compute_step_gradients, range(3)))


def run_two_calls_before_backward(scenario, predict):
    loss = compute_loss(predict(scenario.model)) + 2 * predict(scenario.model)["energy"].sum()
    leaves = [*scenario.model.parameters(), *scenario.leaves]
    return [compute_gradients(loss, leaves, retain_graph=True) for _ in range(2)]


def run_optimizer_steps(scenario, predict):
    optimizer = torch.optim.SGD(scenario.model.parameters(), 0.05)
    for _ in range(2):
        optimizer.zero_grad()
        compute_loss(predict(scenario.model)).backward()
        torch.nn.utils.clip_grad_norm_(scenario.model.parameters(), 1.0)
        optimizer.step()
    return run_inference(scenario, predict)


RUNS = [
    run_inference,
    run_backward,
    run_with_create_graph,
    run_in_threads,
    run_two_calls_before_backward,
    run_optimizer_steps,
]


@pytest.mark.filterwarnings("ignore:gcomp runs the host's code")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HOSTS)
def test_a_random_scenario_matches_the_host(name, seed):
    generator = random.Random(f"{name} {seed}")
    edits = generator.sample(WEIGHT_EDITS, generator.randint(0, 3))
    edits += generator.sample(CALL_EDITS, generator.choice([0, 0, 1, 2, 3]))
    run, tabulate, uses_device_code = (
        generator.choice(RUNS),
        generator.random() < 0.4,
        generator.random() < 0.25,
    )
    dtype = torch.float32 if generator.random() < 0.15 else torch.float64
    # The number of edits that precede `accelerate`, or None for a copy of an accelerated model.
    early_edit_count = generator.randint(0, len(edits)) if generator.random() < 0.15 else None
    predict = get_predictor(name, dtype, DEVICE_REPEATS if uses_device_code and tabulate else CPU_REPEATS)
    print(
        [edit.__name__ for edit in edits],
        run.__name__,
        f"{tabulate=} {uses_device_code=} {dtype} {early_edit_count=}",
    )

    def run_scenario(model, accelerate_after=None):
        steps = list(edits)
        if accelerate_after is not None:
            steps.insert(accelerate_after, lambda _: accelerate_quietly(model, tabulate))
        with ExitStack() as stack:
            stack.enter_context(use_one_thread())
            if uses_device_code:
                stack.enter_context(select_device_code())
            scenario = Scenario(name, model, seed, stack)
            for step in steps:
                step(scenario)
            return run(scenario, predict)

    create_model = (
        create_host_model
        if early_edit_count is not None
        else partial(create_accelerated_model, tabulate=tabulate)
    )
    expected = run_scenario(create_host_model(name, dtype))
    actual = run_scenario(create_model(name, dtype), early_edit_count)
    tolerance = (
        2e-4 if dtype == torch.float32 else 1e-5 if tabulate or convert_dtype_and_back in edits else 1e-9
    )
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        error = (result - reference).abs().max()
        assert error <= tolerance * reference.abs().max(), f"result {index}"
