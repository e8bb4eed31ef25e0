"""escnn's modules. Between two that are accelerated, a tensor keeps the layout of the kernels."""

from gcomp.interop.adapters.escnn.channelwise import (
    DropoutAdapter,
    PointwiseAdapter,
    RestrictionAdapter,
    SpatialAdapter,
)
from gcomp.interop.adapters.escnn.convolution import ConvolutionAdapter, LinearAdapter
from gcomp.interop.adapters.escnn.fieldwise import (
    FourierAdapter,
    GateAdapter,
    GroupPoolAdapter,
    MultipleAdapter,
    NormActivationAdapter,
    NormPoolAdapter,
    PermutationAdapter,
    UniformGateAdapter,
)
from gcomp.interop.adapters.escnn.norms import (
    FieldNormAdapter,
    InnerNormAdapter,
    IrrepNormAdapter,
    LengthNormAdapter,
)

__all__ = [
    "ConvolutionAdapter", "DropoutAdapter", "FieldNormAdapter", "FourierAdapter", "GateAdapter",
    "GroupPoolAdapter", "InnerNormAdapter", "IrrepNormAdapter", "LengthNormAdapter", "LinearAdapter",
    "MultipleAdapter", "NormActivationAdapter", "NormPoolAdapter", "PermutationAdapter", "PointwiseAdapter",
    "RestrictionAdapter", "SpatialAdapter", "UniformGateAdapter",
]  # fmt: skip
