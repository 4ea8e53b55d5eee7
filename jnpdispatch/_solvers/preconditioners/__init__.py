"""Approximate inverses: the inverse diagonal, and algebraic multigrid."""
