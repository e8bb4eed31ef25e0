"""From types to operations of the algebra. Nothing here imports torch."""
