"""Modules with e3nn's arguments and layouts, on generated kernels."""

from gcomp.nn.gate import Gate
from gcomp.nn.linear import Linear
from gcomp.nn.spherical_harmonics import SphericalHarmonics
from gcomp.nn.tensor_product import FullyConnectedTensorProduct, TensorProduct
from gcomp.nn.tensor_product_conv import TensorProductConv

__all__ = [
    "FullyConnectedTensorProduct",
    "Gate",
    "Linear",
    "SphericalHarmonics",
    "TensorProduct",
    "TensorProductConv",
]
