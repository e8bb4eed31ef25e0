"""MACE: the whole model, its interaction blocks and its product blocks."""

from gcomp.interop.adapters.mace.model import ModelAdapter
from gcomp.interop.adapters.mace.parts import ContractionAdapter, InteractionAdapter, ProductBasisAdapter

__all__ = ["ContractionAdapter", "InteractionAdapter", "ModelAdapter", "ProductBasisAdapter"]
