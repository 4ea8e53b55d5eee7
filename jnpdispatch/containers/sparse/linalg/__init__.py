"""Direct solves, determinants and preconditioners."""
