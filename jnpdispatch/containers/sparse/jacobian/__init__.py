"""Sparse Jacobians: find the pattern from the program, colour it, and take a derivative a colour."""
