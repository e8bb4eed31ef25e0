"""Compiles operations for the device at hand, and caches the code."""
