"""`python -m gcomp.interop.sevenn` is the `sevenn` command, whose trainer gets an accelerated model."""

from typing import Any

from sevenn.main.sevenn import main
from sevenn.model_build import build_E3_equivariant_model
from sevenn.scripts import train

from gcomp.interop.acceleration import accelerate


def _build_accelerated_model(config: dict[str, Any]) -> Any:
    return accelerate(build_E3_equivariant_model(config))


if __name__ == "__main__":
    # SevenNet has no interface for extensions.
    train.build_E3_equivariant_model = _build_accelerated_model
    main()
