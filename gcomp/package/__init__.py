"""Writes the Python package that a spec builds to."""
