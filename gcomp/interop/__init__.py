"""Runs the models of e3nn, escnn and the libraries of potentials on generated kernels."""

from gcomp.interop.acceleration import accelerate, report, restore
from gcomp.interop.conversion import convert_potential
from gcomp.interop.escnn_weights import load_escnn_weights

__all__ = ["accelerate", "convert_potential", "load_escnn_weights", "report", "restore"]
