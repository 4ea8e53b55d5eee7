"""Factorisations, dense and sparse, and the determinants that come from them."""
