"""Direct solves."""
