"""Turns a trained model into plain torch modules with expanded filters, into ONNX, or into a native library.

`tracing` runs the model's `forward` on symbolic tensors, and `rowwise` and `convolutions` restate each
operation as filters, affine maps of channels and ordinary functions. `folding` merges those, and `modules`
writes them in torch.
"""

from gcomp.export.models import to_torch
from gcomp.export.native.library import to_native
from gcomp.export.onnx import to_onnx

__all__ = ["to_native", "to_onnx", "to_torch"]
