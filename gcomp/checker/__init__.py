"""From the syntax tree to typed models. It expands blocks and repeats, and imports no torch."""
