"""The `gcomp` command."""
