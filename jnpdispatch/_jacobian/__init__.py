"""Sparse Jacobians: find the pattern in the program, colour it, and take a derivative a colour."""
