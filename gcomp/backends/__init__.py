"""Printers of the kernel IR. They know no layer, group or tile size."""
