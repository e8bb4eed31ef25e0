"""Lowers operations to the kernel IR: tiling, vectorisation and cost models for each target."""
