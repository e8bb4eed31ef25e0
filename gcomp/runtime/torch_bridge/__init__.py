"""Makes programs part of torch: one op in its dispatcher, and one node of its autograd for each call."""
