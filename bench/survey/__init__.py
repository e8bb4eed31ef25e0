"""Every layer, example and module beside its peer, on shapes that a seed draws."""
