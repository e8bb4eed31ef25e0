"""The part of the registry for escnn."""

_RANKS = ("2D", "3D")
# For each adapter, the classes in `escnn.nn.modules`
_CLASSES = {
    "Convolution": [
        "conv.r2convolution.R2Conv",
        "conv.r3convolution.R3Conv",
        "conv.r3_ico_convolution.R3IcoConv",
        "conv.r2_transposed_convolution.R2ConvTransposed",
        "conv.r3_transposed_convolution.R3ConvTransposed",
        "conv.r3_ico_transposed_convolution.R3IcoConvTransposed",
    ],
    "Linear": ["linear.Linear"],
    "InnerNorm": ["batchnormalization.inner.InnerBatchNorm"],
    "FieldNorm": [f"batchnormalization.iid.IIDBatchNorm{rank}d" for rank in (1, 2, 3)],
    "IrrepNorm": ["batchnormalization.gnorm.GNormBatchNorm"],
    "LengthNorm": ["batchnormalization.norm.NormBatchNorm"],
    "Pointwise": [
        *(f"nonlinearities.{name.lower()}.{name}" for name in ("ReLU", "ELU", "LeakyReLU")),
        "nonlinearities.pointwise.PointwiseNonLinearity",
    ],
    "Fourier": [
        *(f"nonlinearities.fourier.Fourier{name}" for name in ("Pointwise", "ELU")),
        *(f"nonlinearities.fourier_quotient.QuotientFourier{name}" for name in ("Pointwise", "ELU")),
    ],
    "NormActivation": ["nonlinearities.norm.NormNonLinearity"],
    "Gate": ["nonlinearities.gated1.GatedNonLinearity1"],
    "UniformGate": ["nonlinearities.gated3.GatedNonLinearityUniform"],
    "Spatial": [
        *(f"pooling.pointwise_avg.PointwiseAvgPool{kind}2D" for kind in ("", "Antialiased")),
        *(f"pooling.pointwise_avg_3d.PointwiseAvgPool{kind}3D" for kind in ("", "Antialiased")),
        *(f"pooling.pointwise_max.PointwiseMaxPool{x}{rank}" for x in ("", "Antialiased") for rank in _RANKS),
        *(f"pooling.pointwise_adaptive_avg.PointwiseAdaptiveAvgPool{rank}" for rank in _RANKS),
        *(f"pooling.pointwise_adaptive_max.PointwiseAdaptiveMaxPool{rank}" for rank in _RANKS),
        "rdupsampling.R2Upsampling",
        "rdupsampling.R3Upsampling",
        "masking_module.MaskModule",
    ],
    "GroupPool": ["invariantmaps.gpool.GroupPooling"],
    "NormPool": ["invariantmaps.norm.NormPool"],
    "Dropout": ["dropout.field.FieldDropout", "dropout.pointwise.PointwiseDropout"],
    "Restriction": ["restriction_module.RestrictionModule"],
    "Permutation": ["disentangle_module.DisentangleModule", "reshuffle_module.ReshuffleModule"],
    "Multiple": ["multiple_module.MultipleModule"],
}
ESCNN_ADAPTERS = {
    f"escnn.nn.modules.{path}": f"escnn.{name}" for name, paths in _CLASSES.items() for path in paths
}
