"""What the compiler derived from a spec, as text or as a page with pictures."""
