"""Utilities that every stage may use."""
