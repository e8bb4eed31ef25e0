"""The example models against reference models in plain torch and e3nn."""

import copy
import shutil
import subprocess
import sys

import pytest
import torch

import gcomp
from bench.reference_models import copy_weights, lattice, list_weights, points
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES, assert_equivariant, draw_normal, load_package, randomize_weights

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


def load_small_resnet():
    text = (EXAMPLES / "resnet_p4m.geq").read_text()
    for old, new in {
        "11 *": "2 *",
        "23 *": "3 *",
        "45 *": "4 *",
        "depth=6": "depth=1",
        "depth=7": "depth=2",
    }.items():
        text = text.replace(old, new)
    return load_package(text).ResNet()


def create_in_float64(create):
    torch.set_default_dtype(torch.float64)
    try:
        return create()
    finally:
        torch.set_default_dtype(torch.float32)


def draw_point_cloud(nodes=6, edges=24):
    return draw_normal(edges, 3), torch.randint(nodes, (2, edges))


MODELS = {
    "p4cnn": (
        lambda: gcomp.load(EXAMPLES / "p4cnn.geq").P4CNN(),
        lattice.P4CNN,
        lambda: [draw_normal(3, 1, 28, 28)],
    ),
    "resnet": (
        load_small_resnet,
        lambda: lattice.ResNet((2, 3, 4), (2, 1, 1)),
        lambda: [draw_normal(3, 3, 8, 12)],
    ),
    "tetris": (
        lambda: gcomp.load(EXAMPLES / "tetris.geq").Tetris(),
        points.Tetris,
        lambda: [draw_normal(6, 1), *draw_point_cloud()],
    ),
    "nequip": (
        lambda: gcomp.load(EXAMPLES / "nequip.geq").NequIP(),
        points.NequIP,
        lambda: [torch.randint(4, (6,)), *draw_point_cloud()],
    ),
}


def create_model_pair(name, dtype):
    """Return the built model and its arguments in `dtype`, and the reference model and its in float64."""
    create, create_reference, create_arguments = MODELS[name]
    built, reference = randomize_weights(create()).to(dtype), create_in_float64(create_reference)
    copy_weights(built, reference)
    arguments = [a.to(dtype) if a.is_floating_point() else a for a in create_arguments()]
    return built, arguments, reference, [a.double() if a.is_floating_point() else a for a in arguments]


def flatten_all(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def compute_weighted_sum(tensor):
    return (tensor * torch.linspace(-1, 2, tensor.numel()).view(tensor.shape).to(tensor)).sum()


@DTYPES
@pytest.mark.parametrize("name", ["p4cnn", "resnet"])
def test_lattice_models_match_the_reference_in_train_and_eval(name, dtype):
    built, (image,), reference, (exact,) = create_model_pair(name, dtype)
    for training in (True, False):
        results = []
        for module, x in ((built, image.requires_grad_()), (reference, exact.requires_grad_())):
            logits = module.train(training)(x)
            image_gradient, *gradients = torch.autograd.grad(
                compute_weighted_sum(logits), [x, *module.parameters()]
            )
            statistics = [b for key, b in module.named_buffers() if "running" in key]
            results.append((logits, image_gradient, flatten_all(gradients), flatten_all(statistics)))
        for label, actual, expected in zip(("logits", "image", "weights", "statistics"), *results):
            assert_close(actual, expected, f"{label}, training={training}")


@DTYPES
@pytest.mark.parametrize("name", ["tetris", "nequip"])
def test_point_models_match_e3nn_through_a_force_loss(name, dtype):
    built, arguments, reference, exact = create_model_pair(name, dtype)
    results = []
    for module, (nodes, r, edges) in ((built, arguments), (reference, exact)):
        values = module(nodes, r.requires_grad_(), edges)
        (forces,) = torch.autograd.grad(compute_weighted_sum(values), r, create_graph=True)
        first = torch.autograd.grad(compute_weighted_sum(values), list_weights(module), retain_graph=True)
        second = torch.autograd.grad(forces.square().sum(), list_weights(module))
        results.append([values, forces, *(g.flatten() for g in (*first, *second))])
    if dtype == torch.float32:  # a small gradient is a difference of large terms
        results = [
            [*tensors[:2], flatten_all(tensors[2 : 2 + len(first)]), flatten_all(tensors[-len(first) :])]
            for tensors in results
        ]
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert_close(actual, expected, f"tensor {index}")


@pytest.mark.parametrize("name", MODELS)
def test_models_are_equivariant(name):
    create, _, create_arguments = MODELS[name]
    assert_equivariant(randomize_weights(create()).double(), *create_arguments())


def test_p4cnn_stays_invariant_through_training():
    model = MODELS["p4cnn"][0]().double()
    optimizer, images = torch.optim.Adam(model.parameters(), 0.01), draw_normal(4, 1, 28, 28)
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), torch.arange(4))
        loss.backward()
        optimizer.step()
    assert loss < 0.01
    assert_equivariant(model.eval(), draw_normal(2, 1, 28, 28))


@pytest.mark.parametrize("name", ["p4cnn", "nequip"])
def test_models_compile_as_one_graph(name):
    create, _, create_arguments = MODELS[name]
    eager, arguments = create().double(), create_arguments()
    reference = copy.deepcopy(eager)
    results = [eager(*arguments), torch.compile(reference, fullgraph=True, backend="aot_eager")(*arguments)]
    assert_close(results[1], results[0])
    for result in results:
        compute_weighted_sum(result).backward()
    assert_close(
        *(flatten_all(weight.grad for weight in module.parameters()) for module in (reference, eager))
    )
    assert_close(*(flatten_all(module.state_dict().values()) for module in (reference, eager)))


@pytest.mark.parametrize(
    "script", ["train_tetris.py", pytest.param("train_mnist.py", marks=pytest.mark.slow)]
)
def test_training_scripts_reach_their_accuracy(script, tmp_path):
    for path in [EXAMPLES / script, EXAMPLES / "training.py", *EXAMPLES.glob("*.geq")]:
        shutil.copy(path, tmp_path)
    run = subprocess.run([sys.executable, tmp_path / script], capture_output=True, text=True, check=True)
    upright, rotated = (float(line.split()[-1].rstrip("%")) for line in run.stdout.splitlines()[-2:])
    assert upright == rotated >= (100 if "tetris" in script else 95)
