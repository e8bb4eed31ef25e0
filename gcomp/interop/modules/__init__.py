"""Translations of the modules that several hosts use, and the programs that they build."""
