"""Energies, forces and stress from any model of edge vectors. `gcomp.atoms.ase` joins them to ASE."""

from gcomp.atoms.edges import edge_vectors
from gcomp.atoms.inputs import bind_inputs
from gcomp.atoms.prediction import DetailedPrediction, Prediction, predict
from gcomp.atoms.replay import CudaGraphPredictor

__all__ = ["CudaGraphPredictor", "DetailedPrediction", "Prediction", "bind_inputs", "edge_vectors", "predict"]
