"""What a built package needs at run time: torch ops, their derivatives and the kernel cache."""
