"""Reference models: the examples in plain torch or e3nn. They share no code with gcomp."""

import torch


@torch.no_grad()
def copy_weights(built: torch.nn.Module, reference: torch.nn.Module) -> None:
    """A reference model has the same values in the same order and layout, under other names and shapes."""
    for source, target in zip(built.parameters(), list_weights(reference), strict=True):
        target.copy_(source.view_as(target))


def list_weights(reference: torch.nn.Module) -> list[torch.nn.Parameter]:
    """e3nn keeps empty parameters where a module has none."""
    return [weight for weight in reference.parameters() if weight.numel()]
