"""The models of `examples/`, from built packages, with random values for their width constants."""

import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torch import nn

from bench.bases import build_dense_bases
from bench.inputs import EXAMPLES
from bench.reference_models import allegro, images, lattice, mace, molecules, points, rings
from bench.survey.subjects import Draw, Maker, OnEdgeIndex, Subject, create_sampler
from gcomp import compiler
from gcomp.symbolic.groups import lattice_group


@cache
def _get_build_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


@cache
def build_package(spec: str, **constants: int) -> ModuleType:
    directory = compiler.build(
        compiler.check(EXAMPLES / spec, constants), Path(tempfile.mkdtemp(dir=_get_build_directory().name))
    )
    sys.modules.pop(directory.name, None)
    sys.path.insert(0, str(directory.parent))
    try:
        return import_module(directory.name)
    finally:
        sys.path.remove(str(directory.parent))


def _create_example(
    spec: str,
    name: str,
    reference: Callable[..., nn.Module],
    draw: Draw,
    shrink: int = 1,
    **ranges: tuple[int, int],
) -> Subject:
    """`shrink` divides the side of the grid or the size of the graph, for models that are slow."""
    constants = {constant: draw.width(*bounds) for constant, bounds in ranges.items()}
    ours, size = getattr(build_package(spec, **constants), name)(), draw.size()
    settings = [f"{constant}={value}" for constant, value in constants.items()]
    size = size._replace(side=size.side // shrink, nodes=size.nodes // shrink, edges=size.edges // shrink)
    command = [str(EXAMPLES / spec), *(f"--set={setting}" for setting in settings)]
    shape = ", ".join([f"`{name}`", *settings])
    return Subject(
        shape, ours, reference(**constants), create_sampler(ours), size, is_model=True, command=command
    )


def _bind_group(reference: Callable[..., nn.Module], group: str) -> Callable[..., nn.Module]:
    return lambda **constants: reference(lattice_group(group).elements, **constants)


def _adapt_to_graph(
    reference: Callable[..., nn.Module], takes_batch: bool = False
) -> Callable[..., nn.Module]:
    return lambda **constants: OnEdgeIndex(reference(**constants), takes_batch)


_POTENTIAL = partial(points.NequIP, neighbors=7, depth=2, radial=32, cutoff=4.0)
_MODELS = [
    ("p4cnn.geq", "P4CNN", lattice.P4CNN, {}),
    ("digit_baselines.geq", "PlainCNN", _bind_group(images.DigitBaseline, "p1"), {}),
    ("digit_baselines.geq, pooling", "RotationPooling", _bind_group(images.DigitBaseline, "p4"), {}),
    ("resnet_p4m.geq", "ResNet", lattice.ResNet, {"shrink": 3}),
    ("steerable_c8.geq", "Classifier", rings.Classifier, {}),
    ("wide_resnet.geq", "WideResNet", rings.WideResNet, {"shrink": 2}),
    ("unet.geq", "UNet", _bind_group(images.UNet, "p4m"), {"fields": (3, 10)}),
    ("flow.geq", "Flow", _bind_group(images.Flow, "p4m"), {}),
    ("hexagons.geq", "Segmenter", _bind_group(images.Segmenter, "p6m"), {"fields": (4, 10)}),
    ("volumes.geq", "Shapes", _bind_group(images.Shapes, "p432"), {"fields": (2, 6)}),
    ("voxels.geq", "Pieces", _bind_group(images.Pieces, "p432"), {"shrink": 3}),
    ("tetris.geq", "Tetris", _adapt_to_graph(points.Tetris), {"shrink": 3}),
    ("nequip.geq", "NequIP", _adapt_to_graph(points.NequIP), {"shrink": 3}),
    ("potential.geq", "Potential", _adapt_to_graph(_POTENTIAL), {"shrink": 2, "channels": (8, 32)}),
    (
        "mace.geq",
        "MACE",
        _adapt_to_graph(partial(mace.MACE, build_dense_bases)),
        {"shrink": 3, "channels": (32, 96)},
    ),
    ("allegro.geq", "Potential", _adapt_to_graph(allegro.Allegro), {"shrink": 2, "channels": (8, 32)}),
    ("attention.geq", "Dipole", _adapt_to_graph(molecules.Dipole, takes_batch=True), {}),
    (
        "polarizability.geq",
        "Polarizability",
        _adapt_to_graph(molecules.Polarizability),
        {"channels": (8, 32)},
    ),
]
MAKERS: dict[str, Maker] = {
    label: partial(_create_example, label.split(",")[0], name, reference, **options)
    for label, name, reference, options in _MODELS
}
