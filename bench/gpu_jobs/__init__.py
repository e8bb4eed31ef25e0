"""The implementation of `bench/gpu`."""
