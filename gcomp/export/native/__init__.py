"""Exports a model as a shared library that needs neither Python nor torch.

`interface` wraps the model as a function of plain tensors, and `tracing` turns that into a graph of single
kernels and ATen operations. `translation` folds what depends only on the weights, and prints the rest as one
C function, in which `aten` generates a loop nest for each ATen operation. `kernels` compiles the kernels.
"""
