"""Each module has `generate_cases(settings)`, which yields the cases to time."""
