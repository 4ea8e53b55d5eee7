"""Loops that need only products: Krylov methods, and least squares."""
