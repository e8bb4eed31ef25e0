"""gcomp beside its peers. Run `python -m bench --help`."""
