"""From the text of a spec to a tree with source spans."""
