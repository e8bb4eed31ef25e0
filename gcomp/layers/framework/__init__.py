"""The interfaces and shared code with which layers are defined."""
