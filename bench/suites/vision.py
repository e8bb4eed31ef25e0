"""The p4m vision transformer and the diffusion U-Net, beside the same networks, expanded, in eager torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.measure import Case, Settings
from bench.survey.cases import create_case, draw_subject
from bench.survey.vision_layers import create_model_subject
from gcomp.cli.samples import SampleSizes

_LARGE_VIT = {"colors": 3, "patch": 16, "fields": 48, "heads": 6, "depth": 4}
# The spec, its model, its constants, and the (batch size, side) of each case
_MODELS = [
    ("vit_p4m.geq", "ViT", {}, [(1, 28), (32, 28)]),
    ("vit_p4m.geq", "ViT", _LARGE_VIT, [(2, 256)]),
    ("diffusion.geq", "Denoiser", {}, [(1, 32), (1, 256)]),
]


def generate_cases(settings: Settings) -> Iterator[Case]:
    for spec, name, constants, sizes in _MODELS:
        subject = draw_subject(
            spec, partial(create_model_subject, spec, name, **constants), 0, settings.dtype
        )
        for batch, side in sizes:
            for is_training in (False, True):
                case = create_case(subject, SampleSizes(batch, side), settings.dtype, is_training)
                yield replace(case, shape=f"{case.shape}, {batch}x{side}x{side}")
