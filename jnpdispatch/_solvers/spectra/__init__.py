"""Eigenvalues, singular values and exponentials."""
