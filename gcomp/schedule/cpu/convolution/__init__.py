"""Convolutions on a CPU, with fields on the vector lanes. Transformed patches never reach main memory."""
