"""The adapters of each host library."""
