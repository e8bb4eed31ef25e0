"""The adapter of each host class. Classes are named in text, so that no host is imported."""

from importlib import import_module

from torch import nn

from gcomp.interop.adapter import Adapter, UnsupportedError, get_class_path
from gcomp.interop.escnn_classes import ESCNN_ADAPTERS

HOST_NAMES = {
    "e3nn": "e3nn",
    "sevenn": "SevenNet",
    "nequip": "NequIP",
    "allegro": "Allegro",
    "mace": "MACE",
    "escnn": "escnn",
    "fairchem": "fairchem",
}

_MACE_MODELS = ("", "ScaleShift", "AtomicDipoles", "AtomicDielectric", "EnergyDipoles")
_E3NN_PRODUCTS = ("FullyConnected", "Elementwise", "Full")
MACE_BLOCKS = tuple(
    f"mace.modules.blocks.RealAgnostic{kind}InteractionBlock"
    for kind in ("", "Residual", "Density", "DensityResidual", "ResidualNonLinear")
)
_NEQUIP_SEQUENCE = "nequip.nn._graph_mixin.SequentialGraphNetwork"

_POTENTIAL_ADAPTERS = {
    "sevenn.nn.sequential.AtomGraphSequential": "sevennet.Model",
    _NEQUIP_SEQUENCE: "nequip.Model",
    **{f"mace.modules.models.{kind}MACE": "mace.Model" for kind in _MACE_MODELS},
    "fairchem.core.models.uma.escn_md.eSCNMDBackbone": "fairchem.Backbone",
    "fairchem.core.models.uma.escn_moe.eSCNMDMoeBackbone": "fairchem.Backbone",
}
_ADAPTERS = _POTENTIAL_ADAPTERS | {
    "e3nn.o3._tensor_product._tensor_product.TensorProduct": "e3nn.TensorProduct",
    **{f"e3nn.o3._tensor_product._sub.{kind}TensorProduct": "e3nn.TensorProduct" for kind in _E3NN_PRODUCTS},
    "e3nn.o3._tensor_product._sub.TensorSquare": "e3nn.TensorSquare",
    "e3nn.o3._linear.Linear": "e3nn.Linear",
    "e3nn.o3._spherical_harmonics.SphericalHarmonics": "e3nn.SphericalHarmonics",
    "e3nn.nn._gate.Gate": "e3nn.Gate",
    "sevenn.nn.convolution.IrrepsConvolution": "sevennet.Convolution",
    "nequip.nn.interaction_block.InteractionBlock": "nequip.Interaction",
    "allegro.nn._strided._contract.Contracter": "allegro.Contracter",
    **dict.fromkeys(MACE_BLOCKS, "mace.Interaction"),
    "mace.modules.blocks.EquivariantProductBasisBlock": "mace.ProductBasis",
    "mace.modules.symmetric_contraction.SymmetricContraction": "mace.Contraction",
    **ESCNN_ADAPTERS,
}


def find_adapter_class(module: nn.Module) -> type[Adapter] | None:
    path, *base_paths = map(get_class_path, type(module).__mro__)
    if _is_allegro_embedding(module):
        return None
    if path in _ADAPTERS:
        is_allegro = _is_sequence_with(module, "allegro.nn._allegro.Allegro_Module")
        file_name, class_name = ("allegro.Model" if is_allegro else _ADAPTERS[path]).split(".")
        return getattr(import_module(f"gcomp.interop.adapters.{file_name}"), f"{class_name}Adapter")
    if base := next((base for base in base_paths if base in _ADAPTERS), None):
        raise UnsupportedError(f"it is a subclass of {base}, and may compute something else")
    return None


def is_potential(module: nn.Module) -> bool:
    is_listed = any(get_class_path(cls) in _POTENTIAL_ADAPTERS for cls in type(module).__mro__)
    return is_listed and not _is_allegro_embedding(module)


def _is_allegro_embedding(module: nn.Module) -> bool:
    return _is_sequence_with(module, "allegro.nn._edgeembed.ProductTypeEmbedding")


def _is_sequence_with(module: nn.Module, child_path: str) -> bool:
    """Allegro uses NequIP's container, for the whole model and for its Bessel embedding."""
    child_paths = (get_class_path(type(child)) for child in module.children())
    return get_class_path(type(module)) == _NEQUIP_SEQUENCE and child_path in child_paths
